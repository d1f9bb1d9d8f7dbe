"""A mixture's routed experts over packed weights. torch's products repack each expert's weights at every step."""

import copy
from functools import partial
from typing import Any

import torch

from blocks.inference.sampler.kernels import kernels_for
from blocks.inference.sampler.products import Product, compiled_product

_PARTS = ("gate_up_proj", "down_proj")


def gated_experts(model: Any) -> list[Any]:
    """The modules in transformers' common layout for experts, which holds each projection of all in one tensor."""
    return [
        module
        for module in model.modules()
        if getattr(module, "has_gate", False)
        and not getattr(module, "has_post_expert_norm", True)
        and all(type(getattr(module, part, None)) is torch.nn.Parameter for part in _PARTS)
    ]


def expert_weights(experts: Any) -> list[torch.Tensor]:
    """Each as (experts, outputs, inputs)."""
    return [getattr(experts, part).mT if experts.is_transposed else getattr(experts, part) for part in _PARTS]


def pack_experts(experts: Any) -> None:
    if kernels := kernels_for(experts.down_proj):
        biases = [getattr(experts, f"{part}_bias") if experts.has_bias else None for part in _PARTS]
        widen, narrow = map(partial(compiled_product, kernels), expert_weights(experts), biases)
        experts.forward = partial(_routed, widen, copy.copy(experts)._apply_gate, narrow)


def _routed(
    widen: Product, gate: Product, narrow: Product, states: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """`chosen` and `shares` have a column for each expert that a token goes to."""
    experts, order = chosen.flatten().long().sort()
    outputs = narrow(gate(widen(states.index_select(0, order // chosen.shape[1]), experts)), experts)
    return (shares[:, None].float() @ outputs.index_select(0, order.argsort()).view(*chosen.shape, -1))[:, 0]
