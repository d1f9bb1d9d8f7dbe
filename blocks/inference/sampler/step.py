"""One forward pass: which tokens it computes, where their keys and values go, and what each attends to."""

from bisect import bisect
from dataclasses import dataclass

import torch

from blocks.inference.sampler.adapters import Adapter
from blocks.inference.sampler.lanes import Lane, whole_blocks

ROW_MULTIPLE = 4
"""Matrix libraries round the rows of a smaller remainder differently, which would make a row depend on its batch."""
Spans = list[tuple[Adapter, slice]]
"""Which of a step's tokens each LoRA applies to."""
NO_WINDOW = 2**30
NO_SINK = -1e30
"""Finite, so that a running softmax can start from it."""


@dataclass(frozen=True)
class Scoring:
    """How one layer's attention weighs its keys."""

    scale: float
    window: int
    """A token sees this many positions, its own among them."""
    cap: float
    """Scores become `cap * tanh(score / cap)`, unless this is 0."""
    sinks: torch.Tensor
    """In float32, a further score for each query head, which has no value."""


@dataclass
class Segment:
    """One lane's tokens in a step, by index, and the slots of its recurrent state before and after them."""

    tokens: list[int]
    before: int
    after: int
    adapter: Adapter | None


@dataclass
class Tile:
    """Consecutive tokens of one lane, inside one block."""

    index: int
    count: int
    position: int
    lane_start: int
    twin_start: int
    shared: int
    """The lane at `twin_start` holds this many of the same first positions."""

    @property
    def reach(self) -> int:
        return whole_blocks(self.position + 1)


class Step:
    """A flat run of tokens. A prefix that several lanes need is computed once and written to each."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.spans: Spans = []
        self.index_of: dict[bytes, int] = {}
        self.written_slots: list[int] = []
        self.written_tokens: list[int] = []
        self.tiles: list[Tile] = []
        self.segments: dict[bytes, Segment] = {}
        self._span_start = 0
        self._latest_lanes: list[Lane] = []

    def feed(self, lane: Lane, tokens: list[int], prefixes: list[bytes], end: int, allowance: int) -> int:
        """Adds what the lane lacks up to `end`, computing at most `allowance` tokens. Returns the length it reaches."""
        tile = None
        for position in range(len(lane.prefixes), end):
            if prefixes[position] in self.index_of:
                tile = None
            else:
                if allowance <= 0:
                    return position
                allowance -= 1
                if tile is None or position == tile.reach:
                    self.tiles.append(tile := Tile(len(self.ids), 0, position, lane.start, *self._twin_of(lane)))
                tile.count += 1
                self.index_of[prefixes[position]] = len(self.ids)
                self.ids.append(tokens[position])
                self.positions.append(position)
            self.written_slots.append(lane.start + position)
            self.written_tokens.append(self.index_of[prefixes[position]])
        return end

    def end_span(self, adapter: Adapter | None) -> None:
        """Says whose the tokens fed since the last call are."""
        if count := len(self.ids) - self._span_start:
            filler = [0] * (-count % ROW_MULTIPLE)
            self.ids += filler
            self.positions += filler
            if adapter and adapter.factors:
                self.spans.append((adapter, slice(self._span_start, len(self.ids))))
            self._span_start = len(self.ids)

    def _twin_of(self, lane: Lane) -> tuple[int, int]:
        """Neighbours that read one copy of their common prefix find it in the processor's cache."""
        others = [other for other in self._latest_lanes if other is not lane]
        twin = max(others, key=lambda other: _common_length(lane, other), default=lane)
        self._latest_lanes = [twin, lane]
        return twin.start, _common_length(lane, twin)


def _common_length(one: Lane, other: Lane) -> int:
    both = range(min(len(one.prefixes), len(other.prefixes)))
    return bisect(both, False, key=lambda position: one.prefixes[position] != other.prefixes[position])
