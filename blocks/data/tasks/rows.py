"""Turns rows into tasks."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from blocks.data import choices
from blocks.data.fields import Fields, cell, fill, find_column, fold, no_such_column, placeholders
from blocks.data.notices import Notices
from blocks.data.rows import chats, marks
from blocks.data.rows.fields import Record, as_message, as_objects, located
from blocks.data.tasks.columns import Columns, find_columns, not_shown
from blocks.data.tasks.references import References, is_blank
from rollflow.errors import BadInput
from rollflow.messages import Tool
from rollflow.questions import Question
from rollflow.records import Task
from rollflow.wording import counted

SAMPLE_ROWS = 1000
PlacedRow = tuple[str, Any]


def tasks_from_rows(rows: Iterable[PlacedRow], fields: Fields, notices: Notices) -> Iterator[Task]:
    """A row is a mapping, a Task, a bare prompt, a list of messages or one message."""
    rows = _filled(rows, notices)
    if not (fields.prompt_field or fields.prompt_template):
        rows = chats.gathered(rows, notices)
    head = list(islice(rows, SAMPLE_ROWS))
    reader = _RowReader(fields, notices, [(place, row) for place, row in head if not isinstance(row, Task)])
    for place, row in chain(head, rows):
        if (task := row if isinstance(row, Task) else reader.task(place, row)) is not None:
            yield _with_system_prompt(task, fields.system_prompt)


def _filled(rows: Iterable[PlacedRow], notices: Notices) -> Iterator[PlacedRow]:
    for place, row in rows:
        if isinstance(row, str | list):
            row = {"prompt": row}
        if isinstance(row, Task):
            yield place, row
        elif row is not None and not isinstance(row, Mapping):
            raise BadInput(f"{place}: a task must be an object with a prompt, not {type(row).__name__}.")
        elif row is None or all(map(is_blank, row.values())):
            notices.count("Blank rows skipped", place)
        else:
            yield place, jsonable(row)


class _RowReader:
    def __init__(self, fields: Fields, notices: Notices, sample: list[PlacedRow]) -> None:
        self.fields, self.notices = fields, notices
        self._layouts: dict[tuple[tuple[str, ...], str | None], Columns] = {}
        layouts = [self._columns(place, row) for place, row in sample]
        for role in ("answer", "id", "choices"):
            name = fields.named(role)
            if name and sample and not any(_has(row, find_column(name, list(row))) for _, row in sample):
                raise no_such_column(name, f"{role}_field", sample[0][1], sample[0][0])
        self.expects_answers = any(columns.answer for columns in layouts)
        self._references = References(notices, is_detected=fields.answer_field is None)
        self._unanswered: list[str] = []
        answered = [
            (place, options, answer)
            for (place, row), columns in zip(sample, layouts, strict=True)
            if (options := _options(place, row, columns)) and not is_blank(answer := cell(row, columns.answer))
        ]
        numbered = choices.numbering(layouts[0].options) if layouts else None
        self.convention = fields.choice_answer or choices.infer_convention(answered, numbered, notices)

    def task(self, place: str, row: Record) -> Task | None:
        columns = self._columns(place, row)
        options = _options(place, row, columns)
        with located(place):
            if (prompt := self._prompt(row, columns, options)) is None:
                self.notices.count("Rows with no prompt skipped", place)
                return None
            tools = self._tools(place, row)
            self._name_unused(place, row, columns, prompt)
            prompt, reply = self._opening(place, row, columns, prompt, tools)
            answer = self._references.read(place, row, columns.answer, reply, tools)
        metadata = {key: row[key] for key in row if key not in (columns.prompt, columns.id, columns.choices)}
        if isinstance(metadata.get("metadata"), dict):
            metadata = {**metadata.pop("metadata"), **metadata}
        if options:
            metadata["choices"] = options.texts
            answer = None if answer is None else self._letter(place, options, answer)
        self._count_unanswered(place, answer)
        name, bare = _text(cell(row, columns.id)).strip(), _bare_prompt(row, columns, options)
        if isinstance(prompt, list) and not _has_user(prompt):
            # Tasks are told apart by what they ask, and here the system asks it.
            bare = Question.of_messages(map(as_message, prompt)).text
            name = name or Task(bare).id
        return Task(prompt, answer, metadata, name, bare, tools)

    def _prompt(self, row: Record, columns: Columns, options: choices.Options | None) -> str | list[Any] | None:
        if template := self.fields.prompt_template:
            values = {name: _text(cell(row, column)) for name, column in columns.template.items()}
            if not any(value.strip() for value in values.values()):
                return None
            shown = [name for name in placeholders(template) if fold(name) in ("choices", "options")]
            if options and shown:
                return fill(template, values | dict.fromkeys(shown, options.lettered()))
            prompt = fill(template, {"choices": "", **values})
        elif is_blank(prompt := chats.with_input(cell(row, columns.prompt), cell(row, columns.input))):
            return None
        if columns.prompt and columns.prompt == chats.chat_column(row):
            prompt = as_objects(prompt, columns.prompt)
        prompt = chats.in_cell(prompt, "the prompt")
        if isinstance(prompt, dict) or (isinstance(prompt, list) and options):
            raise BadInput(
                f"{columns.prompt!r} must be text or, without options, a list of messages. "
                "Write one task in each record, or name the right column in prompt_field."
            )
        if options:
            return _with_options(_text(prompt), options)
        return prompt if isinstance(prompt, list) else _text(prompt)

    def _tools(self, place: str, row: Record) -> list[Tool]:
        if (column := chats.tools_column(row)) is None:
            return []
        try:
            return chats.tools_in(row[column])
        except BadInput:
            if "parameters" in str(row[column]):
                raise
        # A list of names, say, for the user's own agent.
        self.notices.count(f"Rows whose {column!r} holds no tool definitions, and is not sent", place)
        return []

    def _name_unused(self, place: str, row: Record, columns: Columns, prompt: str | list[Any]) -> None:
        for column, remark in columns.remarks.items():
            if not is_blank(row[column]):
                self.notices.say(remark)
        if column := marks.media_column(row):
            if marks.MEDIA_TAG.search(str(prompt)):
                marks.refuse_media(row)
            self.notices.count(f"Tasks whose {column!r} is not shown to the model, which gets only text", place)

    def _opening(
        self, place: str, row: Record, columns: Columns, prompt: str | list[Any], tools: list[Tool]
    ) -> tuple[str | list[Record], Record | None]:
        """What to send, and a closing assistant message, which is not sent."""
        earlier, system = chats.history_in(cell(row, columns.history)), cell(row, columns.system)
        if earlier is None or (earlier and isinstance(prompt, list) and len(prompt) > 1):
            earlier = None
            self.notices.say(not_shown(str(columns.history)))
        if isinstance(prompt, str):
            if not earlier and not chats.is_system_prompt(system):
                return prompt, None
            prompt = [{"role": "user", "content": prompt}]
        turns = [*(earlier or ()), *prompt]
        messages = chats.with_system(
            chats.messages_in(turns, "the prompt", tools, self.notices), system, place, self.notices
        )
        for message in messages:
            marks.refuse_media(message)
            as_message(message)
        reply = messages.pop() if messages[-1]["role"] == "assistant" else None
        if not _has_user(messages) and not any(m["role"] in chats.SYSTEM_ROLES for m in messages):
            raise BadInput("the prompt's messages have none from the user or the system. Add one.")
        return [{key: value for key, value in message.items() if value is not None} for message in messages], reply

    def _count_unanswered(self, place: str, answer: Any) -> None:
        """Only where other tasks have one, which in a file of chats may show late."""
        if answer is not None:
            self.expects_answers = True
        elif self.expects_answers or len(self._unanswered) < SAMPLE_ROWS:
            self._unanswered.append(place)
        while self.expects_answers and self._unanswered:
            self.notices.count("Tasks with no answer", self._unanswered.pop(0))

    def _letter(self, place: str, options: choices.Options, answer: Any) -> str:
        if isinstance(answer, list) and len(answer) > 1:
            raise BadInput(
                f"{place}: the answer {answer!r} names several options, and a task has one. Remove such rows, or "
                'set choices_field = "" in args and show the options with prompt_template.'
            )
        if (letter := options.letter(answer, self.convention)) is None:
            raise BadInput(
                f"{place}: the answer {answer!r} is not the {self.convention} of any of the "
                f"{counted(len(options.texts), 'option')}. Correct the row, or set choice_answer in args."
            )
        return letter

    def _columns(self, place: str, row: Record) -> Columns:
        names, chat = self.fields.columns_of(row), chats.chat_column(row)
        if (names, chat) not in self._layouts:
            self._layouts[names, chat] = find_columns(self.fields, list(names), chat, place)
        return self._layouts[names, chat]


def _with_system_prompt(task: Task, system: str | None) -> Task:
    """The arg replaces the task's own, but not a system message that is a named example or the question itself."""
    if not system:
        return task
    opening = task.instruction
    if isinstance(opening, str):
        opening = [{"role": "user", "content": opening}]
    if _has_user(opening):
        opening = [m for m in opening if m["role"] != "system" or str(m.get("name")).startswith("example_")]
    return replace(task, instruction=[{"role": "system", "content": system}, *opening])


