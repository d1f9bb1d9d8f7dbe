from typing import Annotated, Literal

from pydantic import AfterValidator

from rollflow.config.table import Positive, Table, Text
from rollflow.config.values import check_url, check_variable


class VllmConfig(Table):
    """Where vLLM runs, when it samples."""

    program: Text | None = None
    """The `vllm` program, in an environment of its own. Default: the one on the PATH."""
    placement: Literal["shared", "sleep", "dedicated"] = "shared"
    """`shared` takes 40% of the first GPUs, `sleep` frees them while a step trains, `dedicated` has the last alone."""
    tensor_parallel_size: Positive = 1
    """GPUs over which each copy of the model is split."""
    data_parallel_size: Positive = 1
    """Copies of the model."""
    base_url: Annotated[str, AfterValidator(check_url)] | None = None
    """A vLLM server that is already running, in place of one that Rollflow starts."""
    api_key_var: Annotated[str, AfterValidator(check_variable)] | None = None
    """The variable that holds that server's key."""

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size
