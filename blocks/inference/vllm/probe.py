"""Finds the layers of an adapter that vLLM loads and then ignores, as it does where it knows them by other names.

An adapter's own effect may be less than rounding, or nothing before the first step. So vLLM is given copies of it:
one with zero weights, and for each kind of layer one with large random weights there.
"""

import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from blocks.files import rollflow_home
from blocks.models.layout import HUB, OWN, PEFT

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FACTOR = re.compile(r"\.lora_(embedding_)?[AB](\.weight)?$")
_NOT_TEXT = re.compile(r"vision|visual|audio|multi_modal|\.mtp\.")


def shapes_in(adapter: str) -> dict[str, list[int]]:
    if not Path(adapter, _WEIGHTS).is_file():
        tensors = torch.load(Path(adapter, "adapter_model.bin"), map_location="meta", weights_only=True)
        return {name: list(tensor.shape) for name, tensor in tensors.items()}
    with safe_open(Path(adapter, _WEIGHTS), "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


async def applied_layers(adapter: str, score: Callable[[str], Awaitable[list[float]]]) -> dict[str, bool]:
    """By kind of layer. `score` gives vLLM's log-probabilities of a fixed text under the adapter in a folder."""
    shapes, generator = shapes_in(adapter), torch.Generator().manual_seed(0)
    # A layer that is saved under the names of both its classes is one kind: vLLM need know only one of them.
    modules = {name: FACTOR.sub("", name).removeprefix(PEFT).replace(HUB, OWN, 1) for name in shapes}
    kinds = {name: re.sub(r"\.\d+\.", ".*.", module) for name, module in modules.items()}

    def weight(name: str, loud: str | None) -> torch.Tensor:
        if kinds[name] != loud:
            return torch.zeros(shapes[name], dtype=torch.bfloat16)
        return torch.randn(shapes[name], generator=generator, dtype=torch.bfloat16) / shapes[name][-1] ** 0.5

    async def scored(loud: str | None) -> torch.Tensor:
        rollflow_home().mkdir(parents=True, exist_ok=True)  # Where a server that reads the run's adapters can look.
        with tempfile.TemporaryDirectory(prefix="probe-", dir=rollflow_home()) as folder:
            shutil.copyfile(Path(adapter, CONFIG), Path(folder, CONFIG))
            save_file({name: weight(name, loud) for name in shapes}, Path(folder, _WEIGHTS))
            return torch.tensor(await score(folder))

    silent = await scored(None)
    text_kinds = [kind for kind in dict.fromkeys(kinds.values()) if not _NOT_TEXT.search(kind)]
    effects = {kind: (await scored(kind) - silent).abs().mean() for kind in text_kinds}
    noise = (await scored(None) - silent).abs().mean()  # None, unless other clients' requests join the batch.
    return {kind: not effect <= 2 * noise + 1e-6 for kind, effect in effects.items()}
