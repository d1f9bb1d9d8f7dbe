"""Divides a file into conversations to train on and tasks to hold out."""

import json
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from blocks.data.fields import Fields, fold, is_of_turns
from blocks.data.files.formats import Saved, file_rows
from blocks.data.notices import Notices
from blocks.data.rows import read_rows
from blocks.data.tasks.references import is_blank
from blocks.envs.catalog.files import open_path
from blocks.envs.catalog.voice_commands import open_voice_commands
from blocks.envs.evaluators import default_evaluator
from blocks.envs.evaluators.tool_call import read_calls
from rollflow.errors import BadInput
from rollflow.messages import Message, normalize, text_of, thinking_of, to_openai
from rollflow.overlap import QuestionIndex
from rollflow.questions import Question
from rollflow.records import Row, Task
from rollflow.wording import counted
from tasks.dataset.splits import divided

Record = dict[str, Any]
OWN_EVALUATOR = "evaluator:score"
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEW_HELD_OUT = 0.2, 200, 20
_MOST_WORDS_MATCHED = 6
"""A longer answer is prose, which no model repeats word for word."""


@dataclass(frozen=True)
class Data:
    origin: str
    train: list[Record]
    """Conversations or, if the file has no answers, tasks."""
    test: list[Record]
    has_answers: bool
    evaluator: str
    longest_reply: int
    """In bytes, leaving out the longest one in a hundred."""
    notices: list[str]


def example_data() -> Data:
    source = open_voice_commands({})
    train, test = list(islice(source.tasks("train"), 140)), list(islice(source.tasks("test"), 40))
    return _of("the voice-commands environment", list(map(_answered, train)), test, [])


def users_data(path: Path, prompt: str | None, answer: str | None) -> Data:
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Name one file in it; a run file can name the folder as an [[env]] id.")
    args = {f"{role}_field": column for role, column in (("prompt", prompt), ("answer", answer)) if column}
    tasks, notices = _tasks(path, args)
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(tasks))
    train, test = (list(side()) for side in divided(lambda: iter(tasks), share))
    if not any(map(_has_answer, tasks)):
        notices.append(
            "The file has no answers, so the model learns from the rewards that evaluator.py gives. Write yours "
            "there. If a column does hold answers, name it with --answer."
        )
        return Data(
            path.name, list(map(_as_record, train)), list(map(_as_record, test)), False, OWN_EVALUATOR, 0, notices
        )
    if unanswered := sum(not _has_answer(task) for task in tasks):
        notices.append(f"Left out: {counted(unanswered, 'row')} with no answer.")
    rows = (None if args else _conversations(path, notices)) or [_answered(t) for t in train if _has_answer(t)]
    held_out = {task.fingerprint for task in test}
    rows = [row for row in rows if not _asks_any(row, held_out)]
    # One that nearly repeats a training row would say nothing of what the model has learned.
    seen = QuestionIndex(list(map(Question.of_task, test))).asked_by(Question.of_messages(r.messages) for r in rows)
    if seen:
        notices.append(f"Left out: {counted(len(seen), 'held-out task')} too like a training example.")
    test = [task for at, task in enumerate(test) if at not in seen and _has_answer(task)]
    if not rows or not test:
        raise BadInput(f"{path} has too few distinct rows with answers to train on some and test on others. Add some.")
    return _of(path.name, rows, test, notices)


def _tasks(path: Path, args: dict[str, str]) -> tuple[list[Task], list[str]]:
    """Adds to `args` if it has to guess the columns."""
    guessed = []
    if not args and path.is_file() and (pair := _unnamed_pair(path)):
        args |= {"prompt_field": pair[0], "answer_field": pair[1]}
        guessed = [
            f"{pair[0]!r} is read as the prompt and {pair[1]!r} as the answer. --prompt and --answer change that."
        ]
    try:
        source = open_path(path, args)
        return list(source.tasks()), [*guessed, *source.notices]
    except BadInput as error:
        if "prompt_field" not in str(error) and "answer_field" not in str(error):
            raise
        # A remedy "in args" is for run files.
        first, *others = re.split(r"(?<=\.) (?=[A-Z])", str(error))
        cause = " ".join([first, *(sentence for sentence in others if " in args" not in sentence)])
        cause = re.sub(r"\b(prompt|answer)_field\b", r"--\1", cause)
        raise BadInput(f"{cause} Name the columns with --prompt and --answer; a table needs a header row.") from None


