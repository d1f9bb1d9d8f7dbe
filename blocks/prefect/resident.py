"""The Prefect server that stays between commands, so that only the first of them waits for one to start."""

import fcntl
import hashlib
import math
import os
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from blocks.files import is_locked, locked, remove, rollflow_home, write_json
from blocks.prefect.daemons import Daemons
from blocks.prefect.serving import (
    IN_USE,
    LEASE,
    SETTINGS,
    START_SECONDS,
    api_url,
    comes_up,
    prefect_home,
    starting_alone,
)
from blocks.processes import python_calling
from rollflow.errors import BadInput, Outage, RollflowError

VARIABLE = "ROLLFLOW_SERVER_IDLE_SECONDS"
_IDLE_SECONDS = 900
_HUNG_SECONDS = 30
_RELEASE_SECONDS = 5
_NAME = "server"
# It outlives the command, so it gets none of the command's keys.
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")
_DATABASE_KEYS = ("PREFECT_SERVER_ENCRYPTION_KEY", "ORION_ENCRYPTION_KEY", "PGPASSWORD")
# Schedules and workers are for the server of `rollflow up` or `prefect server start`, which may share the database.
_UNUSED_SERVICES = "SCHEDULER LATE_RUNS FOREMAN PAUSE_EXPIRATIONS CANCELLATION_CLEANUP CLEANUP_RECONCILER REPOSSESSOR"


def idle_seconds() -> float:
    """0 means that no server stays."""
    given = os.environ.get(VARIABLE) or str(_IDLE_SECONDS)
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given)
    raise BadInput(f"{VARIABLE} is {given!r}. Set it to a number of seconds, or to 0 to leave no server running.")


@contextmanager
def resident_server(meanwhile: Callable[[], None], check: Callable[[], None]) -> Iterator[str]:
    """Gives its API's URL. `meanwhile` runs only if it has to be started."""
    server, over = _Resident(), threading.Event()

    def revive() -> None:
        """It may be killed with the job or the login that started it. Prefect's client retries meanwhile."""
        with suppress(RollflowError, OSError):
            while not over.wait(1):
                if (server.folder / LEASE).exists() and not server.is_running():
                    server.ensure(lambda: None, check)

    with ExitStack() as stack:
        stack.enter_context(locked(server.folder / IN_USE, check, shared=True))
        home = rollflow_home() if rollflow_home().is_dir() else server.folder
        write_json(server.folder / LEASE, {"home": home, "idle_seconds": idle_seconds()})
        url = server.ensure(meanwhile, check)
        threading.Thread(target=revive, daemon=True).start()
        stack.callback(over.set)
        yield url


def dismiss_resident_servers() -> tuple[int, int]:
    """How many were stopped, and how many will end when the runs that use them do."""
    stopped = in_use = 0
    for lock in _servers().glob(f"*/{IN_USE}"):
        with starting_alone():
            if not (daemons := _daemons(lock.parent)).running():
                continue
            remove(lock.parent / LEASE)
            if _has_runs(lock):
                in_use += 1
            else:
                daemons.stop([_NAME])
                stopped += 1
    return stopped, in_use


class _Resident:
    """One for each installation and set of server settings. After an upgrade, the old one idles out."""

    def __init__(self) -> None:
        import prefect
        from prefect.settings import get_current_settings

        # Prefect also reads profiles, .env and prefect.toml, some of them from the current folder.
        settings = get_current_settings().server.to_environment_variables(exclude_unset=True)
        settings |= {name: value for name, value in os.environ.items() if name in _DATABASE_KEYS}
        settings |= {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _UNUSED_SERVICES.split()}
        self._settings = settings | SETTINGS | {"PREFECT_SERVER_EPHEMERAL_ENABLED": "false"}
        self._home = prefect_home() if os.environ.get("PREFECT_HOME") else get_current_settings().home.absolute()
        identity = repr((sys.prefix, prefect.__version__, self._home.resolve(), sorted(self._settings.items())))
        self.folder = _servers() / hashlib.sha256(identity.encode()).hexdigest()[:8]

    def is_running(self) -> bool:
        return bool(_daemons(self.folder).running())

    def ensure(self, meanwhile: Callable[[], None], check: Callable[[], None]) -> str:
        with starting_alone(check):
            daemons = _daemons(self.folder)
            if not ((found := daemons.running().get(_NAME)) and self._is_usable(found, check)):
                port = urlsplit(daemons.records.get(_NAME, {}).get("url", "")).port
                daemons.stop(list(daemons.records))
                self._start(daemons, port)
                meanwhile()
                if not comes_up(daemons.records[_NAME]["url"], self.is_running, check):
                    daemons.stop([_NAME])
                    raise Outage(
                        f"The local Prefect server did not start: {daemons.last_words(_NAME, 3)} Point PREFECT_HOME at "
                        f"a new folder, or PREFECT_API_URL at a running server. Its log is {daemons.log(_NAME)}."
                    )
            daemons.note(_NAME, database=self._database())
            return daemons.records[_NAME]["url"]

    def _is_usable(self, record: dict[str, Any], check: Callable[[], None]) -> bool:
        """One without `database` is still starting, for a command that was interrupted."""
        if "database" not in record:
            return comes_up(record["url"], self.is_running, check, START_SECONDS)
        return record["database"] == self._database() and comes_up(record["url"], self.is_running, check, _HUNG_SECONDS)

    def _database(self) -> int | None:
        """A server whose file was deleted or replaced would go on writing to the old one."""
        with suppress(FileNotFoundError):
            return (self._home / "prefect.db").stat().st_ino

    def _start(self, daemons: Daemons, port: int | None) -> None:
        # On the same port, runs in progress go on, and the links of earlier ones work again.
        usual = 14200 + zlib.crc32(bytes(self._home)) % 5000
        with _listen(port or usual, patience=_RELEASE_SECONDS if port else 0) as listener:
            url = api_url(listener)
            origin = url.removesuffix("/api")
            variables = {name: os.environ[name] for name in _INHERITED if name in os.environ} | self._settings
            variables |= {
                "PREFECT_HOME": str(self._home),
                "PREFECT_SERVER_UI_API_URL": "/api",
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self._home / "rollflow" / "ui"),
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
                # By default, any page in the user's browser could read saved secrets from it.
                "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
            }
            command = python_calling("blocks.prefect.serving", "serve", listener.fileno(), str(self.folder))
            daemons.start(_NAME, command, variables, pass_fds=[listener.fileno()], url=url)
        print(
            f"note: Starting a Prefect server at {origin}, which stays for later runs. It ends after "
            f"{idle_seconds():g} idle seconds, or with `rollflow down`. {VARIABLE}=0 leaves none running.",
            file=sys.stderr,
        )


def _listen(port: int, patience: float) -> socket.socket:
    """Or on any port. A killed server counts as gone a moment before its last thread lets go of its port."""
    deadline = time.monotonic() + patience
    while True:
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", port))
        if time.monotonic() >= deadline:
            return socket.create_server(("127.0.0.1", 0))
        time.sleep(0.05)


def _servers() -> Path:
    """By host, since the machines of a cluster may share one home."""
    return prefect_home() / "rollflow" / socket.gethostname()


def _has_runs(lock: Path) -> bool:
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return not is_locked(lock)  # Only the server holds it alone, as it ends.
    return False


def _daemons(folder: Path) -> Daemons:
    try:
        return Daemons(folder)
    except BadInput:  # As after a power cut. It held nothing to restore.
        remove(folder / Daemons.RECORD)
        return Daemons(folder)
