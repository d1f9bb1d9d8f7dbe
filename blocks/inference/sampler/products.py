"""Products with a weight that never changes, and so is laid out once in the order in which it is read."""

import os
from collections.abc import Callable

import torch
from torch.nn.functional import pad

from blocks.inference.sampler.kernels import Kernels, kernels_for

Product = Callable[..., torch.Tensor]
"""(rows, inputs) to (rows, outputs). With a weight for each expert, it also takes each row's expert, in order."""

_MAX_PACKED_SHARE_OF_MEMORY = 0.25
_USUAL_ROWS = 64


def can_pack(weights: list[torch.Tensor], notice: Callable[[str], None]) -> bool:
    if not torch.backends.mkldnn.is_available() or any(not w.is_cpu or w.dtype != torch.float32 for w in weights):
        return False
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if not (fits := sum(weight.nbytes for weight in weights) < _MAX_PACKED_SHARE_OF_MEMORY * memory):
        notice("Sampling is slower, since this machine has too little memory for a packed copy of the weights.")
    return fits


def packed_product(weight: torch.Tensor, bias: torch.Tensor | None) -> Product:
    if kernels := kernels_for(weight):
        return compiled_product(kernels, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    return lambda rows: torch.ops.mkldnn._linear_pointwise.default(rows, packed, bias, "none", [], "")


def compiled_product(kernels: Kernels, weight: torch.Tensor, bias: torch.Tensor | None) -> Product:
    outputs, inputs = weight.shape[-2:]
    filler, expert_count = -outputs % kernels.panel, weight.shape[:-2].numel()
    panels = (pad(weight, (0, 0, 0, filler)) if filler else weight).reshape(-1, kernels.panel, inputs).mT.contiguous()
    start = weight.new_zeros(expert_count, outputs + filler) if bias is None else pad(bias, (0, filler)).contiguous()
    # Most models are published in bfloat16. Their weights then fit in half the bytes, with no bit lost.
    halves = panels.view(torch.int16).unflatten(2, (2, -1, 2))
    if paired := not halves[..., 0].any():
        panels = halves[..., 1].mT.contiguous()
    shape = (inputs, len(panels) // expert_count, paired)

    def product(rows: torch.Tensor, experts: torch.Tensor | None = None) -> torch.Tensor:
        if rows.dtype != torch.float32 or rows.shape[1] != inputs:
            raise ValueError(f"A product with {inputs} float32 inputs was given {rows.shape[1]} of {rows.dtype}.")
        rows, count = rows.contiguous(), rows.shape[0]
        found = rows.new_empty(count, outputs + filler)
        arguments = (rows.data_ptr(), panels.data_ptr(), start.data_ptr(), found.data_ptr(), count, *shape)
        if experts is None:
            kernels.library.product(*arguments)
        elif not kernels.library.routed_product(*arguments, experts.data_ptr(), expert_count):
            raise IndexError(f"A token was routed to none of the {expert_count} experts.")
        return found[:, :outputs].contiguous() if filler else found

    return product
