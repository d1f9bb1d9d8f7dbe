"""Environments that users write in Python."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from blocks.data.fields import Fields
from blocks.data.files.folders import WHOLE
from blocks.data.notices import Notices
from blocks.data.tasks.rows import SAMPLE_ROWS, tasks_from_rows
from blocks.envs.evaluators import default_evaluator
from blocks.envs.plugins.loading import blaming, call_with_args
from blocks.envs.source import READER_VERSION, Source
from rollflow.digests import digest
from rollflow.errors import BadInput
from rollflow.protocols import Environment
from rollflow.records import Task


def source_from_object(value: Any, name: str, signature: str, args: Mapping[str, Any]) -> Source:
    """A function gets `args`. For plain data they name its columns, as for a file."""
    fields = Fields()
    if callable(value):
        value = call_with_args(value, args, name)
    else:
        fields = Fields.from_args(args, name)
    environment = _as_environment(value, name)
    if (environment.tasks is None) == (not environment.splits):
        raise BadInput(f"{name}: an Environment needs either tasks or splits. Give exactly one.")
    given = environment.splits or {WHOLE: environment.tasks}
    # Held in a list: a generator can be read only once, and the tasks may come from files that no
    # source digest covers.
    splits = {str(split): listed_rows(rows, name) for split, rows in given.items()}

    def read(split: str, notices: Notices) -> Iterator[Task]:
        where = name if split == WHOLE else f"{name}, {split}"
        rows = ((f"{where} task {at}", row) for at, row in enumerate(splits[split], 1))
        return tasks_from_rows(rows, fields, notices)

    # A Task's repr leaves these out, so that the rollouts that release 1 stored are found.
    tasks = (row for rows in splits.values() for row in rows if isinstance(row, Task))
    unshown = [(task.id, task.bare_prompt, task.tools) for task in tasks if task.bare_prompt or task.tools]
    evaluator = environment.evaluator
    if evaluator is None:
        evaluator = default_evaluator(t for split in splits for t in islice(read(split, Notices()), SAMPLE_ROWS))
    return Source(
        dataset=name,
        signature=digest(READER_VERSION, signature, dict(args), repr(splits), *unshown),
        read=read,
        splits=tuple(splits),
        agent=environment.agent,
        evaluator=evaluator,
        defaults=dict(environment.defaults),
    )


def _as_environment(value: Any, name: str) -> Environment:
    if isinstance(value, Environment):
        return value
    return Environment(splits=value) if isinstance(value, Mapping) else Environment(tasks=listed_rows(value, name))


def listed_rows(rows: Any, name: str) -> list[Any]:
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise BadInput(
            f"{name} gives {type(rows).__name__} where tasks belong. Give a rollflow.Environment, a list of "
            "tasks, a Dataset, or a dict of those by split."
        )
    with blaming(name):
        # A pandas frame iterates over its column names, and a polars one over its columns.
        package = type(rows).__module__.partition(".")[0]
        frame: Any = rows
        if package in ("pandas", "polars") and type(rows).__name__ == "DataFrame":
            return frame.to_dict("records") if package == "pandas" else frame.to_dicts()
        return list(rows)
