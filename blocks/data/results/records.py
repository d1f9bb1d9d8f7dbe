"""Results kept as one attempt a record, in JSON Lines or a JSON array. A Dialect says how to read one."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from blocks.data.files.json_files import json_records
from blocks.data.results.base import Attempt, Results
from blocks.data.rows.fields import Record, as_flag, as_message, as_number, as_object, first_of, located
from rollflow.digests import digest, file_digest
from rollflow.records import Episode, Outcome, Score, Step

UNNUMBERED = -1


@dataclass
class Reading:
    """One record, short of its messages. An UNNUMBERED attempt takes its task's next number."""

    outcome: Outcome
    add_steps: Callable[[Episode], None]
    env: str
    dataset: str
    model: str | None = None
    trajectories: tuple[str, ...] = ()


Dialect = Callable[[Record, str | None], Reading]


@dataclass
class RecordResults(Results):
    path: Path
    dialect: Dialect = field(repr=False)
    metadata: Record | None = field(repr=False)

    def attempts(self, trajectory: str | None = None) -> Iterator[Attempt]:
        seen: Counter[str] = Counter()
        resolved = self.path.resolve()
        for position, (place, reading) in enumerate(_readings(self.path, self.dialect, trajectory)):
            if reading.env != self.env:
                continue
            outcome = reading.outcome
            if outcome.attempt == UNNUMBERED:
                outcome.attempt = seen[outcome.task_id]
            seen[outcome.task_id] += 1
            load = partial(load_episode, place, outcome, reading.add_steps)
            yield Attempt(outcome, load, partial(digest, resolved, position), reading.trajectories)

    def digest(self) -> str:
        return digest(file_digest(self.path), self.run, self.env, self.metadata)


def open_records(path: Path, run: str, dialect: Dialect, metadata: Record | None = None) -> list[Results]:
    found: dict[str, Results] = {}
    for _, reading in _readings(path, dialect, None):
        if reading.env not in found:
            found[reading.env] = RecordResults(run, reading.env, reading.dataset, path, dialect, metadata)
        found[reading.env].model = found[reading.env].model or reading.model
    return list(found.values())


def load_episode(place: str, outcome: Outcome, add_steps: Callable[[Episode], None]) -> Episode:
    ending = "error" if outcome.error else "length" if outcome.truncated else "done"
    episode = Episode(outcome.task_id, outcome.attempt, ending=ending, error=outcome.error)
    with located(place):
        add_steps(episode)
    return episode


def judged(task_id: str, attempt: int, reward: Any, is_correct: Any, error: Any, **known: Any) -> Outcome:
    """The error comes first: other tools write reward 0 beside one."""
    if error:
        return Outcome(task_id, attempt, None, error=_error_text(error))
    correct, number = as_flag(is_correct, "is_correct"), as_number(reward, "reward")
    number = float(correct) if number is None and correct is not None else number
    if number is None or not math.isfinite(number):
        return Outcome(task_id, attempt, None, error="no finite reward was recorded")
    return Outcome(task_id, attempt, number, bool(Score(number, correct).is_correct), **known)


def keep_reference(episode: Episode, task: Any) -> None:
    """Other tools keep no file of tasks to look it up in."""
    if isinstance(task, dict) and (found := first_of(task, "reference", "ground_truth", "answer")) not in (None, ""):
        episode.artifacts["reference"] = found


def add_turns(episode: Episode, context: list[Record], turns: list[Record], tools: int | None) -> None:
    """Makes a step of each assistant message in `turns`, after all that precedes it."""
    history = [episode.intern(as_message(raw)) for raw in context]
    for raw in turns:
        message = as_message(raw)
        index = episode.intern(message)
        declined = as_flag(first_of(raw, "trainable", "weight"), "trainable or weight") is False
        if message["role"] == "assistant" and not declined:
            episode.steps.append(Step(list(history), index, tools, str(raw.get("finish_reason") or "stop")))
        history.append(index)


def _readings(path: Path, dialect: Dialect, trajectory: str | None) -> Iterator[tuple[str, Reading]]:
    for place, record in json_records(path):
        with located(place):
            reading = dialect(as_object(record, "an attempt"), trajectory)
        yield place, reading


def _error_text(error: Any) -> str:
    if isinstance(error, dict) and (kind := first_of(error, "type", "error")):
        return f"{kind}: {error['message']}" if error.get("message") else str(kind)
    return str(error)
