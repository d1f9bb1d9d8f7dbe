"""The memory of recurrent layers. A state cannot be cut back as a lane can, so rows resume from snapshots."""

from collections.abc import Collection, Sequence

import torch

from blocks.inference.sampler.lanes import Lane
from blocks.inference.sampler.mixers import LayerState
from blocks.inference.sampler.step import Segment, Step

REWRITTEN_TOKENS = 8
"""A chat template may drop this many of a prompt's last tokens, such as `<think>`, from the next turn's prompt."""
LEAST_GAIN = 32
"""Stopping a prompt for its state costs a step, which is not worth saving fewer tokens than this."""
SLOTS_PER_ROW = 4
"""The state before a step and after it, so that a failed step changes no row, and two snapshots."""
_MIN_SLOTS, _MAX_SLOTS = 8, 512


class States:
    def __init__(self, examples: list[LayerState], budget: int) -> None:
        """`examples` has one row's state in each recurrent layer. Slot 0 stays zero: the state before any token."""
        size = sum(part.nbytes for layer in examples for part in layer.values())
        self.slots = min(max(budget // size, _MIN_SLOTS), _MAX_SLOTS)
        self.nbytes = self.slots * size
        self.memory: list[LayerState] = [
            {key: part.new_empty(self.slots, *part.shape[1:]) for key, part in layer.items()} for layer in examples
        ]
        torch._foreach_zero_([part[0] for layer in self.memory for part in layer.values()])
        self._snapshots: dict[bytes, int] = {}
        """Slots by the name of their prefix, the least recently used first."""

    def resume(self, lane: Lane, prompt_length: int, running: Collection[Lane]) -> None:
        """Cuts a new lane back to its longest prefix whose state is known, and chooses where to take snapshots."""
        known = self._snapshots | {other.prefixes[-1]: other.state for other in running if other.prefixes}
        fork = len(lane.prefixes)  # Others may part from the cached text here too, as after a system prompt.
        while lane.prefixes and lane.prefixes[-1] not in known:
            lane.prefixes.pop()
        if lane.prefixes:
            lane.state = known[lane.prefixes[-1]]
            self.snapshot(lane)
        for stop in sorted([fork, prompt_length - REWRITTEN_TOKENS]):
            if stop - max(lane.stops, default=len(lane.prefixes)) >= LEAST_GAIN:
                lane.stops.append(stop)

    def snapshot(self, lane: Lane) -> None:
        if lane.prefixes:
            self._snapshots.pop(lane.prefixes[-1], None)
            self._snapshots[lane.prefixes[-1]] = lane.state

    def next_stop(self, step: Step, lane: Lane, prefixes: Sequence[bytes]) -> int:
        """At a snapshot, or where the lane parts from the step's tokens, so that all that part there share a state."""
        start = len(lane.prefixes)
        stop = min((stop for stop in lane.stops if stop > start), default=len(prefixes))
        fork = next((at for at in range(start, stop) if prefixes[at] not in step.index_of), stop)
        return fork if fork - start >= LEAST_GAIN else stop

    def add_segments(self, step: Step, fed: list[tuple[Lane, list[bytes]]], running: Collection[Lane]) -> None:
        """Given each lane's new prefixes. Lanes that reach the same prefix share a segment and a slot."""
        ends = {prefixes[-1]: (lane, prefixes) for lane, prefixes in fed}
        unheld = set(range(1, self.slots)) - {lane.state for lane in running}
        while len(free := unheld - set(self._snapshots.values())) < len(ends):
            del self._snapshots[next(iter(self._snapshots))]
        for (end, (lane, prefixes)), slot in zip(ends.items(), sorted(free), strict=False):
            step.segments[end] = Segment([step.index_of[name] for name in prefixes], lane.state, slot, lane.adapter)

    def advance(self, step: Step, lane: Lane) -> None:
        """Once the step has succeeded and the lane has its new prefixes."""
        lane.state = step.segments[lane.prefixes[-1]].after
        if len(lane.prefixes) in lane.stops:
            self.snapshot(lane)
