# pyright: reportMissingImports=false, reportIndexIssue=false
"""Attention on a GPU: one Triton kernel a layer, over every lane in place.

torch's own variable-length kernels each lack something: float32, grouped heads or a cap on the scores.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from blocks.inference.sampler.step import Scoring, Step

_BLOCK_BYTES = 16 << 10
"""Of queries, keys or values at a time, so that they fit any card's shared memory."""


@triton.jit(do_not_specialize=["slots", "window"])
def _attend(  # noqa: ANN202
    tiles: tl.tensor,
    projected: tl.tensor,
    memory: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    slots: tl.int64,
    window: tl.int64,
    scale: tl.float32,
    cap: tl.constexpr,
    heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    block: tl.constexpr,
):
    """Some of a tile's queries that share a key head, with a running softmax that starts at their sinks."""
    tile, head, first_row = tiles + 4 * tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2) * block
    index, count, position, lane_start = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if first_row < count * group:
        rows, columns = first_row + tl.arange(0, block), tl.arange(0, padded_size)[None, :]
        tokens, query_heads = tl.minimum(rows // group, count - 1), head * group + rows % group
        asked = ((index + tokens) * (group + 2) * heads + query_heads)[:, None] * size + columns
        queries = tl.load(projected + asked, columns < size, 0.0)
        top, total = tl.load(sinks + query_heads), tl.full([block], 1.0, tl.float32)
        mixed, end = tl.zeros([block, padded_size], tl.float32), position + count
        for first in range(tl.maximum(position - window + 1, 0), end, block):
            seen = first + tl.arange(0, block)
            stored = memory + (head * slots + lane_start + seen)[:, None] * size + columns
            written = (seen < end)[:, None] & (columns < size)
            keys, values = tl.load(stored, written, 0.0), tl.load(stored + heads * slots * size, written, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            if cap > 0:
                scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
            distance = (position + tokens)[:, None] - seen[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None], input_precision="ieee")
            top, total = higher, total * fading + tl.sum(weights, 1)
        given = ((index + tokens) * group * heads + query_heads)[:, None] * size + columns
        tl.store(outputs + given, mixed / total[:, None], (rows < count * group)[:, None] & (columns < size))


class GpuAttention:
    def __init__(self, step: Step, memory: torch.Tensor, scorings: Sequence[Scoring]) -> None:
        _, _, heads, self._slots, size = memory.shape
        device, self._query_heads = memory.device, len(scorings[0].sinks)
        self._layers = zip(memory.flatten(1, 2), scorings, strict=True)
        self._tiles = torch.tensor([(t.index, t.count, t.position, t.lane_start) for t in step.tiles], device=device)
        self._written_slots, self._written = torch.tensor([step.written_slots, step.written_tokens], device=device)
        group, padded_size = self._query_heads // heads, max(16, triton.next_power_of_2(size))
        block = min(max(_BLOCK_BYTES // (padded_size * memory.itemsize), 16), 64)
        self._grid = (len(step.tiles), heads, triton.cdiv(max(tile.count for tile in step.tiles) * group, block))
        self._shape = (heads, group, size, padded_size, block)

    def __call__(self, heads: torch.Tensor) -> torch.Tensor:
        memory, scoring = next(self._layers)
        heads = heads.to(memory.dtype).contiguous()
        memory.index_copy_(1, self._written_slots, heads[self._written, self._query_heads :].transpose(0, 1))
        outputs = heads.new_zeros(len(heads), self._query_heads * heads.shape[2])
        numbers = (self._slots, scoring.window, scoring.scale, scoring.cap, *self._shape)
        with torch.cuda.device_of(memory):
            _attend[self._grid](self._tiles, heads, memory, scoring.sinks, outputs, *numbers, num_stages=2)
        return outputs
