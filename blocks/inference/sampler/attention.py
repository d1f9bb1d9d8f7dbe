"""Attention of a step's tokens over their lanes, read in place."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from blocks.inference.sampler.kernels import Kernels, kernels_for
from blocks.inference.sampler.lanes import BLOCK, Lane
from blocks.inference.sampler.step import NO_SINK, ROW_MULTIPLE, Scoring, Step, Tile

LaneAttention = Callable[[torch.Tensor], torch.Tensor]
"""Each call is the next layer's. From (tokens, query then key then value heads, size), a row a token."""
Implementation = Callable[[Step, torch.Tensor, Sequence[Scoring]], LaneAttention]


def best_attention(memory: torch.Tensor, scorings: Sequence[Scoring], notice: Callable[[str], None]) -> Implementation:
    """For lanes in a memory like this one, which may be overwritten."""
    if (kernels := kernels_for(memory)) and memory.shape[4] % kernels.panel == 0:
        return partial(CompiledAttention, kernels)
    if memory.is_cuda:
        try:
            from blocks.inference.sampler.gpu_attention import GpuAttention

            step, heads = Step(), len(scorings[0].sinks) + 2 * memory.shape[2]
            step.feed(Lane(0, BLOCK, None), [0], [b""], 1, 1)
            GpuAttention(step, memory, scorings)(memory.new_zeros(1, heads, memory.shape[4]))
            return GpuAttention
        except Exception as error:  # Triton may be missing, lack a C compiler, or not know this card.
            notice(f"Sampling is slower, since Triton could not build its attention kernel: {error!r:.200}")
    return TorchAttention


class CompiledAttention:
    def __init__(self, kernels: Kernels, step: Step, memory: torch.Tensor, scorings: Sequence[Scoring]) -> None:
        (_, _, heads, slots, size), query_heads = memory.shape, len(scorings[0].sinks)
        self._attend, self._layers = kernels.library.attend, zip(memory, scorings, strict=True)
        self._shape, self._width = (len(step.ids), query_heads + 2 * heads, size), query_heads * size
        tiles = [(t.index, t.count, t.position, t.lane_start, t.twin_start, t.shared) for t in step.tiles]
        self._lists = [torch.tensor(numbers) for numbers in (tiles, step.written_slots, step.written_tokens)]
        counts = [query_heads, heads, size, slots, len(tiles), len(step.written_slots)]
        self._layout = torch.tensor(counts + [numbers.data_ptr() for numbers in self._lists])
        """The `Layout` of kernels.c."""

    def __call__(self, heads: torch.Tensor) -> torch.Tensor:
        if heads.shape != self._shape:
            raise ValueError(f"Attention for {self._shape} was given {tuple(heads.shape)}.")
        heads, (memory, scoring) = heads.float().contiguous(), next(self._layers)
        outputs = heads.new_zeros(len(heads), self._width)
        pointers = [part.data_ptr() for part in (self._layout, heads, memory, outputs, scoring.sinks)]
        if not self._attend(*pointers, scoring.scale, scoring.cap, scoring.window):
            raise MemoryError("There is not enough memory for attention.")
        return outputs


