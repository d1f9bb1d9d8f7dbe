"""A run's folder: what it was asked, what it produced, and how it ended. It opens without the store."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from blocks.files import is_locked, read_json_lines, read_versioned, rollflow_home, write_json
from blocks.storage.shared import mirror_of
from rollflow.errors import BadInput
from rollflow.records import Episode, Outcome, Task
from rollflow.wording import counted

FORMAT = 1
_ELSEWHERE = ".elsewhere"
RESTORE = "Restore it from a backup, or repeat the run: the rollouts in the store are not generated again."
UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)
T = TypeVar("T")


@dataclass(frozen=True)
class RunFolder:
    """run.json, config.json, summary.json, artifacts/NN-TITLE.md, and envs/NAME/{tasks,episodes,scores}.jsonl.

    Line n of scores.jsonl is the outcome of line n of episodes.jsonl.
    A home knows another machine's run by its record, until the run is opened.
    """

    path: Path

    @classmethod
    def create(cls, command: str, name: str) -> Self:
        run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        folder = cls(runs_root() / run_id)
        record = {"format": FORMAT, "id": run_id, "command": command, "name": name, "status": "running"}
        write_json(folder.path / "run.json", {**record, "started": time.time(), "envs": {}})
        return folder

    @classmethod
    def find(cls, reference: str) -> Self | None:
        """By folder or by id; the end of an id will do, if only one run has it."""
        for path in (Path(reference).expanduser(), runs_root() / reference):
            if (path / "run.json").is_file() and not cls(path).is_elsewhere:
                return cls(path.absolute())
        ending = Path(reference).name if Path(reference).parent == runs_root() else reference
        matches = [run for run in cls.all() if len(ending) >= 6 and run.path.name.endswith(ending)]
        if len(matches) != 1:
            return None
        (run,) = matches
        if run.is_elsewhere and run.status() != "running" and (mirror := mirror_of(run.path)):
            mirror.download_folder(run.path)
            (run.path / _ELSEWHERE).unlink(missing_ok=True)
        return run

    @classmethod
    def all(cls) -> list[Self]:
        if mirror := mirror_of(runs_root()):
            for name in mirror.children():
                folder = runs_root() / Path(name).name
                if cls(folder).is_elsewhere or not (folder / "run.json").exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / _ELSEWHERE).touch()
                    mirror.at(name).download("run.json", folder / "run.json")
        return [cls(record.parent) for record in sorted(runs_root().glob("*/run.json"))]

    @property
    def id(self) -> str:
        return self.record()["id"]

    @property
    def liveness_lock(self) -> Path:
        """Held for as long as the run's process lives."""
        return self.path / ".running"

    @property
    def is_elsewhere(self) -> bool:
        """Whether all that this home has is a record, which may be out of date."""
        return (self.path / _ELSEWHERE).exists()

    def status(self) -> str:
        status = self.record()["status"]
        is_dead = status == "running" and not self.is_elsewhere and not is_locked(self.liveness_lock)
        return "killed" if is_dead else status

    def record(self) -> dict[str, Any]:
        """`envs` maps each scored environment's name to its `dataset` and `model`.

        `lines` has the length of each file of tasks, episodes or scores, by its path. Older runs lack it.
        """
        return read_versioned(self.path / "run.json", FORMAT)

    def update(self, **changes: Any) -> None:
        write_json(self.path / "run.json", {**self.record(), **changes})

    def share_record(self) -> None:
        if mirror := mirror_of(self.path):
            mirror.upload("run.json", self.path / "run.json")

    def share(self) -> None:
        """The record goes last, since it says that the run has ended."""
        if mirror := mirror_of(self.path):
            mirror.upload_folder(self.path, leaving_out=("run.json", self.liveness_lock.name))
        self.share_record()

    def summary(self) -> dict[str, Any]:
        """Empty until the run has ended."""
        path = self.path / "summary.json"
        if not path.is_file():
            return {}
        with suppress(ValueError, RecursionError):
            if isinstance(summary := json.loads(path.read_bytes()), dict):
                return summary
        raise BadInput(f"{path} is damaged or cut short. Restore it from a backup, or remove it.")

    def progress(self) -> dict[str, Any]:
        """The `summary` so far, the state of all `stages`, and the progress `bars`. Empty for older runs."""
        path = self.path / "progress.json"
        return read_versioned(path, FORMAT) if path.is_file() else {}

    def rollouts(self, env: str) -> int | None:
        """How many the run scored, if it says."""
        if (count := self.record().get("lines", {}).get(f"envs/{env}/scores.jsonl")) is not None:
            return count
        with suppress(BadInput):
            return self.summary().get("envs", {}).get(env, {}).get("rollouts")
        return None

    def check_lengths(self) -> None:
        for name, count in self.record().get("lines", {}).items():
            check_length(self.path / name, count)

    def artifacts(self) -> list[tuple[str, str]]:
        """Each stage's title and markdown, in the graph's order."""
        named = ((*path.stem.partition("-")[::2], path) for path in self.path.glob("artifacts/*.md"))
        ordered = sorted((int(position), title, path) for position, title, path in named if position.isdecimal())
        return [(title.replace("-", " "), path.read_text("utf-8", "replace")) for _, title, path in ordered]

    def earlier_rounds(self) -> list[Path]:
        """Each is laid out as the folder's top, which holds the last round."""
        return sorted(self.path.glob("rounds/*/"), key=lambda path: (len(path.name), path.name))

    def env_file(self, env: str, name: str) -> Path:
        return self.path / "envs" / env / name

    def tasks(self, env: str) -> Iterator[Task]:
        return read_tasks(self.env_file(env, "tasks.jsonl"))

    def episodes(self, env: str) -> Iterator[Episode]:
        return read_episodes(self.env_file(env, "episodes.jsonl"))

    def outcomes(self, env: str) -> Iterator[Outcome]:
        return read_outcomes(self.env_file(env, "scores.jsonl"))


def runs_root() -> Path:
    return rollflow_home() / "runs"


def read_tasks(path: Path) -> Iterator[Task]:
    return _read(path, lambda stored: Task(**stored))


def read_episodes(path: Path) -> Iterator[Episode]:
    return _read(path, Episode.from_json)


def read_outcomes(path: Path) -> Iterator[Outcome]:
    return _read(path, lambda stored: Outcome(**stored))


def count_lines(path: Path) -> int:
    with path.open("rb", buffering=1 << 20) as file:
        return sum(1 for _ in file)


def check_length(path: Path, expected: int) -> None:
    """A file that was cut at the end of a line reads without an error."""
    if path.is_file() and (found := count_lines(path)) != expected:
        cause = "is cut short" if found < expected else "was added to"
        raise BadInput(f"{path} {cause}: it has {counted(found, 'line')}, and the run wrote {expected:,}. {RESTORE}")


def damaged_line(path: Path, number: int) -> BadInput:
    return BadInput(f"{path}, line {number} is damaged or cut short. {RESTORE}")


def _read(path: Path, build: Callable[[Any], T]) -> Iterator[T]:
    number = 1
    try:
        for stored in read_json_lines(path):
            yield build(stored)
            number += 1
    except UNREADABLE:
        raise damaged_line(path, number) from None
