from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator

from rollflow.config.table import Positive, Table


def parse_address(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.netloc == text and "@" not in text:
            parts.hostname.encode("idna")  # As the resolver will.
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError("must be a host and a port, such as 10.0.0.1:29400")


class DistributedConfig(Table):
    """The local trainer on several GPUs or machines."""

    processes: Positive | None = None
    """Training processes on each machine. Default: one for each of its GPUs, and one if it has none."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """`ddp` gives each process the whole model. `fsdp` shards the weights, gradients and optimiser state."""
    machines: Positive = 1
    """Machines that train, counting the one that runs the stage. The others run `rollflow join`."""
    address: Annotated[str, AfterValidator(lambda text: parse_address(text) and text)] | None = None
    """`HOST:PORT` on the machine that runs the stage, where the others join it."""
    gpu_memory: Positive | None = None
    """Gigabytes of each GPU, for a [memory estimate](gpus.md#memory) of another machine. Default: this one's."""
