"""Renders rows into the student's tokens, before any weights load."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Literal

import numpy as np

from blocks.data.rows import read_rows
from blocks.data.rows.tokenized import TOKEN, TokenizedRows
from rollflow.errors import BadInput
from rollflow.messages import text_of
from rollflow.records import Row, Sample
from rollflow.rendering import Renderer


def tokenize(
    rows_file: Path,
    out: Path,
    renderer: Renderer,
    max_length: int | None,
    overlong: Literal["drop", "truncate", "error"],
    on_row: Callable[[], None],
    file_lengths: Sequence[int] = (),
) -> TokenizedRows:
    """`file_lengths` says where the rows of one training file end, and the next one's begin."""
    tokenized, offset, previous, ends = TokenizedRows(out), 0, None, list(accumulate(file_lengths))
    with out.open("wb") as file:
        for position, (_, row) in enumerate(read_rows(rows_file)):
            on_row()
            spans = []
            for sample in _fitting_samples(row, renderer, max_length, overlong, tokenized.counts):
                tokens = np.empty(len(sample.ids), TOKEN)
                tokens["id"], tokens["trained"] = sample.ids, sample.weights
                file.write(tokens.tobytes())
                spans.append((offset, offset := offset + len(tokens)))
            if spans:
                source = bisect_right(ends, position)
                if previous is None or source != tokenized.files[-1] or not _continues(previous, row):
                    tokenized.episodes.append([])
                tokenized.episodes[-1].append(len(tokenized))
                tokenized.spans.append(spans)
                tokenized.files.append(source)
                previous = row
    return tokenized


def _continues(before: Row, row: Row) -> bool:
    """Whether the rows are of one episode. Without ids, that shows in the longer repeating the shorter's history."""
    if row.task_id:
        return (before.task_id, before.attempt) == (row.task_id, row.attempt)
    history = [text_of(message) for message in before.messages[:-1]]
    return len(row.messages) > len(before.messages) and history == [text_of(m) for m in row.messages[: len(history)]]


def _fitting_samples(
    row: Row, renderer: Renderer, max_length: int | None, overlong: str, counts: Counter[str]
) -> list[Sample]:
    place = f"task {row.task_id} of {row.source_run}" if row.task_id else row.source_run
    try:
        samples = renderer.samples(row)
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None
    longest = max((len(sample.ids) for sample in samples), default=0)
    if not samples:
        counts["dropped: no trainable turn"] += 1
    elif max_length and longest > max_length:
        if overlong == "error":
            raise BadInput(
                f"{place}: the row has {longest} tokens, and training.max_length is {max_length}. "
                "Raise it, or set training.overlong to drop or truncate."
            )
        cut = [Sample(sample.ids[:max_length], sample.weights[:max_length]) for sample in samples]
        samples = [sample for sample in cut if sample.trained_tokens] if overlong == "truncate" else []
        counts[f"{'truncated' if samples else 'dropped'}: over {max_length} tokens"] += 1
    if len(samples) > 1:
        counts["split: the template rewrites earlier turns"] += 1
    return samples
