"""Reads the dataset stage's output, and keeps one environment's training apart from another's held-out tasks."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from blocks.files import parse_json_line
from blocks.storage import Entry
from rollflow.errors import Missing
from rollflow.overlap import QuestionIndex
from rollflow.questions import Question
from rollflow.records import Task
from rollflow.secrets import is_masked, unmasked

TRAINING, HELD_OUT, VALIDATION = "tasks.jsonl", "held_out.jsonl", "validation.jsonl"
QUESTIONS = "questions"
"""In a training run, this folder has the question of each task, or of each row, line for line."""


def tasks_in(path: Path) -> Iterator[Task]:
    """As they are to be sent, with any secret back in its place."""
    with path.open("rb") as file:
        for line in file:
            if is_masked(line) and is_masked(line := unmasked(line)):
                raise Missing("A task holds a secret that this process was not given. Put its variable in [run.env].")
            yield Task(**parse_json_line(line))


def questions_file(folder: Path, name: str) -> BinaryIO:
    (folder / QUESTIONS).mkdir(exist_ok=True)
    return (folder / QUESTIONS / name).open("wb")


def questions_in(entry: Entry, name: str) -> Iterator[Question]:
    if f"{QUESTIONS}/{name}" in entry.digests:
        with (entry.path / QUESTIONS / name).open("rb") as file:
            yield from (Question.from_json(parse_json_line(unmasked(line))) for line in file)


def held_out_elsewhere(entries: Mapping[str, Entry], kinds: Iterable[str] = (HELD_OUT,)) -> dict[str, set[int]]:
    """By environment, the positions of its training tasks that another one keeps among its tasks of `kinds`."""
    found: dict[str, set[int]] = {env: set() for env in entries}
    if any(entry.metadata.get("compares_trials") for entry in entries.values()):
        kinds = {*kinds, VALIDATION}
    for keeper, kind in ((env, kind) for env in entries for kind in kinds) if len(entries) > 1 else ():
        index = QuestionIndex(list(questions_in(entries[keeper], kind)))
        for env in entries.keys() - {keeper}:
            asked = enumerate(questions_in(entries[env], TRAINING))
            found[env].update(at for at, question in asked if index.matches(question))
    return found
