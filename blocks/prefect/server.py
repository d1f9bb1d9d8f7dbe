"""Finds the server for a run: the configured one, the resident one, or one that lasts as long as the run.

Prefect's own temporary server starts only once the flow does, gives up after 20 s, and outlives a
parent that is killed. The embedded one starts beside other work, and leaves when its parent does.
"""

import contextlib
import logging
import os
import socket
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit
from uuid import UUID

from blocks.prefect.resident import idle_seconds, resident_server
from blocks.prefect.serving import SETTINGS, START_SECONDS, api_url, comes_up, starting_alone
from blocks.processes import ProcessTree, python_calling
from rollflow.errors import Missing, Outage

_FLUSH_SECONDS = 30
_EMBEDDED_SETTINGS = SETTINGS | {"PREFECT_SERVER_UI_ENABLED": "false", "PREFECT__SERVER_EPHEMERAL": "1"}


@dataclass(frozen=True)
class Server:
    ui_url: str | None = None
    """None for one that ends with the run."""
    has_pools: bool = False


def configured_url() -> str | None:
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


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
) -> Iterator[Server]:
    """`meanwhile` runs while a server starts, if one has to."""
    if url := configured_url():
        with using_server(url) as ui_url:
            yield Server(ui_url, has_pools=True)
        return
    stays = idle_seconds() > 0
    with (resident_server if stays else embedded_server)(meanwhile, check) as url, _reporting_to(url):
        _bypass_proxy(url)
        try:
            yield Server(url.removesuffix("/api") if stays else None)
        finally:
            send_pending_records()


@contextlib.contextmanager
def embedded_server(
    meanwhile: Callable[[], None] = lambda: None, check: Callable[[], None] = lambda: None
) -> Iterator[str]:
    """Gives its API's URL. It keeps its database where `prefect server start` would."""
    with contextlib.ExitStack() as stack:
        with starting_alone(check):
            url, process = _start_embedded()
            stack.callback(process.stop, timeout=5)
            import prefect.flow_engine  # noqa: F401

            meanwhile()
            if not comes_up(url, lambda: process.poll() is None, check):
                reason = " ".join(process.tail(3).split()) or "it gave no reason"
                raise Outage(
                    f"The embedded Prefect server did not start: {reason}. "
                    "Point PREFECT_HOME at a new folder, or PREFECT_API_URL at a running server."
                )
        yield url


def page_url(ui_url: str, page: str) -> str:
    """Where a server has two UIs, only its front page leads to the new one. The server says where that is."""
    import httpx
    from prefect.settings import get_current_settings

    ui_url, settings = ui_url.rstrip("/"), get_current_settings()
    with contextlib.suppress(httpx.HTTPError, OSError, ValueError, AttributeError):
        if not (settings.connected_to_cloud or ui_url.endswith("/v2")):
            verifies = ui_url.startswith("https") and not settings.api.tls_insecure_skip_verify
            trust = verifies and ssl.create_default_context(cafile=settings.api.ssl_cert_file)
            offered = httpx.get(f"{ui_url}/ui-settings", timeout=5, verify=trust).json()
            if offered.get("default_ui") != "v1" and offered.get("v2_base_url").endswith("/v2"):
                return f"{ui_url}/v2/{page}"
    return f"{ui_url}/{page}"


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


def _bypass_proxy(url: str) -> None:
    """Prefect's client would send even loopback requests to HTTP_PROXY, and only the environment can tell it not to."""
    address, proxies = urlsplit(url).netloc, urllib.request.getproxies()
    if proxies.keys() - {"no"} and not urllib.request.proxy_bypass(address):
        os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), address]))


def _start_embedded() -> tuple[str, ProcessTree]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = python_calling("blocks.prefect.serving", "serve", listener.fileno())
        # A first start migrates the database, and must not be cut short.
        process = ProcessTree(
            command, grace=START_SECONDS, pass_fds=[listener.fileno()], env=os.environ | _EMBEDDED_SETTINGS
        )
        return api_url(listener), process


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
                "Start it, or unset PREFECT_API_URL to have Rollflow start one."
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
