"""The process of a Prefect server that Rollflow starts for runs, and how to tell that it is up."""

import fcntl
import gc
import http.client
import json
import os
import signal
import socket
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from blocks.files import locked
from blocks.prefect import NO_TRACKING

START_SECONDS = 300
SETTINGS = NO_TRACKING | {
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT__SERVER_FINAL": "1",
    # These bound how long a finished run waits for its records.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
}
IN_USE = "in-use.lock"
"""In a resident server's folder. Each run holds it shared."""
LEASE = "lease.json"
"""Beside it: the last run's `home` and `idle_seconds`. Its time is that of the last use."""


def prefect_home() -> Path:
    return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser().absolute()


def starting_alone(check: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
    """Two first starts at once would both migrate the database."""
    return locked(prefect_home() / "rollflow-start.lock", check)


def api_url(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}/api"


def answers(url: str) -> bool:
    """For a server on this machine."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=1):
            return True
    except (OSError, http.client.HTTPException):
        return False


def comes_up(url: str, is_alive: Callable[[], bool], check: Callable[[], None], seconds: float = START_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while is_alive() and time.monotonic() < deadline:
        check()
        if answers(url):
            return True
        time.sleep(0.05)
    return False


def serve(listener: int, folder: str | None = None) -> None:
    """On SIGTERM, uvicorn finishes starting, shuts down, and ends by that signal, without Python's slow exit."""
    in_use = folder and os.open(Path(folder, IN_USE), os.O_WRONLY)
    gc.set_threshold(50_000)  # At the default, a fifth of its start is a search for garbage.
    import uvicorn

    app = "prefect.server.api.server:create_app"
    config = uvicorn.Config(app, factory=True, log_level="error", lifespan="on", timeout_graceful_shutdown=10)
    server = uvicorn.Server(config)

    def end_when_unwanted(folder: Path, in_use: int) -> None:
        # A run whose PREFECT_API_URL names this server holds no lock, but it keeps a connection open.
        while not (server.started and _is_unwanted(folder, in_use, bool(server.server_state.connections))):
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)

    if folder and in_use:
        threading.Thread(target=end_when_unwanted, args=(Path(folder), in_use), daemon=True).start()
    server.run([socket.socket(fileno=listener)])


def _is_unwanted(folder: Path, in_use: int, has_clients: bool) -> bool:
    """If so, the lock stays taken, and the next run waits until this process has gone."""
    try:
        fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with suppress(OSError):
            os.utime(folder / LEASE)
        return False
    with suppress(OSError, ValueError):
        lease, idle = json.loads((folder / LEASE).read_bytes()), time.time() - (folder / LEASE).stat().st_mtime
        is_own_folder = os.path.samestat(os.fstat(in_use), (folder / IN_USE).stat())
        if is_own_folder and Path(lease["home"]).is_dir() and (has_clients or idle < lease["idle_seconds"]):
            fcntl.flock(in_use, fcntl.LOCK_UN)
            return False
    return True
