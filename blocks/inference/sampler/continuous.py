"""The fast path: rows join and leave between steps, and no prefix is computed twice."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from blocks.inference.sampler.adapters import Adapter
from blocks.inference.sampler.lanes import Lane, Lanes, extend_prefixes, whole_blocks
from blocks.inference.sampler.network import Network
from blocks.inference.sampler.rows import Row, extend_rows
from blocks.inference.sampler.self_check import SelfCheck
from blocks.inference.sampler.states import SLOTS_PER_ROW, States
from blocks.inference.sampler.step import Step

MAX_ROWS = 64
STEP_TOKENS = 512
"""Prompts are read this much at a time, which bounds activations and how long other rows wait."""
GPU_STEP_TOKENS = 2048
"""A GPU reads this many in little more time than it takes to launch a step."""
RESERVED_TOKENS = 256
"""A row that outgrows this moves to a longer lane, so a generous `max_tokens` costs no memory."""
CPU_CACHE_BYTES = 4 << 30
GPU_CACHE_SHARE = 0.25


class ContinuousBatch:
    def __init__(self, model: Any, notice: Callable[[str], None]) -> None:
        """Raises if the fast path does not reproduce the model's own forward pass."""
        self._network = Network(model, notice)
        _check(model, self._network)
        budget, self._states, self._max_rows = _budget(model.device), None, MAX_ROWS
        if examples := self._network.mixers.examples:
            self._states = States(examples, budget // 2)
            self._max_rows = min(MAX_ROWS, self._states.slots // SLOTS_PER_ROW)
            budget = max(budget - self._states.nbytes, 0)
        self._lanes = Lanes(self._network.token_shape, budget, model.dtype, model.device)
        self._step_tokens = GPU_STEP_TOKENS if model.device.type == "cuda" else STEP_TOKENS
        self._waiting: deque[Row] = deque()
        self._running: dict[Row, Lane] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def obstacle(self, row: Row) -> str | None:
        """The kind of request that this row is, if the fast path would not be exact for it."""
        factors = row.adapter.factors if row.adapter else {}
        if factors is None or not factors.keys() <= self._network.adaptable:
            return "An adapter that is more than a plain LoRA of the text layers' unquantised projections"
        if row.longest > self._network.exact_length:
            return f"A request that may pass {self._network.exact_length} tokens, where this model's attention changes,"
        return None

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def advance(self) -> None:
        self._admit()
        if self._running:
            self._step_or_isolate(list(self._running))
        for row, lane in list(self._running.items()):
            if row.done or len(row.tokens) > lane.size:
                self._lanes.release(self._running.pop(row))
                if self._states:
                    self._states.snapshot(lane)
                if not row.done:
                    self._waiting.appendleft(row)
        self._lanes.drop_forgotten()

    def _admit(self) -> None:
        """Strictly in order, so that short prompts cannot starve a long one."""
        while self._waiting and len(self._running) < self._max_rows:
            row = self._waiting[0]
            if not row.done:
                try:
                    extend_prefixes(row.prefixes, row.tokens, row.adapter)
                    size = whole_blocks(min(row.longest - 1, len(row.tokens) + RESERVED_TOKENS))
                    # The last token is always computed: its logits are not cached.
                    lane = self._lanes.open(row.prefixes[:-1], size, row.adapter)
                    if lane is None:
                        return
                    if self._states:
                        self._states.resume(lane, len(row.request.prompt), self._running.values())
                    self._running[row] = lane
                except Exception as error:
                    row.fail(error)
            self._waiting.popleft()

    def _step_or_isolate(self, rows: list[Row]) -> None:
        """A failed step has changed no row, so halving the batch finds the rows at fault."""
        try:
            self._step(rows)
            return
        except Exception as error:
            if len(rows) == 1:
                rows[0].fail(error)
                return
        self._step_or_isolate(rows[: len(rows) // 2])
        self._step_or_isolate(rows[len(rows) // 2 :])

    def _step(self, rows: list[Row]) -> None:
        step, reached = self._plan([row for row in rows if not row.done])
        if not step.ids:
            return
        fed = [(lane, new) for row, lane, length in reached if (new := row.prefixes[len(lane.prefixes) : length])]
        for lane, new in fed:
            self._lanes.clear(lane, whole_blocks(len(lane.prefixes)), whole_blocks(len(lane.prefixes) + len(new)))
        if self._states:
            self._states.add_segments(step, fed, self._running.values())
        ready = [row for row, _, length in reached if length == len(row.tokens)]
        wanted = [step.index_of[row.prefixes[-1]] for row in ready]
        logits = self._network.logits(step, self._lanes.memory, self._states.memory if self._states else [], wanted)
        if ready:
            extend_rows(ready, logits)
        for lane, new in fed:
            lane.prefixes += new
            if self._states:
                self._states.advance(step, lane)

    def _plan(self, rows: list[Row]) -> tuple[Step, list[tuple[Row, Lane, int]]]:
        """The step, and the length that it brings each row's lane to."""
        by_adapter: dict[Adapter | None, list[Row]] = {}
        for row in rows:
            extend_prefixes(row.prefixes, row.tokens, row.adapter)
            by_adapter.setdefault(row.adapter, []).append(row)
        step, reached, lanes = Step(), [], self._running
        decoding = {row for row in rows if len(row.tokens) - len(lanes[row].prefixes) == 1}
        for adapter, group in by_adapter.items():
            # Decoding rows go in the order of their lanes, so that neighbours share an attention call.
            for row in sorted(group, key=lambda row: lanes[row].start if row in decoding else torch.inf):
                lane, allowance = lanes[row], 1 if row in decoding else self._step_tokens - len(step.ids)
                end = self._states.next_stop(step, lane, row.prefixes) if self._states else len(row.tokens)
                reached.append((row, lane, step.feed(lane, row.tokens, row.prefixes, end, allowance)))
            step.end_span(adapter)
        return step, reached


def _budget(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    # What a trainer in this process has freed stays with torch's allocator, and the driver counts it as used.
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(GPU_CACHE_SHARE * (torch.cuda.mem_get_info(device)[0] + unused))


def _check(model: Any, network: Network) -> None:
    """Two sequences that share a prefix, prefilled side by side in two pieces and then decoded."""
    check = SelfCheck(model)
    (layers, heads, size), room = network.token_shape, whole_blocks(check.length)
    memory = torch.zeros(layers, 2, heads, 2 * room, size, dtype=model.dtype, device=model.device)
    states = States(network.mixers.examples, 0) if network.mixers.examples else None
    lanes, names = [Lane(0, room, None), Lane(room, room, None)], [[], []]
    for prefixes, tokens in zip(names, check.sequences, strict=True):
        extend_prefixes(prefixes, tokens, None)
    place_of = {name: place for place, name in enumerate(names[0] + names[1])}
    for stage, length in check.stages:
        step, fed = Step(), []
        for lane, tokens, prefixes in zip(lanes, check.sequences, names, strict=True):
            step.feed(lane, tokens, prefixes, length, length)
            fed.append((lane, prefixes[len(lane.prefixes) : length]))
        step.end_span(None)
        if states:
            states.add_segments(step, fed, lanes)
        places = [place_of[name] for name in step.index_of] + [-1] * (len(step.ids) - len(step.index_of))
        ends = [new[-1] for _, new in fed]
        forward = partial(
            network.logits, step, memory, states.memory if states else [], [step.index_of[e] for e in ends]
        )
        check.compare(network.model, stage, places, [place_of[end] for end in ends], forward)
        for lane, new in fed:
            lane.prefixes += new
            if states:
                states.advance(step, lane)
    check.conclude()
