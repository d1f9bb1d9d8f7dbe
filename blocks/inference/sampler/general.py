"""The general path: fixed batches over transformers' own cache, for whatever the fast path would not get exactly."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from blocks.inference.sampler.rows import Row, extend_rows
from blocks.inference.sampler.self_check import SelfCheck, reason

MAX_ROWS = 64
MAX_BATCH_TOKENS = 32_768


class FixedBatches:
    def __init__(self, model: Any, notice: Callable[[str], None]) -> None:
        self._model, self._notice = model, notice
        self._waiting: list[Row] = []
        self._steps: Iterator[None] | None = None
        self._caches_exactly: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._steps)

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def advance(self) -> None:
        self._steps = self._steps or self._sample_or_isolate(self._next_batch())
        try:
            next(self._steps)
        except StopIteration:
            self._steps = None

    def _next_batch(self) -> list[Row]:
        batch, later, prompt, reply = [], [], 0, 0
        for row in self._waiting:
            sizes = max(prompt, len(row.tokens)), max(reply, row.request.max_tokens)
            fits = len(batch) < MAX_ROWS and sum(sizes) * (len(batch) + 1) <= MAX_BATCH_TOKENS
            if not batch or (fits and row.adapter is batch[0].adapter):
                batch.append(row)
                prompt, reply = sizes
            else:
                later.append(row)
        self._waiting = later
        return batch

    def _sample_or_isolate(self, rows: list[Row]) -> Iterator[None]:
        """Halving finds the rows at fault. The others go on from the tokens they have."""
        try:
            yield from self._sample(rows)
            return
        except Exception as error:
            if len(rows) == 1:
                rows[0].fail(error)
                return
        yield from self._sample_or_isolate(rows[::2])
        yield from self._sample_or_isolate(rows[1::2])

    def _sample(self, rows: list[Row]) -> Iterator[None]:
        """Yields after each forward pass."""
        if not (rows := [row for row in rows if not row.done]):
            return
        model = rows[0].adapter.applied_by_peft(self._model) if rows[0].adapter else self._model
        if model not in self._caches_exactly:
            self._caches_exactly[model] = True
            try:
                _check(model)
            except Exception as error:
                self._caches_exactly[model] = False
                self._notice(f"{type(self._model).__name__} is sampled without a cache, very slowly: {reason(error)}.")
        yield from _sample_cached(model, rows) if self._caches_exactly[model] else _sample_uncached(model, rows)


def _sample_cached(model: Any, rows: list[Row]) -> Iterator[None]:
    """Reads each distinct prompt once, and drops rows as they finish."""
    device = model.device
    prompts = list(dict.fromkeys(tuple(row.tokens) for row in rows))
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + list(p) for p in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
    output = _forward(model, ids, mask, None)
    sources = torch.tensor([prompts.index(tuple(row.tokens)) for row in rows], device=device)
    cache, logits, mask = output.cache, output.logits[sources, -1], mask[sources]
    cache.reorder_cache(sources)
    while True:
        extend_rows(rows, logits)
        yield
        running = [index for index, row in enumerate(rows) if not row.done]
        if not running:
            return
        if len(running) < len(rows):
            cache.reorder_cache(torch.tensor(running, device=device))
            rows, mask = [rows[index] for index in running], mask[running]
        ids = torch.tensor([row.tokens[-1:] for row in rows], device=device)
        mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
        logits = _forward(model, ids, mask, cache).logits[:, -1]


def _forward(model: Any, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> Any:
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    given = {"attention_mask": mask, "position_ids": positions, "cache": cache, "use_cache": True, "logits_to_keep": 1}
    # Each architecture adjusts its inputs here, as it does for `generate`.
    return model(**model.prepare_inputs_for_generation(ids, is_first_iteration=cache is None, **given))


def _sample_uncached(model: Any, rows: list[Row]) -> Iterator[None]:
    while rows := [row for row in rows if not row.done]:
        for row in rows:
            extend_rows([row], _plain_logits(model, row.tokens))
            yield


def _plain_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=ids, use_cache=False, logits_to_keep=1).logits[:, -1]


def _check(model: Any) -> None:
    """Two prompts of unequal length in a padded batch, which change places and are then decoded."""
    check = SelfCheck(model)
    ids, cache = torch.tensor(check.sequences, device=model.device).flatten(), None
    lengths = [length for stage, length in check.stages if stage == "decoding"]
    first, second = range(check.length), range(check.length, 2 * check.length)
    table = torch.tensor([[-1] * 3 + [*first[:-3]], [*second]], device=model.device)

    def forward(places: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        nonlocal cache
        output = _forward(model, ids[places], mask, cache)
        cache = output.cache
        cache.reorder_cache(torch.tensor([1, 0], device=model.device))
        return output.logits[:, -1]

    for start, end in itertools.pairwise([0, lengths[0] - 1, *lengths]):
        places, stage = table[:, start:end], "decoding" if start else "a prompt"
        step = partial(forward, places, (table[:, :end] >= 0).long())
        check.compare(model, stage, places.flatten().tolist(), places[:, -1].tolist(), step)
        table = table.flip(0)
    check.conclude()
