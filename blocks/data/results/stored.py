"""Rollflow's own results: line n of the scores is the outcome of line n of the episodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from blocks.data.results.base import Attempt, Results
from blocks.files import parse_json_line
from blocks.storage.run_folder import UNREADABLE, RunFolder, check_length, count_lines, damaged_line, read_outcomes
from rollflow.digests import digest, file_digest
from rollflow.errors import Missing
from rollflow.records import Episode, Outcome

Record = TypeVar("Record")


@dataclass
class StoredResults(Results):
    episodes: Path
    scores: Path

    def outcomes(self) -> Iterator[Outcome]:
        return read_outcomes(_present(self.scores))

    def attempts(self, trajectory: str | None = None) -> Iterator[Attempt]:
        _check_equal_length(self.scores, self.episodes)
        for outcome, numbered in zip(self.outcomes(), _lines(self.episodes), strict=True):
            load = partial(_parse, self.episodes, *numbered, Episode.from_json)
            yield Attempt(outcome, load, partial(_parse, self.episodes, *numbered, self._origin))

    def digest(self) -> str:
        return digest(file_digest(_present(self.episodes)), file_digest(_present(self.scores)))

    def _origin(self, stored: dict[str, Any]) -> str:
        # The messages count too: one run may try the same dataset with two models.
        return digest(stored.get("run_id") or self.run, stored["attempt"], stored["messages"])


def open_run_folder(folder: RunFolder) -> list[Results]:
    record = folder.record()
    if not record.get("envs"):
        raise Missing(
            f"Run {folder.id} has no scored rollouts (its status is {record.get('status')}), and held-out results "
            f"do not count here. `rollflow report {folder.id}` shows what it has, and `rollflow eval` makes rollouts."
        )
    found: list[Results] = []
    for env, about in record["envs"].items():
        scores, episodes = (folder.env_file(env, name) for name in ("scores.jsonl", "episodes.jsonl"))
        if (rollouts := folder.rollouts(env)) is not None:
            check_length(scores, rollouts)
        elif episodes.is_file():
            _check_equal_length(scores, episodes)
        dataset = about.get("dataset") or env
        found.append(StoredResults(folder.id, env, dataset, episodes, scores, model=about.get("model")))
    return found


def scored_under(folder: RunFolder, root: Path) -> list[Results]:
    """The environments in a part of the run's folder, such as a round or one side of the gate."""
    found: list[Results] = []
    lengths = folder.record().get("lines", {})
    for scores in sorted(root.glob("envs/*/scores.jsonl")):
        if (length := lengths.get(scores.relative_to(folder.path).as_posix())) is not None:
            check_length(scores, length)
        found.append(StoredResults(folder.id, scores.parent.name, "", scores.with_name("episodes.jsonl"), scores))
    return found


def read_curve(path: Path) -> list[dict[str, Any]]:
    """Without a last line that is still being written."""
    return [_parse(path, number, line, dict) for number, line in _lines(path) if line.endswith(b"\n")]


def training_episodes(path: Path) -> Iterator[tuple[int, str, Outcome, Episode]]:
    """What reinforcement learning sampled, each with its step and environment. Other training has no such file."""

    def build(stored: dict[str, Any]) -> tuple[int, str, Outcome, Episode]:
        return stored["step"], stored["env"], Outcome(**stored["outcome"]), Episode.from_json(stored["episode"])

    if path.is_file():
        yield from (_parse(path, *numbered, build) for numbered in _lines(path))


def _check_equal_length(*paths: Path) -> None:
    counts = {path: count_lines(_present(path)) for path in paths}
    check_length(min(counts, key=counts.__getitem__), max(counts.values()))


def _present(path: Path) -> Path:
    if not path.is_file():
        raise Missing(f"{path} is missing. Run the evaluation again.")
    return path


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with _present(path).open("rb") as file:
        yield from enumerate(file, 1)


def _parse(path: Path, number: int, line: bytes, build: Callable[[Any], Record]) -> Record:
    try:
        return build(parse_json_line(line))
    except UNREADABLE:
        raise damaged_line(path, number) from None
