"""Gives a plug-in the identity that its results are stored under, and keeps the record that this takes.

What a call will open cannot be known before it, so it cannot be in a key. It is recorded beside the identity as it
happens, and a later run takes that identity only while all of those files are as they were.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blocks.envs.plugins import watch
from blocks.envs.plugins.behaviour import Behaviour, behaviour_of
from blocks.envs.plugins.loading import Plugin
from blocks.envs.plugins.usage import Usage
from blocks.envs.plugins.watch import ABSENT, WRITTEN, Files
from blocks.files import json_line, parse_json_line, rollflow_home
from blocks.storage import Ledger
from blocks.storage.shared import only_reading
from rollflow.digests import digest
from rollflow.secrets import masked, unmasked

FORMAT = 1
_BESIDE = "@/"
"""Stands for the plug-in's folder, which is elsewhere on a worker."""


class Footprint:
    def __init__(self, plugins: Sequence[Plugin], value: Any, source: str, settings: Any) -> None:
        """`source` digests the source files, the arguments and `settings`, which `value` does not show."""
        self.plugins, self.source, self._value, self._settings = plugins, source, value, settings
        self.folder = rollflow_home() / "footprints" / digest([plugin.attr for plugin in plugins])
        self._root = f"{plugins[0].folder}/"
        live = [plugin.live for plugin in plugins if plugin.live]
        self.is_live = bool(live)
        self.usage = Usage([plugin.module for plugin in plugins], {name for files in live for name in files.code})
        self._behaviour = Behaviour(None, True, frozenset())
        if len(live) < len(plugins):
            self._behaviour = behaviour_of(value, self.usage.sources)
        if live:  # An object's behaviour is in `source` already.
            self._behaviour = Behaviour(None, True, self._behaviour.data_files.union(*(files.data for files in live)))
        self._loaded = self._portable(self.usage.loaded)
        self._loads: list[dict[str, Any]] = []
        self._calls: dict[str, Files] = defaultdict(dict)
        self._read_record()
        self.changed: list[str] = []
        """The files that keep it from having its last identity."""
        self.identity = self._known_identity() or self._new_identity()
        self._is_kept, self._lock = False, threading.Lock()

    def behaviour_now(self) -> str | None:
        return behaviour_of(self._value, self.usage.sources).digest

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around a call in this process. The record is written before the call's result can be."""
        try:
            with watch.calling(self.usage.callers):
                yield
        finally:
            self.keep(self.usage.news())

    def keep(self, used: Files | None = None) -> None:
        """Records how it was loaded, and what calls have `used`."""
        if self._is_kept and not used:
            return
        with self._lock:
            lines, files = [], self._portable(used or {})
            if not self._is_kept:
                lines, files = self._load_lines(), self._portable(self._native_files()) | files
            for name, state in files.items():
                is_scratch = state == WRITTEN and name not in self._loaded and not Path(self._here(name)).exists()
                known = self._calls[self.identity]
                if (name in known or not is_scratch) and watch.merge(known, name, state):
                    lines.append({"format": FORMAT, "identity": self.identity, "file": name, "state": state})
            if lines:
                with self._ledger.opened("footprint"):
                    for line in lines:
                        self._ledger.add(digest(line), masked(json_line(line)))
            self._is_kept = True

    def _read_record(self) -> None:
        with only_reading():
            self._ledger = Ledger(self.folder)
        with self._ledger.opened(""):
            lines = [parse_json_line(unmasked(self._ledger.read(key))) for key in self._ledger]
        for line in lines:
            if "file" in line:
                watch.merge(self._calls[line["identity"]], line["file"], line["state"])
            else:
                self._loads.append(line)
        self._loads.sort(key=lambda line: line["time"], reverse=True)

    @property
    def _behaviour_key(self) -> str | None:
        # What a .env file sets goes to the environment, where no value of the plug-in's shows it.
        dotenv = sorted(state for name, state in self._loaded.items() if ".env" in Path(name).name)
        return self._behaviour.digest and digest(self._behaviour.digest, self._settings, dotenv)

    def _known_identity(self) -> str | None:
        """Equal files or equal behaviour will do: behaviour may hold a clock's reading, and files a new comment."""
        for load in self._loads:
            is_loaded_alike = load["source"] == self.source and not self._loaded_otherwise(load)
            behaves_alike = self._behaviour_key and load["behaviour"] == self._behaviour_key
            if (is_loaded_alike or behaves_alike) and not self._stale(load["identity"]):
                return load["identity"]
        return None

    def _new_identity(self) -> str:
        if last := next((load for load in self._loads if load["root"] == self._root), None):
            names = [*self._loaded_otherwise(last), *self._stale(last["identity"])]
            self.changed = sorted({name.removeprefix(_BESIDE) for name in names})
        # Release 1 knew the source alone. Its results hold for a plug-in that can have used nothing else.
        covered = {str(path) for plugin in self.plugins for path in plugin.sources}
        others = (Path(name) for name, state in self.usage.loaded.items() if name not in covered and state != WRITTEN)
        is_plain = not self._behaviour.may_read and all(path.is_file() and not path.stat().st_size for path in others)
        is_current = all(watch.state_of(name) == self.usage.loaded[name] for name in covered & self.usage.sources)
        identity = self.source
        if not (is_plain and is_current) or self._is_taken(identity):
            read = {name for files in self._calls.values() for name, state in files.items() if state != WRITTEN}
            identity = digest(identity, self._loaded, {name: watch.state_of(self._here(name)) for name in read})
        while self._is_taken(identity):
            identity = digest(identity)
        return identity

    def _is_taken(self, identity: str) -> bool:
        return bool(self._stale(identity)) or any(
            load["identity"] == identity and set(load["files"].values()) != set(self._loaded.values())
            for load in self._loads
        )

    def _loaded_otherwise(self, load: dict[str, Any]) -> list[str]:
        then, now, calls = load["files"], self._loaded, self._calls[load["identity"]]
        states = ((name, then.get(name), now.get(name)) for name in {*then, *now})
        return [name for name, old, new in states if old != new and WRITTEN not in (old, new, calls.get(name))]

    def _stale(self, identity: str) -> list[str]:
        read = ((name, state) for name, state in self._calls[identity].items() if state != WRITTEN)
        return [name for name, state in read if watch.state_of(self._here(name)) != state]

    def _load_lines(self) -> list[dict[str, Any]]:
        load = {"identity": self.identity, "source": self.source, "files": self._loaded, "root": self._root}
        last = next((known for known in self._loads if known["root"] == self._root), {})
        if all(last.get(key) == value for key, value in load.items()):
            return []
        return [{"format": FORMAT, **load, "behaviour": self._behaviour_key, "time": time.time()}]

    def _native_files(self) -> Files:
        names = (str(Path(folder, name)) for name in self._behaviour.data_files for folder in ("", self._root))
        return {name: state for name in names if (state := watch.state_of(name)) != ABSENT}

    def _portable(self, files: Files) -> Files:
        return {
            _BESIDE + name.removeprefix(self._root) if name.startswith(self._root) else name: state
            for name, state in files.items()
        }

    def _here(self, name: str) -> str:
        return self._root + name.removeprefix(_BESIDE) if name.startswith(_BESIDE) else name
