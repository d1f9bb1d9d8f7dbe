"""A run's results, read from its folder."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import polars as pl

from blocks.data.results import find_run_folder
from blocks.storage.run_folder import RunFolder
from flows.api.shown import Shown
from flows.cli.arguments import parse
from flows.cli.report import report
from flows.cli.result import Result
from flows.cli.terminal import say, show_notices
from flows.cli.views import show_summary
from flows.report.sources import Transcript, open_sources
from rollflow.errors import BadInput, Missing, did_you_mean
from rollflow.messages import text_of
from rollflow.records import Episode

_COLUMNS = {
    "env": pl.String,
    "task_id": pl.String,
    "attempt": pl.Int64,
    "prompt": pl.String,
    "reply": pl.String,
    "answer": pl.String,
    "reward": pl.Float64,
    "is_correct": pl.Boolean,
    "reason": pl.String,
    "error": pl.String,
    "truncated": pl.Boolean,
    "refused": pl.Boolean,
    "prompt_tokens": pl.Int64,
    "completion_tokens": pl.Int64,
}
_BY_DEFAULT = ("rollouts", "gate candidate")


class Run(Shown):
    """What `train`, `evaluate` and `load_run` give."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.id = self.path.name

    @property
    def summary(self) -> dict[str, Any]:
        """As `--json` prints it. Empty until the run has ended."""
        return RunFolder(self.path).summary()

    @property
    def model(self) -> str:
        """The folder of the model that this run trained, whether or not it was promoted."""
        summary = self.summary
        if path := summary.get("training", {}).get("checkpoint"):
            return path
        raise Missing(f"Run {self.id} trained no model. rollflow.train gives a run that has one.")

    def scores(self, part: str | None = None) -> pl.DataFrame:
        """A row for each attempt, with a column for each signal.

        `part` is "rollouts", "gate incumbent", "gate candidate", or reinforcement learning's "training". The default
        is the rollouts or, in a run that has none, the candidate's attempts at the gate.
        """
        rows = list(map(_row, self._transcripts(part)))
        others = {
            name: pl.Int64 if name == "step" else pl.Float64 for row in rows for name in row if name not in _COLUMNS
        }
        return pl.DataFrame(rows, schema=_COLUMNS | others)

    def episodes(self, part: str | None = None) -> list[Episode]:
        """One for each row of `scores(part)`, in the same order."""
        return [transcript.episode for transcript in self._transcripts(part)]

    def compare(self, other: "Run | str | os.PathLike[str]") -> "Comparison":
        """As `rollflow report THIS OTHER`: how much better `other` did, on the tasks that both have scored."""
        reference = other.path if isinstance(other, Run) else other
        return Comparison(report(parse(["report", "--", str(self.path), str(reference)])))

    def _transcripts(self, part: str | None) -> list[Transcript]:
        sets = dict(open_sources([str(self.path)])[0].sets())
        if part is not None and part not in sets:
            raise BadInput(f"A run has no part {part!r}.{did_you_mean(str(part), sets)} Use: {', '.join(sets)}.")
        found = (list(sets[name]) for name in ([part] if part else _BY_DEFAULT))
        return next(filter(None, found), [])

    def _show(self) -> None:
        say(f"Run {self.id}: {RunFolder(self.path).status()}", "bold")
        if summary := self.summary:
            show_summary(summary)
            show_notices(summary.get("notices", ()))
            for failure in summary.get("failures", ()):
                say(f"error: {failure}", "bold")


class Comparison(Shown):
    """`summary` is what `rollflow report A B --json` prints as `comparison`."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self.summary: dict[str, Any] = result.data["comparison"]

    def _show(self) -> None:
        self._result.show()


def load_run(id: str | os.PathLike[str]) -> Run:
    """By its id, the end of its id, or its folder."""
    if folder := find_run_folder(str(id)):
        return Run(folder.path)
    hint = did_you_mean(str(id), (run.path.name for run in RunFolder.all()))
    raise Missing(f"There is no run {str(id)!r}.{hint} `rollflow runs list` shows the runs.")


def _row(transcript: Transcript) -> dict[str, Any]:
    episode, task = transcript.episode, transcript.task
    outcome = asdict(transcript.outcome) if transcript.outcome else {}
    asked = [text_of(message) for message in (task.messages if task else ()) if message["role"] == "user"]
    texts = {
        "prompt": asked[-1] if asked else None,
        "reply": episode.answer,
        "answer": None if task is None or task.answer is None else str(task.answer),
    }
    row = {"env": transcript.env, "task_id": episode.task_id, "attempt": episode.attempt, **texts}
    row |= {name: value for name, value in outcome.items() if name in _COLUMNS}
    row |= {} if transcript.step is None else {"step": transcript.step}
    row |= {
        f"signal_{name}" if name in (*_COLUMNS, "step") else name: v for name, v in outcome.get("signals", {}).items()
    }
    # Polars refuses half of a character, which models do produce.
    return {name: v.encode(errors="replace").decode() if isinstance(v, str) else v for name, v in row.items()}
