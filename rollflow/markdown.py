"""Markdown in which users' and models' text stays text. Prefect sanitises artifacts; it does not escape.

Secrets are masked first: once escaped, cut or wrapped, they would no longer be recognised.
"""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rollflow.messages import Message, text_of, thinking_of
from rollflow.secrets import redact
from rollflow.wording import counted

TRAINED_MARK = "█"
# What fits Prefect's column, where code blocks do not wrap.
_COLUMNS = 62
_MOST_CHARACTERS, _MOST_LINES, _MOST_MESSAGES = 1500, 30, 16


def escape(text: Any, limit: int | None = None) -> str:
    """For one line or one table cell."""
    line = " ".join(redact(str(text)).split())
    if limit and len(line) > limit:
        line = f"{line[:limit]}…"
    return re.sub(r"([\\`*_\[\]<>|~&$@:#!])", r"\\\1", line)


def fence(text: str, language: str = "text", limit: int = 6000) -> str:
    text = _shortened(text, limit)
    ticks = "`" * max(3, 1 + max(map(len, re.findall(r"`+", text)), default=0))
    return f"{ticks}{language}\n{text}\n{ticks}"


def json_block(value: Any) -> str:
    return fence(json.dumps(value, indent=2, ensure_ascii=False, default=str), "json", limit=50_000)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [[escape(cell) for cell in header], ["---"] * len(header)]
    lines += [[escape(figure(cell)) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def bullets(items: Iterable[Any]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)


def figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or abs(value) >= 0.001 else f"{value:.1e}"
    return "–" if value is None else str(value)


def interval(bounds: Sequence[float] | None, *, signed: bool = False) -> str:
    return " to ".join(format(bound, "+.3f" if signed else ".3f") for bound in bounds) if bounds else "–"


def interval_name(confidence: float) -> str:
    return f"{confidence * 100:.4g}% interval"


def conversation(messages: Iterable[Message]) -> str:
    """Every line of text has a margin, so that none can pose as a role."""
    return _with_margin(messages, masked=False)


def loss_mask(messages: Iterable[Message]) -> str:
    legend = f"Lines marked {TRAINED_MARK} are **trained**. The rest is context, and has no loss."
    return f"{legend}\n\n{_with_margin(messages, masked=True)}"


def document(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def _with_margin(messages: Iterable[Message], masked: bool) -> str:
    blocks = ["\n".join(_message_lines(message, masked)) for message in messages]
    blocks = _ends(blocks, _MOST_MESSAGES, f"[… {counted(len(blocks) - _MOST_MESSAGES, 'message')} left out …]")
    return fence("\n\n".join(blocks) or "(no messages)", "mask" if masked else "text", limit=100_000)


def _message_lines(message: Message, masked: bool) -> Iterator[str]:
    calls = (call["function"] for call in message.get("tool_calls", ()))
    parts = [
        (f"{message['role']}, reasoning", thinking_of(message)),
        (message["role"], text_of(message)),
        *((f"{message['role']}, tool call", f"{call['name']} {call['arguments']}") for call in calls),
    ]
    mark, status = (TRAINED_MARK, "trained") if masked and message.get("trainable") else ("│", "context")
    for label, text in [part for part in parts if part[1]] or [(message["role"], "")]:
        yield f"{label} ({status})" if masked else label
        yield from (f"{mark} {line}" for line in _wrapped(text))


def _wrapped(text: str) -> list[str]:
    lines = [
        piece
        for line in _shortened(text, _MOST_CHARACTERS).splitlines() or [""]
        for piece in textwrap.wrap(line, _COLUMNS, break_on_hyphens=False) or [""]
    ]
    return _ends(lines, _MOST_LINES, "[… lines left out …]")


def _ends(items: list[str], most: int, gap: str) -> list[str]:
    return items if len(items) <= most else [*items[: most // 2], gap, *items[-most // 2 :]]


def _shortened(text: str, limit: int) -> str:
    text = redact(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {counted(len(text) - limit, 'character')} left out …]\n{text[-limit // 2 :]}"
