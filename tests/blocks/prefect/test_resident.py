"""The server that stays between commands."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from blocks.files import is_locked, locked, write_json
from blocks.prefect import resident
from blocks.prefect.serving import IN_USE, LEASE, _is_unwanted
from rollflow.errors import BadInput
from tests.support.files import doubler, doubling_tasks, write_lines
from tests.support.prefect_home import with_migrated_database
from tests.support.waiting import eventually


@pytest.fixture
def ends(tmp_path, home):
    """Whether a server with a minute's lease would end now."""
    write_json(tmp_path / LEASE, {"home": home, "idle_seconds": 60})
    with (tmp_path / IN_USE).open("w") as lock:
        yield lambda has_clients=False: _is_unwanted(tmp_path, lock.fileno(), has_clients)


def test_idle_time_counts_from_the_end_of_the_last_run(ends, tmp_path):
    with locked(tmp_path / IN_USE, shared=True):
        os.utime(tmp_path / LEASE, (0, 0))
        assert not ends()
    assert not ends() and not is_locked(tmp_path / IN_USE)
    os.utime(tmp_path / LEASE, (0, 0))
    assert not ends(has_clients=True)
    assert ends() and is_locked(tmp_path / IN_USE), "the next run must not take a server that is ending"


@pytest.mark.parametrize("gone", ["Rollflow's home", "Prefect's home", "Prefect's home, and made again"])
def test_it_ends_without_its_home_but_not_under_a_run(ends, tmp_path, home, gone):
    with locked(tmp_path / IN_USE, shared=True):
        shutil.rmtree(home if gone == "Rollflow's home" else tmp_path)
        if gone.endswith("again"):
            write_json(tmp_path / LEASE, {"home": home, "idle_seconds": 60})
            (tmp_path / IN_USE).touch()
        assert not ends()
    assert ends()


def test_another_prefect_or_database_gets_another_server(monkeypatch):
    from prefect.settings import temporary_settings

    first = resident._Resident().folder
    monkeypatch.setenv("OPENAI_API_KEY", "sk-changes-nothing")
    assert resident._Resident().folder == first
    with temporary_settings({"server.database.connection_url": "sqlite+aiosqlite:////elsewhere.db"}):
        assert resident._Resident().folder != first
    monkeypatch.setattr("prefect.__version__", "3.99.0")
    assert resident._Resident().folder != first


def test_a_dying_servers_port_is_waited_for_and_a_strangers_is_not_taken():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        _, port = address = holder.getsockname()
        with resident._listen(port, patience=0) as other:
            assert other.getsockname() != address
        threading.Timer(0.2, holder.close).start()
        with resident._listen(port, patience=60) as same:
            assert same.getsockname() == address


@pytest.mark.parametrize("value", ["off", "-1", "nan", "inf"])
def test_a_wrong_idle_time_is_refused(monkeypatch, value):
    monkeypatch.setenv(resident.VARIABLE, value)
    with pytest.raises(BadInput, match=f"{resident.VARIABLE} is '{value}'"):
        resident.idle_seconds()


@pytest.mark.cluster
def test_commands_share_one_server_which_outlives_a_kill_and_ends_when_told(cli, serve, tmp_path, monkeypatch):
    asked, go_on = threading.Event(), threading.Event()
    endpoint = serve(
        lambda request: (request["model"] != "slow" or asked.set() or go_on.wait(300)) and doubler(request)
    )
    write_lines("t.jsonl", doubling_tasks(2))
    (prefect := tmp_path / "prefect").mkdir()
    monkeypatch.setenv("PREFECT_HOME", str(with_migrated_database(prefect)))
    variables = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    variables |= {resident.VARIABLE: "120", "TEACHER_KEY": "sk-kept-out", "PREFECT_API_KEY": "sk-kept-out"}
    # A proxy that must not be used for the server.
    variables |= {"http_proxy": serve(doubler).url.removesuffix("/v1"), "no_proxy": urlsplit(endpoint.url).netloc}

    def start(model):
        command = [Path(sys.executable).with_name("rollflow"), "eval", "t.jsonl", "-m", model, "-b", endpoint.url]
        return subprocess.Popen([*command, "--json"], env=variables, stdout=-1, stderr=-1, text=True)

    def server():
        (record,) = prefect.rglob("processes.json")
        return json.loads(record.read_text())["processes"].get("server", {})

    quick, slow = start("quick"), start("slow")
    try:
        out, quick_said = quick.communicate()
        assert quick.returncode == 0, quick_said
        run, api, first = json.loads(out)["prefect"], server()["url"], psutil.Process(server()["pid"])
        assert "sk-kept-out" not in str(first.environ())
        assert {held.laddr.ip for held in first.net_connections() if held.status == "LISTEN"} == {"127.0.0.1"}
        assert run["url"] == f"{api.removesuffix('/api')}/v2/runs/flow-run/{run['flow_run_id']}"
        with httpx.Client(trust_env=False, timeout=60) as client:
            assert '"/v2/assets/' in client.get(run["url"], headers={"Accept": "text/html"}).text
            foreign = client.get(f"{api}/health", headers={"Origin": "http://other.invalid"})
            assert "access-control-allow-origin" not in foreign.headers
            done = {
                "flow_runs": {"id": {"any_": [run["flow_run_id"]]}},
                "task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}},
            }
            eventually(lambda: client.post(f"{api}/task_runs/count", json=done).json() == 4, "its tasks are recorded")

        assert asked.wait(300)
        first.kill()
        eventually(lambda: server().get("pid") != first.pid and "database" in server(), "the run starts it again")
        assert server()["url"] == api
        assert cli("down", "--json").json == {"stopped": [], "in_use": ["background server"]}
        second = psutil.Process(server()["pid"])
        go_on.set()
        out, slow_said = slow.communicate()
        assert slow.returncode == 0 and json.loads(out)["envs"]["t"]["correct"] == 2, slow_said
        assert (quick_said + slow_said).count(f"Starting a Prefect server at {api.removesuffix('/api')},") == 2
        eventually(lambda: not second.is_running() or second.status() == "zombie", "it ends after the run", 60)
    finally:
        go_on.set()
        for command in (quick, slow):
            command.kill()
            command.wait()
        cli("down")
