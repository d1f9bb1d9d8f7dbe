"""Processes that a command leaves running, and the record by which `down` ends those and no others."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from blocks.files import read_versioned, rollflow_home, write_json
from blocks.processes import tail_of

FORMAT = 1
_GRACE_SECONDS = 20
# Descendants inherit it, so they are found even after their parent has died.
_MARK = "ROLLFLOW_DAEMON"


class Daemons:
    RECORD = "processes.json"

    def __init__(self, folder: Path | None = None) -> None:
        """By default, those of `rollflow up`."""
        self.folder = folder or rollflow_home() / "up"
        self._path = self.folder / self.RECORD
        record = read_versioned(self._path, FORMAT) if self._path.is_file() else {"processes": {}}
        self.records: dict[str, dict[str, Any]] = record["processes"]

    def running(self) -> dict[str, dict[str, Any]]:
        return {name: record for name, record in self.records.items() if _process(record)}

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def last_words(self, name: str, lines: int = 60) -> str:
        with self.log(name).open("rb") as log:
            return " ".join(tail_of(log, lines).split()[-60:])

    def start(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str],
        pass_fds: Sequence[int] = (),
        **about: Any,
    ) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log(name).open("wb") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={**variables, _MARK: self._mark(name)},
                start_new_session=True,
                pass_fds=pass_fds,
            )
        self.records[name] = {"pid": process.pid, "started": _started(psutil.Process(process.pid))}
        self.note(name, **about)

    def note(self, name: str, **about: Any) -> None:
        self.records[name] |= about
        self._save()

    def stop(self, names: Sequence[str]) -> None:
        """With their descendants, which get time to record their runs as stopped."""
        family: set[psutil.Process] = set()
        for number in (signal.SIGTERM, signal.SIGKILL):
            told, deadline = set(), time.monotonic() + _GRACE_SECONDS
            # Looked for at every turn, since a worker may start a run as it is being stopped.
            while (family := set(filter(_is_alive, family | self._family(names)))) and time.monotonic() < deadline:
                for process in family - told:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
                told |= family
                time.sleep(0.1)
        self.records = {name: record for name, record in self.records.items() if name not in names}
        self._save()

    def _family(self, names: Sequence[str]) -> set[psutil.Process]:
        marks = {self._mark(name) for name in names}
        family = set(filter(None, (_process(self.records[name]) for name in names)))
        for leader in list(family):
            with suppress(psutil.Error):
                family.update(leader.children(recursive=True))
        for process in psutil.process_iter() if marks else ():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) in marks and process.pid != os.getpid():
                    family.add(process)
        return family

    def _mark(self, name: str) -> str:
        return str(self.folder / name)

    def _save(self) -> None:
        write_json(self._path, {"format": FORMAT, "processes": self.records})


def _process(record: Mapping[str, Any]) -> psutil.Process | None:
    """A process id is used again, so the time of its start must match too."""
    with suppress(psutil.Error):
        process = psutil.Process(record["pid"])
        if _started(process) == record["started"] and _is_alive(process):
            return process
    return None


def _started(process: psutil.Process) -> float:
    """Since boot, which a change of the clock leaves alone."""
    return round(process.create_time() - psutil.boot_time(), 1)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