def _has_user(messages: list[Any]) -> bool:
    return any(message["role"] == "user" for message in messages)


def _with_options(stem: str, options: choices.Options) -> str:
    return f"{stem}\n\n{options.lettered()}\n\n{choices.INSTRUCTION}"


def _bare_prompt(row: Record, columns: Columns, options: choices.Options | None) -> str | None:
    """What the template's columns hold. For one column, that is the prompt that there would be without a template."""
    named = sorted(set(columns.template.values()) - {columns.choices})
    stem = "\n\n".join(filter(None, (_text(cell(row, column)) for column in named)))
    return _with_options(stem, options) if options and columns.template else stem or None


def _options(place: str, row: Record, columns: Columns) -> choices.Options | None:
    if not columns.options:
        return choices.read_options(cell(row, columns.choices), place)
    texts = [_text(row[column]) for column in columns.options]
    while texts and not texts[-1].strip():
        texts.pop()
    return choices.read_options(texts, place)


def _has(row: Record, column: str | None) -> bool:
    return column in row or cell(row, column) is not None


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def jsonable(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [jsonable(item) for item in (sorted(value, key=str) if isinstance(value, set) else value)]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    to_list = getattr(value, "tolist", None)  # NumPy's arrays and numbers.
    return jsonable(to_list()) if to_list else str(value)