class TorchAttention:
    """A token attends up to the end of its own block, so its sums are taken in one order however it is batched."""

    def __init__(self, step: Step, memory: torch.Tensor, scorings: Sequence[Scoring]) -> None:
        (layers, _, heads, slots, size), query_heads = memory.shape, len(scorings[0].sinks)
        device, group = memory.device, query_heads // heads
        # Everything is moved as rows of one head's size, by indices that serve every layer.
        numbered = torch.arange(len(step.ids) * (query_heads + 2 * heads)).view(len(step.ids), -1)
        # Query heads that share a key head become rows of one matrix, so that keys are never repeated.
        queries = numbered[:, :query_heads].view(-1, heads, group)
        self._layers, self._group = zip(memory.view(layers, -1, size), scorings, strict=True), group
        self._fused = not any(one.cap for one in scorings) and bool(
            torch.cat([one.sinks for one in scorings]).max() <= NO_SINK
        )
        windows = {scoring.window for scoring in scorings}
        self._calls: list[tuple[Iterator[torch.Tensor], Iterator[torch.Tensor], dict[int, torch.Tensor]]] = []
        order = []
        for run in _runs(step.tiles):
            first, used = run[0], run[0].count * group
            rows = torch.arange(used + -used % ROW_MULTIPLE)
            rows = torch.where(rows < used, rows, rows % group)  # Filler repeats the first token's heads, in turn.
            starts = torch.tensor([[tile.index, tile.position] for tile in run])
            tokens, positions = starts[:, :1] + rows // group, starts[:, 1:] + rows // group
            order.append(queries[tokens, :, rows % group].flatten())
            distance = positions.to(device)[:, None, :, None] - torch.arange(first.reach, device=device)
            masks = {w: torch.where((distance >= 0) & (distance < w), 0, -torch.inf).to(memory) for w in windows}
            spacing = run[1].lane_start - first.lane_start if len(run) > 1 else first.reach
            keys, values = memory.as_strided(
                (2, layers, len(run), heads, first.reach, size),
                (memory.stride(1), memory.stride(0), spacing * size, slots * size, size, 1),
                first.lane_start * size,
            )
            self._calls.append((iter(keys), iter(values), masks))
        asked, written = torch.cat(order), numbered[step.written_tokens, query_heads:].flatten()
        self._taken, self._sizes = torch.cat([written, asked]).to(device), [len(written), *map(len, order)]
        self._slots = (torch.tensor(step.written_slots)[:, None] + slots * torch.arange(2 * heads)).flatten().to(device)
        back = torch.zeros(numbered.numel(), dtype=torch.long)
        self._back = back.scatter_reduce_(0, asked, torch.arange(len(asked)), "amax")[queries.flatten()].to(device)

    def __call__(self, heads: torch.Tensor) -> torch.Tensor:
        count, _, size = heads.shape
        (memory, scoring), outputs = next(self._layers), []
        written, *asked = heads.view(-1, size).index_select(0, self._taken).to(memory.dtype).split(self._sizes)
        memory.index_put_((self._slots,), written)
        for queries, (keys, values, masks) in zip(asked, self._calls, strict=True):
            lanes, _, rows, _ = (mask := masks[scoring.window]).shape
            queries = queries.view(lanes, rows, -1, size).transpose(1, 2)
            if self._fused:
                output = scaled_dot_product_attention(queries, next(keys), next(values), mask, scale=scoring.scale)
            else:
                output = self._weights(queries @ next(keys).mT, mask, scoring).to(memory) @ next(values)
            outputs.append(output.transpose(1, 2).reshape(-1, size))
        return (torch.cat(outputs) if outputs[1:] else outputs[0]).index_select(0, self._back).view(count, -1)

    def _weights(self, products: torch.Tensor, mask: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """With a cap or sinks, which torch's fused attention does not take."""
        scores = products.float() * scoring.scale
        scores = (scoring.cap * (scores / scoring.cap).tanh() if scoring.cap else scores) + mask
        sinks = scoring.sinks.view(-1, self._group)[:, torch.arange(scores.shape[2]) % self._group, None]
        return (scores - torch.logaddexp(scores.logsumexp(dim=-1, keepdim=True), sinks)).exp()


def _runs(tiles: list[Tile]) -> list[list[Tile]]:
    """Tiles of one shape in evenly spaced lanes are one strided view of the memory, and so one call."""
    runs: list[list[Tile]] = []
    for tile in tiles:
        if runs:
            run = runs[-1]
            stride = tile.lane_start - run[-1].lane_start
            even = stride > 0 and (len(run) == 1 or stride == run[1].lane_start - run[0].lane_start)
            if even and (tile.count, tile.reach) == (run[0].count, run[0].reach):
                run.append(tile)
                continue
        runs.append([tile])
    return runs
