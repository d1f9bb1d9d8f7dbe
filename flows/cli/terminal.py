"""Tables, progress bars and notices. Text is never read as markup or as terminal commands."""

import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from flows.engine.lines import Lines, Pace, printable
from rollflow.markdown import figure

if TYPE_CHECKING:
    from blocks.job import Bar

_LABEL_WIDTH = 13


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if is_terminal else 400)


captured: ContextVar[list[Any] | None] = ContextVar("captured", default=None)
"""Where set, it takes each line as (text, style) and each table as a list of rows, and nothing is printed."""


def say(text: str = "", style: str = "") -> None:
    if (parts := captured.get()) is not None:
        return parts.append((printable(text), style))
    console().print(Text(printable(text), style), soft_wrap=True)


def show_notices(notices: Iterable[str]) -> None:
    for notice in notices:
        say(f"note: {notice}", "yellow")


def show_table(header: Sequence[str], rows: Sequence[Sequence[Any]], if_empty: str = "") -> None:
    if if_empty and not rows:
        return say(if_empty)
    if (parts := captured.get()) is not None:
        return parts.append([[printable(figure(cell)) for cell in row] for row in (header, *rows)])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(figure(cell))) for cell in row))
    console().print(table)


def show_labelled(rows: Iterable[tuple[str, str, str]]) -> None:
    """Each is a label, a text and the label's style. Every line has a margin, so that none can pose as a label."""
    out, shown = console(), Text()
    width = max(out.width - _LABEL_WIDTH - 3, 20)
    for label, text, style in rows:
        lines = printable(text).split("\n")
        if sys.stdout.isatty():
            lines = [piece for line in lines for piece in textwrap.wrap(line, width, break_on_hyphens=False) or [""]]
        for at, line in enumerate(lines):
            shown.append(f"{'' if at else label:>{_LABEL_WIDTH}}", style).append(f" │ {line}\n")
    out.print(shown, soft_wrap=True, end="")


@contextmanager
def live_display() -> Iterator["Bars | Lines"]:
    if not sys.stderr.isatty():
        yield Lines(is_quiet="ipykernel" not in sys.modules)  # A notebook is no terminal, but someone is watching.
        return
    bars = Bars()
    with bars.progress:
        yield bars


class Bars:
    """A row for each running stage."""

    def __init__(self) -> None:
        from rich import progress

        self.progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=16),
            progress.TaskProgressColumn("{task.completed}/{task.total}", markup=False),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=console(stderr=True),
        )

    @contextmanager
    def bar(self, label: str, total: int | None) -> Iterator["Bar"]:
        row = self.progress.add_task(printable(label), total=total, note="")
        started, pace = time.monotonic(), Pace(total)

        def advance(done: int, note: str = "") -> None:
            left = pace.time_left(done, time.monotonic())
            self.progress.update(row, completed=done, note=", ".join(filter(None, (left, note))))

        try:
            yield advance
        finally:
            self.progress.stop_task(row)
            if total is None or time.monotonic() - started < 0.2:
                self.progress.remove_task(row)

    def notice(self, text: str) -> None:
        self.progress.console.print(Text(f"note: {printable(text)}", "yellow"), soft_wrap=True)
