"""Rollflow's rows as datasets that TRL takes as they are."""

from collections.abc import Sequence
from typing import Any

from datasets import Dataset

from blocks.data.rows.tokenized import TokenizedRows

_UNTRAINED = -100
_FILLER = (-1, 0)


def places_of(rows: TokenizedRows, batch: Sequence[int]) -> list[tuple[int, int]]:
    """A row and a part of it, for each sample. The longest come first, so that a pass has little padding."""
    # A list, since a small file with a large weight puts a row in one batch twice.
    places = [(stop - start, row, part) for row in batch for part, (start, stop) in enumerate(rows.spans[row])]
    return [(row, part) for _, row, part in sorted(places, key=lambda place: -place[0])]


def in_order(rows: TokenizedRows, batches: list[list[tuple[int, int]]], width: int) -> Dataset:
    """TRL's steps have one size, so each batch is filled to `width` with samples that have no trained token."""

    def tokens(columns: dict[str, Any]) -> dict[str, Any]:
        ids, labels = zip(*(_sample(rows, *place) for place in columns["input_ids"]), strict=True)
        return {"input_ids": [*ids], "labels": [*labels]}

    places = [place for batch in batches for place in (*batch, *[_FILLER] * (width - len(batch)))]
    return Dataset.from_dict({"input_ids": places}).with_transform(tokens)


def _sample(rows: TokenizedRows, row: int, part: int) -> tuple[list[int], list[int]]:
    if (row, part) == _FILLER:
        return [0, 0], [_UNTRAINED] * 2
    sample = rows.samples([row])[part]
    return sample.ids, [id if weight else _UNTRAINED for id, weight in zip(sample.ids, sample.weights, strict=True)]
