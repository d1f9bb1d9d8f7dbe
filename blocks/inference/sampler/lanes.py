"""The key-value memory. A row writes into its own lane, which stays behind as the prefix cache when the row ends."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from blocks.inference.sampler.adapters import Adapter

BLOCK = 32
"""Lanes hold, and attention reads, whole blocks of positions."""
MAX_IDLE_LANES = 256


def whole_blocks(positions: int) -> int:
    return -(-positions // BLOCK) * BLOCK


def extend_prefixes(prefixes: list[bytes], tokens: Sequence[int], adapter: Adapter | None) -> None:
    """Names each prefix of `tokens` by a chained digest: equal names mean equal keys and values."""
    name = prefixes[-1] if prefixes else str(adapter.serial if adapter else 0).encode()
    for token in tokens[len(prefixes) :]:
        name = hashlib.blake2b(b"%b:%d" % (name, token), digest_size=16).digest()
        prefixes.append(name)


@dataclass(eq=False)
class Lane:
    start: int
    size: int
    adapter: Adapter | None
    prefixes: list[bytes] = field(default_factory=list)
    """The name of each position computed so far."""
    state: int = 0
    """The slot of the recurrent layers' state after the last of them."""
    stops: list[int] = field(default_factory=list)
    """The lengths at which that state is kept as a snapshot."""


class Lanes:
    def __init__(
        self, token_shape: tuple[int, int, int], budget: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`token_shape` is (layers, key-value heads, head size). `budget` is in bytes."""
        layers, heads, size = token_shape
        self._usual_slots = whole_blocks(budget // (2 * max(layers, 1) * heads * size * dtype.itemsize))
        self.memory = torch.empty(layers, 2, heads, 0, size, dtype=dtype, device=device)
        self._busy: list[Lane] = []
        self._idle: list[Lane] = []

    def open(self, prefixes: Sequence[bytes], size: int, adapter: Adapter | None) -> Lane | None:
        """A lane that starts with as much of `prefixes` as any lane has. None if busy lanes leave no room."""
        if not self._busy:
            self._make_room_for(size)
        if self._gap(self._busy, size) is None:
            return None
        source, known = self._longest_match(prefixes)
        if source in self._idle and known == len(source.prefixes):
            self._idle.remove(source)  # An earlier turn: the new lane holds all that it held.
        while (start := self._gap(self._busy + self._idle, size)) is None:
            del self._idle[0]
        if source and source.start != start:
            # The source may have just been evicted to make this room; its contents are still there.
            found = self.memory[..., source.start : source.start + known, :]
            self.memory[..., start : start + known, :] = found.clone() if abs(source.start - start) < known else found
        self._busy.append(Lane(start, size, adapter, list(prefixes[:known])))
        self.clear(self._busy[-1], known, whole_blocks(known))
        return self._busy[-1]

    def clear(self, lane: Lane, first: int, end: int) -> None:
        """Attention reads past a lane's last position. A mask hides stale numbers there, but not a stale NaN."""
        if first < end:
            self.memory[..., lane.start + first : lane.start + end, :] = 0

    def release(self, lane: Lane) -> None:
        self._busy.remove(lane)
        if lane.prefixes:
            lane.size = whole_blocks(len(lane.prefixes))
            self._idle = [*self._idle, lane][-MAX_IDLE_LANES:]

    def drop_forgotten(self) -> None:
        self._idle = [lane for lane in self._idle if not (lane.adapter and lane.adapter.forgotten)]

    def _make_room_for(self, lane_size: int) -> None:
        """A sequence beyond the budget gets memory of its own size, which is given back once a shorter one follows."""
        layers, _, heads, slots, size = self.memory.shape
        if slots == self._usual_slots >= lane_size or self._usual_slots < lane_size <= slots:
            return
        slots = self._usual_slots if lane_size <= self._usual_slots else whole_blocks(lane_size * 9 // 8)
        self._idle = []
        self.memory = self.memory.new_empty(layers, 2, heads, 0, size)  # Frees the old before taking the new.
        self.memory = self.memory.new_empty(layers, 2, heads, slots, size)

    def _longest_match(self, prefixes: Sequence[bytes]) -> tuple[Lane | None, int]:
        source, known = None, 0
        for lane in self._busy + self._idle[::-1]:
            end = min(len(prefixes), len(lane.prefixes))
            while known < end and lane.prefixes[known] == prefixes[known]:
                source, known = lane, known + 1
        return source, known

    def _gap(self, lanes: Iterable[Lane], size: int) -> int | None:
        start = 0
        for lane in sorted(lanes, key=lambda lane: lane.start):
            if lane.start - start >= size:
                break
            start = lane.start + lane.size
        return start if start + size <= self.memory.shape[3] else None
