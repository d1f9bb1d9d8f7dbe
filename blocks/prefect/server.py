"""Finds the configured Prefect server, or starts one for the length of a run.

Prefect's own temporary server starts only once the flow does, gives up after 20 s, and outlives a
parent that is killed. This one starts beside other work, and leaves when its parent does.
"""

import contextlib
import http.client
import logging
import os
import socket
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from uuid import UUID

from blocks.files import locked
from blocks.prefect import NO_TRACKING
from blocks.processes import ProcessTree
from rollflow.errors import Missing, Outage

_START_SECONDS = 300
_FLUSH_SECONDS = 30
_EMBEDDED_SETTINGS = NO_TRACKING | {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT__SERVER_FINAL": "1",
    # These bound how long a finished run waits for its records.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
}
# On SIGTERM, uvicorn finishes starting, shuts down, and ends by that signal, without Python's slow exit.
_SERVE = """
import gc, socket, sys, uvicorn
gc.set_threshold(50_000)  # At the default, a fifth of its start is a search for garbage.
app = "prefect.server.api.server:create_app"
config = uvicorn.Config(app, factory=True, log_level="error", lifespan="on", timeout_graceful_shutdown=10)
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


def configured_url() -> str | None:
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def answers(url: str) -> bool:
    """For a server on this machine."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=1):
            return True
    except (OSError, http.client.HTTPException):
        return False


@contextlib.contextmanager
def using_server(url: str) -> Iterator[str]:
    """Gives the address of its UI."""
    from prefect.settings import get_current_settings

    ui_url = get_current_settings().ui_url if url == configured_url() else None
    with _reporting_to(url):
        _check_reachable(url)
        yield ui_url or url.removesuffix("/api")


@contextlib.contextmanager
def prefect_server(
    meanwhile: Callable[[], None] = lambda: None, check: Callable[[], None] = lambda: None
) -> Iterator[str | None]:
    """Gives the address of its UI, or None for the embedded server. `meanwhile` runs while that starts."""
    if url := configured_url():
        with using_server(url) as ui_url:
            yield ui_url
        return
    with embedded_server(meanwhile, check) as url, _reporting_to(url):
        try:
            yield None
        finally:
            send_pending_records()


@contextlib.contextmanager
def embedded_server(
    meanwhile: Callable[[], None] = lambda: None, check: Callable[[], None] = lambda: None
) -> Iterator[str]:
    """Gives its API's URL. It keeps its database where `prefect server start` would."""
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    with contextlib.ExitStack() as stack:
        # Two first starts at once would both migrate the database.
        with locked(home / "rollflow-start.lock", check):
            url, process = _start_embedded()
            stack.callback(process.stop, timeout=5)
            import prefect.flow_engine  # noqa: F401

            meanwhile()
            _wait_until_healthy(url, process, check)
        yield url


def wait_for_records(flow_run_id: UUID, finished_tasks: int) -> bool:
    """Task records travel as events, and would be lost with an embedded server that stops first."""
    import httpx
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId

    of_this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id]))
    deadline = time.monotonic() + _FLUSH_SECONDS
    with contextlib.suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = []
            while page := client.read_task_runs(flow_run_filter=of_this_run, offset=len(runs)):
                runs += page
            if sum(bool(run.state and run.state.is_final()) for run in runs) >= finished_tasks:
                return True
            time.sleep(0.1)
    return False


def send_pending_records() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=_FLUSH_SECONDS)
    EventsWorker.drain_all(timeout=_FLUSH_SECONDS)


@contextlib.contextmanager
def _reporting_to(url: str) -> Iterator[None]:
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from blocks.prefect.outages import naming_failures

    with temporary_settings({PREFECT_API_URL: url}), naming_failures():
        _keep_logs_off_the_terminal()
        yield


def _start_embedded() -> tuple[str, ProcessTree]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-P", "-c", _SERVE, str(listener.fileno())]
        # A first start migrates the database, and must not be cut short.
        process = ProcessTree(
            command, grace=_START_SECONDS, pass_fds=[listener.fileno()], env=os.environ | _EMBEDDED_SETTINGS
        )
        return f"http://127.0.0.1:{listener.getsockname()[1]}/api", process


def _wait_until_healthy(url: str, process: ProcessTree, check: Callable[[], None]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        check()
        if answers(url):
            return
        time.sleep(0.05)
    raise Outage(
        f"The embedded Prefect server did not start: {' '.join(process.tail(3).split()) or 'it gave no reason'}. "
        "Point PREFECT_HOME at a new folder, or PREFECT_API_URL at a running server."
    )


def _check_reachable(url: str) -> None:
    import httpx
    from prefect import get_client
    from prefect.settings import get_current_settings

    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
        if isinstance(error, httpx.HTTPStatusError) and error.response.is_server_error:
            raise error
        if error is not None:
            raise Missing(
                f"The Prefect server at {url} does not answer ({type(error).__name__}). "
                "Start it, or unset PREFECT_API_URL to use the embedded one."
            )
        # Left to Prefect, this would fail inside the first call, such as a block's, and be taken for that one's fault.
        if get_current_settings().client.server_version_check_enabled:
            client.raise_for_api_version_mismatch_once()


def _keep_logs_off_the_terminal() -> None:
    """Prefect's log lines and tracebacks go to its UI. The terminal has progress bars and plain errors."""
    from prefect.logging.configuration import ensure_logging_setup
    from prefect.logging.handlers import PrefectConsoleHandler

    ensure_logging_setup()
    logging.raiseExceptions = False  # Otherwise its log handler prints each request that fails.
    names = [name for name in logging.root.manager.loggerDict if name.startswith("prefect")]
    for logger in (logging.root, *map(logging.getLogger, names)):
        for handler in logger.handlers:
            if isinstance(handler, PrefectConsoleHandler):
                handler.addFilter(lambda record: not record.name.startswith(("prefect", "websockets", "asyncio")))
