"""What a command would print, as text and as HTML."""

from abc import ABC, abstractmethod
from functools import partial
from html import escape
from typing import Any

from flows.cli.terminal import captured
from flows.engine.lines import printable

_LEFT = 'style="text-align: left; white-space: pre-wrap"'


class Shown(ABC):
    @abstractmethod
    def _show(self) -> None: ...

    def __repr__(self) -> str:
        return "\n".join(_as_text(part) if isinstance(part, list) else part[0] for part in self._parts()).strip()

    def _repr_html_(self) -> str:
        parts = (_as_table(part) if isinstance(part, list) else _as_line(*part) for part in self._parts())
        # The classes keep Jupyter from setting text between dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _parts(self) -> list[Any]:
        token = captured.set(parts := [])
        try:
            self._show()
        finally:
            captured.reset(token)
        return parts


def shown_briefly(error: BaseException) -> BaseException:
    """IPython then prints its message, and none of Rollflow's frames."""
    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    vars(error)["_render_traceback_"] = partial(list, [printable(line) for line in lines])
    return error


def _as_text(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _as_table(rows: list[list[str]]) -> str:
    def line(tag: str, row: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag} {_LEFT}>{escape(cell)}</{tag}>' for cell in row)}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return f'<table style="margin: 0.5em 0"><thead>{line("th", rows[0])}</thead><tbody>{body}</tbody></table>'


def _as_line(text: str, style: str) -> str:
    return f"<div {_LEFT}>{f'<b>{escape(text)}</b>' if 'bold' in style else escape(text) or ' '}</div>"
