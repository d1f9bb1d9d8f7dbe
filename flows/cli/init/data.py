"""Divides a file into conversations to train on and tasks to hold out."""

import json
import statistics
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from blocks.data.fields import Fields
from blocks.data.files.formats import Saved, file_rows
from blocks.data.notices import Notices
from blocks.data.rows import read_rows
from blocks.data.tasks.references import is_blank
from blocks.envs.catalog.files import open_path
from blocks.envs.catalog.voice_commands import open_voice_commands
from blocks.envs.evaluators import default_evaluator
from blocks.envs.evaluators.tool_call import read_calls
from rollflow.errors import BadInput
from rollflow.messages import Message, text_of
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
        raise BadInput(f"{error} Here, name the columns with --prompt and --answer.") from None


def _unnamed_pair(path: Path) -> list[str] | None:
    """The columns of a table that has just two, unless their names say what they are."""
    try:
        _, first = next(iter(file_rows(path, Fields(prompt_template="{any}"), Notices(), Saved())), ("", None))
        columns = list(first) if isinstance(first, dict) else []
        if len(columns) != 2 or not all(isinstance(first and first[name], str | int | float) for name in columns):
            return None
        prompt, answer, id = (Fields().column(role, columns, str(path)) for role in ("prompt", "answer", "id"))
    except BadInput:
        return None
    if id or (prompt and answer) or not Fields().columns_of(dict.fromkeys(columns)) or "role" in columns:
        return None
    return sorted(columns, key=lambda name: (name == answer) - (name == prompt))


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
    reply: Message = {"role": "assistant", "content": ""}
    if task.tools and (calls := read_calls(task.answer)):
        functions = ({"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in calls)
        reply["tool_calls"] = [
            {"id": f"call_{at}", "type": "function", "function": f} for at, f in enumerate(functions)
        ]
    else:
        is_choice_of_answers = isinstance(task.answer, list) and task.answer and default_evaluator([task]) != "json"
        answer = task.answer[0] if is_choice_of_answers else task.answer
        reply["content"] = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    return Row([*task.messages, reply | {"trainable": True}], task.tools)


def _of(origin: str, rows: list[Row], test: list[Task], notices: list[str]) -> Data:
    evaluator = default_evaluator(test) or "exact"
    if evaluator == "exact" and statistics.median(len(str(task.answer).split()) for task in test) > _MOST_WORDS_MATCHED:
        evaluator = OWN_EVALUATOR
    if len(test) < _FEW_HELD_OUT:
        notices.append(f"With {counted(len(test), 'held-out task')}, only a large gain can be told from luck.")
    replies = (message for row in rows for message in row.messages if message.get("trainable"))
    sizes = sorted(
        len(f"{m.get('reasoning_content', '')}{text_of(m)}{m.get('tool_calls', '')}".encode()) for m in replies
    )
    train = [{"messages": _plain(row.messages)} | ({"tools": row.tools} if row.tools else {}) for row in rows]
    return Data(origin, train, list(map(_as_record, test)), True, evaluator, sizes[len(sizes) * 99 // 100], notices)


def _plain(messages: list[Message]) -> list[Message]:
    """Without `trainable`, where that only says what is the default."""
    if any(message.get("trainable", False) != (message["role"] == "assistant") for message in messages):
        return [message | {"trainable": message.get("trainable", False)} for message in messages]
    return [{key: value for key, value in message.items() if key != "trainable"} for message in messages]


def _as_record(task: Task) -> Record:
    own = {"prompt": task.instruction, "answer": task.answer, "tools": task.tools or None}
    others = {column: value for column, value in task.metadata.items() if value != task.answer}
    return {key: value for key, value in (own | {"metadata": others or None}).items() if value is not None}
