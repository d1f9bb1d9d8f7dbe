"""Keeps progress.json in the run folder current, for those who read a run that is still going or was killed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from blocks.files import write_json
from blocks.job import Bar, Display
from flows.engine.run_record import RunRecord, StageRun
from rollflow.errors import Interrupted
from rollflow.secrets import redact_tree

_SECONDS_BETWEEN_WRITES = 1.0


@contextmanager
def recording_progress(record: RunRecord, display: Display) -> Iterator[Display]:
    """Gives the display for the stages to use."""
    progress, ended = _Progress(record, display), threading.Event()

    def keep_writing() -> None:
        while not ended.wait(_SECONDS_BETWEEN_WRITES):
            progress.write()
        progress.write()

    writer = threading.Thread(target=keep_writing, name="progress", daemon=True)
    writer.start()
    try:
        yield progress
    finally:
        ended.set()
        writer.join()


class _Progress:
    def __init__(self, record: RunRecord, display: Display) -> None:
        self._record, self._display = record, display
        self._bars: dict[object, dict[str, Any]] = {}
        self._written: dict[str, Any] = {}

    @contextmanager
    def bar(self, label: str, total: int | None) -> Iterator[Bar]:
        state = self._bars[key := object()] = {"label": label, "total": total, "done": 0, "note": ""}
        try:
            with self._display.bar(label, total) as show:

                def advance(done: int, note: str = "") -> None:
                    state.update(done=done, note=note)
                    show(done, note)

                yield advance
        finally:
            del self._bars[key]

    def notice(self, text: str) -> None:
        self._display.notice(text)

    def write(self) -> None:
        # A stage may change the record while it is read, or fill the disk. The next second tries again.
        with suppress(RuntimeError, OSError):
            stages = [[node.title, _state_of(stage)] for node, stage in self._record.stages.items()]
            bars = redact_tree([dict(bar) for bar in self._bars.values()])
            now = {"summary": self._record.summary() | {"status": "running"}, "stages": stages, "bars": bars}
            if now != self._written:
                write_json(self._record.folder.path / "progress.json", {"format": 1, **now})
                self._written = now


def _state_of(stage: StageRun) -> str:
    if isinstance(stage.error, Interrupted):
        return "stopped"
    if stage.error or stage.dropped:
        return "failed"
    if stage.report:
        return "cached" if stage.cached else "done"
    return "waiting" if stage.cached is None else "running"
