"""Tree attention on a CPU: one kernel call for each tile of queries and keys, merged by their log-sum-exp."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blocks.backends.local.tree.forest import Forest

# Queries in a tile that has a mask, or whose scores are written out.
_QUERIES = 128
# Finite, so that a query that sees nothing of a tile gets no share from it, and no NaN.
_HIDDEN = -1e30

# The kernels behind scaled_dot_product_attention on a CPU. Unlike it, they expose the log-sum-exp.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class Tile:
    """Every key is an ancestor of every query that does not come before it."""

    queries: slice
    keys: slice
    bias: Tensor | None = None

    @property
    def is_causal(self) -> bool:
        return self.bias is None and self.queries == self.keys


def mask(forest: Forest, window: int | None, _device: torch.device) -> list[Tile]:
    """A tile for each chain and each branch, cut down to the window where that hides something."""
    whole = [*(Tile(chain, chain) for chain in forest.chains), *(Tile(*branch) for branch in forest.branches)]
    if not window or max(forest.depths) < window:
        return whole
    depths = torch.tensor(forest.depths)
    return [part for tile in whole for part in _within(tile, depths, window)]


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: list[Tile], scale: float, cap: float | None, sinks: Tensor | None
) -> Any:
    is_fused = not cap and key.shape[-1] == value.shape[-1]
    if not is_fused:
        nodes = torch.arange(query.shape[2])
        mask = [part for tile in mask for part in ([tile] if tile.bias is not None else _within(tile, nodes, math.inf))]
    return _Merged.apply(query, key, value, sinks, mask, _Fused(scale) if is_fused else _WrittenOut(scale, cap))


def _within(tile: Tile, depths: Tensor, window: float) -> Iterator[Tile]:
    for start in range(tile.queries.start, tile.queries.stop, _QUERIES):
        own = depths[start : min(start + _QUERIES, tile.queries.stop), None]
        gaps = own - depths[tile.keys]
        seen = (gaps >= 0) & (gaps < window)
        if seen.any():
            rows, columns = (seen.any(dim).nonzero()[[0, -1], 0].tolist() for dim in (1, 0))
            bias = torch.where(seen[rows[0] : rows[1] + 1, columns[0] : columns[1] + 1], 0.0, _HIDDEN)
            keys = slice(tile.keys.start + columns[0], tile.keys.start + columns[1] + 1)
            yield Tile(slice(start + rows[0], start + rows[1] + 1), keys, bias)


@dataclass(frozen=True)
class _Fused:
    scale: float

    def forward(self, tile: Tile, *heads: Tensor) -> tuple[Tensor, Tensor]:
        return _flash(*heads, 0.0, tile.is_causal, attn_mask=tile.bias, scale=self.scale)

    def backward(self, tile: Tile, *given: Tensor) -> tuple[Tensor, ...]:
        return _flash_backward(*given, 0.0, tile.is_causal, attn_mask=tile.bias, scale=self.scale)


@dataclass(frozen=True)
class _WrittenOut:
    """For what the fused kernel lacks: a soft cap, and values of another width than the keys."""

    scale: float
    cap: float | None

    def forward(self, tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._scores(tile, query, key)
        return scores.softmax(-1) @ _for_each_head(value, query), scores.logsumexp(-1)

    @torch.enable_grad()
    def backward(self, tile: Tile, gradient: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        query, key, value = heads = [part.detach().requires_grad_() for part in given[:3]]
        output, sums = (part.detach() for part in given[3:])
        weights = (self._scores(tile, query, key) - sums[..., None]).exp()
        # The second term is the tile's effect on the softmax's denominator.
        share = weights @ _for_each_head(value, query) - weights.sum(-1, keepdim=True) * output
        return torch.autograd.grad(share, heads, gradient.float())

    def _scores(self, tile: Tile, query: Tensor, key: Tensor) -> Any:
        scores: Any = query.float() @ _for_each_head(key, query).mT * self.scale
        return ((scores / self.cap).tanh() * self.cap if self.cap else scores) + tile.bias


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], dim=1)


class _Merged(torch.autograd.Function):
    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiles: list[Tile], kernel: Any
    ) -> Tensor:
        batch, heads, nodes, _ = query.shape
        output = query.new_zeros(batch, nodes, heads, value.shape[-1], dtype=torch.float32).transpose(1, 2)
        sums = query.new_empty(batch, nodes, heads, dtype=torch.float32).transpose(1, 2)
        # A sink is a key whose value is zero.
        sums[:] = _HIDDEN if sinks is None else sinks[:, None]
        for tile in tiles:
            below, above = tile.queries, tile.keys
            part, part_sums = kernel.forward(tile, query[:, :, below], key[:, :, above], value[:, :, above])
            so_far = sums[:, :, below]
            output[:, :, below].lerp_(part.float(), (part_sums - so_far).sigmoid_()[..., None])
            torch.logaddexp(so_far, part_sums, out=so_far)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, sums, sinks)
        ctx.tiles, ctx.kernel = tiles, kernel
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, sums, sinks = ctx.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (query, key, value)]
        # Given the merged output and log-sum-exp, the kernel yields each tile's share of the gradient.
        for tile in ctx.tiles:
            below, above = tile.queries, tile.keys
            heads = query[:, :, below], key[:, :, above], value[:, :, above]
            parts = ctx.kernel.backward(tile, gradients[0][:, :, below], *heads, output[:, :, below], sums[:, :, below])
            for total, span, part in zip(totals, (below, above, above), parts, strict=True):
                total[:, :, span].add_(part)
        to_sinks = None
        if ctx.needs_input_grad[3]:
            to_sinks = -((sinks[:, None] - sums).exp() * (gradients[0].float() * output).sum(-1)).sum((0, 2))
        return *(total.to(query.dtype) for total in totals), to_sinks, None, None
