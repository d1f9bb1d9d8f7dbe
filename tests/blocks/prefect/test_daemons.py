import os

import psutil

from blocks.prefect.daemons import Daemons, _is_alive
from tests.support.waiting import eventually


def test_down_ends_the_runs_of_a_killed_worker_and_no_other_homes(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    ours, theirs = Daemons(), Daemons(tmp_path / "other")
    for daemons in (ours, theirs):
        daemons.start("worker", ["sh", "-c", "sleep 60 & echo $!"], os.environ)
    orphan, other = (psutil.Process(int(eventually(d.log("worker").read_text, "it starts"))) for d in (ours, theirs))
    eventually(lambda: not ours.running(), "the worker is gone")
    cli("down")
    assert (_is_alive(orphan), _is_alive(other)) == (False, True)
    theirs.stop(["worker"])


def test_a_run_that_a_worker_starts_as_it_stops_is_ended_too():
    daemons = Daemons()
    script = "trap 'sleep 60 & echo $!; exit' TERM; echo ready; while :; do sleep 0.1; done 2>/dev/null"
    daemons.start("worker", ["sh", "-c", script], os.environ)
    eventually(daemons.log("worker").read_text, "it starts")
    daemons.stop(["worker"])
    late = int(daemons.log("worker").read_text().split()[-1])
    assert not any(process.pid == late and _is_alive(process) for process in psutil.process_iter())
