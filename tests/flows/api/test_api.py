import asyncio
import os
import signal
import sys
import threading
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest

import rollflow
from tests.support.files import doubler, doubling_tasks, write, write_lines

TASKS = doubling_tasks(4)


def test_a_call_gives_what_the_command_gives_and_shares_its_cache(cli, endpoint):
    write_lines("t.jsonl", TASKS)
    write("base.toml", f"eval = {{ model = 'm', base_url = '{endpoint.url}', attempts = 2 }}")
    write("run.toml", "extends = 'base.toml'\nenv = ['t.jsonl']")
    printed = cli("eval", "run.toml", "--json").json
    figures = {key: value for key, value in printed["envs"]["t"].items() if key != "reused"}
    for run in (
        rollflow.evaluate(Path("run.toml")),
        rollflow.evaluate({"extends": "base.toml", "env": [{"id": "t.jsonl"}]}),
        rollflow.evaluate(["t.jsonl"], {"eval.attempts": np.int64(2)}, model="m", base_url=endpoint.url),
    ):
        assert figures.items() <= run.summary["envs"]["t"].items()
    assert len(endpoint.requests) == 8

    loaded = rollflow.load_run(printed["run_id"])
    assert loaded.summary == printed
    scores = loaded.scores()
    assert scores.select("prompt", "attempt", "reply", "answer", "is_correct").row(3) == (
        "Double 1.",
        1,
        "-1",
        "2",
        False,
    )
    assert [episode.answer for episode in loaded.episodes()] == scores["reply"].to_list()


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pl.DataFrame,
        datasets.Dataset.from_list,
        iter,
        lambda rows: datasets.DatasetDict(
            train=datasets.Dataset.from_list(rows[:1]), test=datasets.Dataset.from_list(rows)
        ),
        lambda rows: [rollflow.Task(row["question"], row["answer"]) for row in rows],
        lambda rows: rollflow.Environment(tasks=rows, evaluator=lambda task, episode: episode.answer != "-1"),
    ],
)
def test_data_in_memory_serves_as_tasks(evaluate, convert):
    scores = evaluate(convert(TASKS)).scores()
    assert scores.select("answer", "reward").rows() == [("0", 1), ("2", 0), ("4", 1), ("6", 0)]


def test_equal_data_is_the_same_setting_and_leaves_no_copy(evaluate, home):
    runs = [evaluate(data) for data in (TASKS, pl.DataFrame(TASKS), TASKS[:3])]
    first, second, third = ((run.path / "config.json").read_text() for run in runs)
    assert first == second != third
    assert not (home / "given").exists()


def test_an_override_keeps_its_value(evaluate, endpoint):
    text = "# \"a\" 'b' \\ \n\x7f\u2028 é 😀"
    evaluate(TASKS[:1], {"env.data.args.system_prompt": text, "eval.sampling_args": {"stop": [text], "top_p": 1e-05}})
    (request,) = endpoint.requests
    assert (request["messages"][0]["content"], request["stop"], request["top_p"]) == (text, [text], 1e-5)


def test_two_runs_are_paired_and_shown_as_text(evaluate, endpoint, cli):
    tasks = [task | {"question": f"<img src=x> \x1b[31m {task['question']}"} for task in TASKS]
    endpoint.script = lambda _: "0"
    first = evaluate(tasks, model="<script>")
    endpoint.script = lambda request: str(2 * int(request["messages"][-1]["content"][-2]))
    second = evaluate(tasks)
    comparison = first.compare(second)
    assert (comparison.summary["tasks"], comparison.summary["delta"]) == (4, 0.75)
    assert comparison.summary["delta"] == cli("report", first.id, second.id, "--json").json["comparison"]["delta"]
    assert "+0.750" in repr(comparison) and "1/4" in repr(first) and "\x1b" not in repr(comparison)
    page = first._repr_html_() + comparison._repr_html_()
    assert "&lt;script&gt;" in page and "&lt;img" in page and "<table" in page
    assert "<script" not in page and "<img" not in page


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e({"env": ["sums"], "evall": {}}), rollflow.BadInput, "unknown key evall. Did you mean 'eval'"),
        (lambda e: e("absent.jsonl"), rollflow.Missing, "absent.jsonl does not exist"),
        (lambda e: e([{"a": 1, "b": 2}]), rollflow.BadInput, " data.jsonl, line 1: no column looks like the prompt"),
        (lambda e: e([]), rollflow.BadInput, "has no rows"),
        (lambda e: e(object()), rollflow.BadInput, "Give a list of dicts"),
        (lambda e: e(TASKS, ["seed=1"]), rollflow.BadInput, "overrides must be a dict"),
        (lambda e: e(TASKS, refresh="scores"), rollflow.BadInput, "Did you mean 'score'"),
        (lambda e: e(TASKS, env_args={"f": len}), rollflow.BadInput, "args.f cannot be"),
        (lambda e: e(TASKS, evaluator=lambda task, episode: sys.exit(3)), rollflow.StageFailed, "SystemExit"),
        (lambda e: e(TASKS, evaluator=lambda task, episode: e(TASKS)), rollflow.RollflowError, "inside another"),
        (lambda _: rollflow.train(TASKS), rollflow.BadInput, "a run file or a dict"),
        (lambda _: rollflow.load_run("absent"), rollflow.Missing, "There is no run 'absent'"),
    ],
)
def test_a_failure_is_one_of_rollflows_errors(evaluate, call, error, message):
    with pytest.raises(error, match=message):
        call(evaluate)


def test_it_runs_inside_a_loop_and_leaves_the_process_as_it_was(evaluate, monkeypatch):
    monkeypatch.setenv("KEPT", "before")
    write("own.py", "import os\ndef grade(task, episode): return os.environ['KEPT'] + os.environ['NEW'] == 'ab'")

    def state():
        return dict(os.environ), Path.cwd(), list(sys.path), signal.getsignal(signal.SIGINT), "own" in sys.modules

    async def cell():
        overrides = {"run.env": {"KEPT": "a", "NEW": "b"}, "run.evaluator_timeout": 0}
        return evaluate(TASKS, overrides, evaluator="own:grade")

    before = state()
    assert asyncio.run(cell()).scores()["reward"].sum() == 4
    assert state() == before


def test_an_interrupted_call_continues_from_its_finished_work(evaluate, endpoint, home):
    def script(request):
        if len(endpoint.requests) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            endpoint.closed.wait()
        return doubler(request)

    endpoint.script = script
    with pytest.raises(KeyboardInterrupt):
        evaluate(TASKS, concurrency=1)
    assert rollflow.load_run(*(home / "runs").iterdir()).summary["status"] == "interrupted"
    assert evaluate(TASKS).scores()["reward"].sum() == 4
    assert len(endpoint.requests) == 5
