"""`rollflow up` and `rollflow down`."""

import argparse
import os
import socket
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from blocks.files import locked, rollflow_home
from blocks.prefect import NO_TRACKING
from blocks.prefect.daemons import Daemons
from blocks.prefect.resident import dismiss_resident_servers
from blocks.prefect.server import configured_url, using_server
from blocks.prefect.serving import START_SECONDS, answers, starting_alone
from flows.cli.result import Result
from flows.cli.terminal import say
from rollflow.config.values import as_name
from rollflow.errors import BadInput, Outage

SERVER = "server"
RESIDENT = "background server"
POOLS = ("cpu", "gpu")
_DEFAULT_PORT = 4200
_PREFECT = (sys.executable, "-P", "-m", "prefect")


def up(arguments: argparse.Namespace) -> Result:
    """Starts only what is not running. If something fails to start, it ends what it started."""
    with locked(rollflow_home() / "up" / "lock"):
        daemons = Daemons()
        before = set(daemons.running())
        try:
            url = _server(daemons, arguments.port)
            with using_server(url) as ui_url:
                pools = () if arguments.no_workers else arguments.pool or POOLS
                deployments = _register_and_start_workers(daemons, url, pools)
        except BaseException:
            _stop(daemons, [name for name in daemons.running() if name not in before])
            raise
    running = daemons.running()
    workers = [record["pool"] for record in running.values() if "pool" in record]
    data = {"api_url": url, "ui_url": ui_url, "workers": workers, "deployments": deployments}
    data |= {"processes": {name: record["pid"] for name, record in running.items()}, "logs": str(daemons.folder)}

    def show() -> None:
        say(f"Prefect is at {ui_url}, with workers for: {', '.join(workers) or 'no pool'}.", "bold")
        say(f"Logs are in {daemons.folder}. `rollflow down` ends what this started. Next:\n")
        say(f"  export PREFECT_API_URL={url}\n  prefect deployment run rollflow-train/train -p run_file=run.toml")

    return Result(data, show)


def down(_: argparse.Namespace) -> Result:
    with locked(rollflow_home() / "up" / "lock"):
        daemons = Daemons()
        names = list(daemons.running())
        _stop(daemons, list(daemons.records))  # A worker that was killed may have left runs behind.
    stopped, in_use = dismiss_resident_servers()
    names += [RESIDENT] * stopped
    said = [f"Stopped: {', '.join(names)}."] if names else []
    if in_use:
        said.append(f"A run is using the {RESIDENT}, which will end when that run does.")
    data = {"stopped": names, "in_use": [RESIDENT] * in_use}
    return Result(data, lambda: say(" ".join(said) or "Nothing that Rollflow started is running."))


def own_server_url() -> str | None:
    return Daemons().running().get(SERVER, {}).get("url")


def _server(daemons: Daemons, port: int | None) -> str:
    if own := own_server_url():
        if port not in (None, 0, urlsplit(own).port):
            raise BadInput(f"The server is already up at {own}. Run `rollflow down` first.")
        return own
    if port is None and (url := configured_url()):
        # After `down`, the variable still names the server that `up` is now asked to start again.
        if urlsplit(url).hostname not in ("127.0.0.1", "localhost") or answers(url):
            return url
        port = urlsplit(url).port
    try:
        with socket.create_server(("127.0.0.1", _DEFAULT_PORT if port is None else port)) as probe:
            port = probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise BadInput(
            f"Port {port or _DEFAULT_PORT} cannot be used ({error}). Pick another with --port, or set "
            "PREFECT_API_URL if a Prefect server is there."
        ) from None
    url = f"http://127.0.0.1:{port}/api"
    command = [*_PREFECT, "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    with starting_alone():
        daemons.start(SERVER, command, _variables(url), url=url)
        _wait(daemons, SERVER, lambda: answers(url))
    return url


def _register_and_start_workers(daemons: Daemons, url: str, pools: tuple[str, ...] | list[str]) -> list[str]:
    from blocks.prefect.registration import create_process_pool, online_workers, register_standard

    for pool in dict.fromkeys((*POOLS, *pools)):
        create_process_pool(pool)
    names = {f"worker-{as_name(pool)}": pool for pool in pools}
    for name, pool in names.items():
        if name not in daemons.running():
            worker = f"{socket.gethostname()}-{as_name(pool)}-{uuid.uuid4().hex[:4]}"
            command = [*_PREFECT, "worker", "start", f"--pool={pool}", f"--name={worker}", "--install-policy=never"]
            # Runs on `cpu` mostly wait for their children; a stage elsewhere wants the machine to itself.
            limit = [] if pool == "cpu" else ["--limit=1"]
            daemons.start(name, [*command, *limit], _variables(url), pool=pool, worker=worker)
    deployments = register_standard(Path.cwd() if "cpu" in pools else None)
    for name, pool in names.items():
        worker = daemons.running().get(name, {}).get("worker")
        _wait(daemons, name, lambda worker=worker, pool=pool: worker in online_workers(pool))
    return deployments


def _variables(url: str) -> dict[str, str]:
    defaults = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_HEARTBEAT_SECONDS": "10"}
    # Otherwise the server writes its pages into site-packages, which may be read-only or another server's.
    defaults["PREFECT_UI_STATIC_DIRECTORY"] = str(rollflow_home() / "up" / "ui")
    defaults["PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT"] = "false"
    # The pools' command is `python`, which must be the one that has Rollflow.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    fixed = {"PREFECT_API_URL": url, "ROLLFLOW_HOME": str(rollflow_home()), "PATH": path}
    if home := os.environ.get("PREFECT_HOME"):
        fixed["PREFECT_HOME"] = str(Path(home).expanduser().absolute())
    return defaults | dict(os.environ) | NO_TRACKING | fixed


def _wait(daemons: Daemons, name: str, is_ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while name in daemons.running() and time.monotonic() < deadline:
        if is_ready():
            return
        time.sleep(0.2)
    raise Outage(f"The {name} did not start: {daemons.last_words(name)} Its log is {daemons.log(name)}.")


def _stop(daemons: Daemons, names: list[str]) -> None:
    """The server goes last, so that it records how the runs ended."""
    daemons.stop([name for name in names if name != SERVER])
    daemons.stop([name for name in names if name == SERVER])
