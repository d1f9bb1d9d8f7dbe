"""Progress and notices as plain lines."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rollflow.secrets import redact
from rollflow.wording import duration

if TYPE_CHECKING:
    from blocks.job import Bar

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 20
_QUIET_SECONDS = 120


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], redact(text))


class Pace:
    """Estimates the time left from the later half of the work so far.

    That forgets the loading of a model, and the leap over what an earlier run had finished.
    """

    def __init__(self, total: int | None) -> None:
        self._total = total or 0
        self._marks: list[tuple[float, int]] = []
        """The time and the count, for each second in which the count rose."""

    def time_left(self, done: int, now: float) -> str:
        """Empty until it is known, and at the end."""
        marks = self._marks
        if not marks or done > marks[-1][1]:
            if marks and int(marks[-1][0]) == int(now):
                marks.pop()
            marks.append((now, done))
        if len(marks) < 3 or done >= self._total:
            return ""
        (then, done_then), (last, done_last) = marks[len(marks) // 2], marks[-1]
        return f"about {duration((self._total - done) * (last - then) / (done_last - done_then))} left"


class Lines:
    """For logs and pipes: a line now and then. If `is_quiet`, only for what takes minutes."""

    def __init__(
        self,
        write: Callable[[str], None] = lambda line: print(line, file=sys.stderr, flush=True),
        is_quiet: bool = False,
    ) -> None:
        self._sink, self._lock, self._is_quiet = write, threading.Lock(), is_quiet

    @contextmanager
    def bar(self, label: str, total: int | None) -> Iterator["Bar"]:
        started = shown = time.monotonic()
        pace, gap = Pace(total), _QUIET_SECONDS if self._is_quiet else _SECONDS_BETWEEN_LINES

        def advance(done: int, note: str = "") -> None:
            nonlocal shown
            left = pace.time_left(done, now := time.monotonic())
            if (done == total and not self._is_quiet) or now - shown > gap:
                shown = now
                self._write(
                    ", ".join(filter(None, (f"{label}: {done}/{total} in {duration(now - started)}", left, note)))
                )

        # A wait has no count to advance, and a long one must not be silent.
        waiting = threading.Timer(gap, self._write, [label])
        if not self._is_quiet:
            self._write(f"{label}: 0/{total}" if total else label)
        elif total is None:
            waiting.daemon = True
            waiting.start()
        try:
            yield advance
        finally:
            waiting.cancel()

    def notice(self, text: str) -> None:
        self._write(f"note: {text}")

    def _write(self, line: str) -> None:
        with self._lock:
            self._sink(printable(line))
