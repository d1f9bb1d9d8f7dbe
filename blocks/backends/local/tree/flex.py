"""Tree attention on a GPU: FlexAttention, which skips the blocks that hold no ancestor."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shapes
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from blocks.backends.local.tree.forest import Forest

_BLOCK = 128


def mask(forest: Forest, window: int | None, device: torch.device) -> BlockMask:
    """Built from each block's extremes: nothing here has a cell for every pair of nodes.

    Nodes that see only themselves fill it to whole blocks, and to two at least: other lengths compile other kernels.
    """
    count = len(forest.ends)
    filler = range(count, max(2, -(-count // _BLOCK)) * _BLOCK)
    ends = torch.tensor(forest.ends + [node + 1 for node in filler], dtype=torch.int32, device=device)
    depths = torch.tensor(forest.depths + [0] * len(filler), dtype=torch.int32, device=device)
    floors = depths - (window or count)

    starts = torch.arange(0, len(ends), _BLOCK, device=device)
    queries, keys = starts[:, None], starts[None, :]
    end, depth, floor = (values.view(-1, _BLOCK).aminmax(dim=1) for values in (ends, depths, floors))
    full = (keys < queries) & (queries + _BLOCK <= end.min) & (depth.min > floor.max[:, None])
    partial = (keys <= queries) & (queries < end.max) & (depth.max > floor.min[:, None]) & ~full

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        chosen = chosen[None, None].int()
        return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()

    def is_seen(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (depths[key] > floors[query])

    return BlockMask.from_kv_blocks(*listed(partial), *listed(full), BLOCK_SIZE=_BLOCK, mask_mod=is_seen)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    count = query.shape[2]
    # Copied even when whole, so that every pass has the same strides and so the same kernel.
    filled = [pad(part.transpose(1, 2), (0, 0, 0, 0, 0, mask.shape[-1] - count)) for part in (query, key, value)]
    # Each model has its own kernels, with gradients and without. Past the limit, torch would stop compiling.
    # The scale and the cap must be constants, and a length must not be tied to a size that it happens to equal.
    with (
        torch._dynamo.config.patch(recompile_limit=64, specialize_float=True),
        shapes.patch(use_duck_shape=False),  # pyright: ignore[reportAttributeAccessIssue]
    ):
        output, sums = _kernel(scale, cap)(*(part.contiguous() for part in filled), mask)
    if sinks is not None:  # A sink takes its share of the softmax and adds no value.
        output = (output * (sums - sinks[:, None]).sigmoid()[..., None]).to(value.dtype)
    return output[:, :, :count]


@cache
def _kernel(scale: float, cap: float | None) -> Callable[..., Any]:
    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return (score / cap).tanh() * cap if cap else score

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> tuple[Tensor, Tensor]:
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        found: Any = flex_attention(query, key, value, capped, mask, scale, True, return_aux=AuxRequest(lse=True))
        return found[0], found[1].lse

    # Uncompiled, FlexAttention computes every score.
    return torch.compile(kernel, dynamic=True, fullgraph=True)