def _unnamed_pair(path: Path) -> list[str] | None:
    """The prompt's and the answer's column in a table of just two and any id, unless their names tell."""
    try:
        head = [row for _, row in islice(file_rows(path, Fields(prompt_template="{any}"), Notices(), Saved()), 100)]
        values: dict[str, set[str]] = defaultdict(set)
        for row in head:
            if not isinstance(row, dict) or any(isinstance(cell, dict | list) for cell in row.values()):
                return None
            for column in (column for column in row if not is_blank(row[column])):
                values[column].add(str(row[column]))
        prompt, answer, id = (Fields().column(role, values, str(path)) for role in ("prompt", "answer", "id"))
    except BadInput:
        return None
    if id and not prompt:
        del values[id]
    if len(values) != 2 or id in values or (prompt and answer) or is_of_turns({*map(fold, values)}):
        return None
    # Labels repeat, and prompts seldom do.
    return sorted(values, key=lambda name: ((name == answer) - (name == prompt), len(values[name]) < len(head) / 2))


def _conversations(path: Path, notices: list[str]) -> list[Row] | None:
    """As training would read the file, which keeps worked solutions and every turn. None if it holds only tasks."""
    said = Notices()
    try:
        rows = [row for _, row in read_rows(path, notices=said)]
    except BadInput:
        return None
    notices += [sentence for sentence in said.sentences() if sentence not in notices]
    return [row for row in rows if any(message.get("trainable") for message in row.messages)]


def _asks_any(row: Row, fingerprints: set[str]) -> bool:
    replies = (at for at, message in enumerate(row.messages) if message["role"] == "assistant")
    return any(Task(row.messages[:at], id="row").fingerprint in fingerprints for at in replies)


def _has_answer(task: Task) -> bool:
    return not is_blank(task.answer) or (task.answer == [] and bool(task.tools))


def _answered(task: Task) -> Row:
    if task.tools and (calls := read_calls(task.answer)):
        reply = {"tool_calls": [{"id": f"call_{at}", **call._asdict()} for at, call in enumerate(calls)]}
    else:
        is_choice_of_answers = isinstance(task.answer, list) and task.answer and not _is_nested(task.answer)
        answer = task.answer[0] if is_choice_of_answers else _worked_solution(task) or task.answer
        reply = {"content": answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)}
    return Row([*task.messages, {**normalize({"role": "assistant", **reply}), "trainable": True}], task.tools)


def _is_nested(answer: Any) -> bool:
    """A flat list is several accepted answers."""
    return any(isinstance(part, dict | list) for part in (answer if isinstance(answer, list) else [answer]))


def _worked_solution(task: Task) -> str | None:
    """As GSM8K's answer cell, which ends in "#### 18", or MATH's solution column."""
    texts = ((column, text) for column, text in task.metadata.items() if isinstance(text, str))
    solutions = (text for column, text in texts if "####" in text or fold(column) == "solution")
    return next((text for text in solutions if str(task.answer).replace(",", "") in text.replace(",", "")), None)


def _of(origin: str, rows: list[Row], test: list[Task], notices: list[str]) -> Data:
    evaluator = default_evaluator(test) or "exact"
    if evaluator in ("exact", "math") and any(_is_nested(task.answer) for task in test):
        evaluator = "json"
        notices.append("The answers are nested, so the model learns them as JSON. --answer COLUMN.KEY takes one part.")
    if evaluator == "exact" and statistics.median(len(str(task.answer).split()) for task in test) > _MOST_WORDS_MATCHED:
        evaluator = OWN_EVALUATOR
    if len(test) < _FEW_HELD_OUT:
        notices.append(f"With {counted(len(test), 'held-out task')}, only a large gain can be told from luck.")
    replies = (message for row in rows for message in row.messages if message.get("trainable"))
    sizes = sorted(len(f"{thinking_of(m)}{text_of(m)}{m.get('tool_calls', '')}".encode()) for m in replies)
    train = [{"messages": _plain(row.messages)} | ({"tools": row.tools} if row.tools else {}) for row in rows]
    return Data(origin, train, list(map(_as_record, test)), True, evaluator, sizes[len(sizes) * 99 // 100], notices)


def _plain(messages: list[Message]) -> list[Record]:
    """With `trainable` only where some reply is not."""
    if all(message.get("trainable") for message in messages if message["role"] == "assistant"):
        return list(map(to_openai, messages))
    return [to_openai(message) | {"trainable": message.get("trainable", False)} for message in messages]


def _as_record(task: Task) -> Record:
    own = {"prompt": task.instruction, "answer": task.answer, "tools": task.tools or None}
    others = {column: value for column, value in task.metadata.items() if value != task.answer}
    return {key: value for key, value in (own | {"metadata": others or None}).items() if value is not None}
