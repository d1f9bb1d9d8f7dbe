"""Reports on runs that have no rollouts, have stopped, or are still going."""

import json
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from blocks.files import locked, write_json, write_json_lines
from blocks.storage.run_folder import RunFolder
from flows.report import follow
from rollflow.records import Outcome
from tests.support.curation import assistant, episode, rollflow_run, user
from tests.support.files import doubler, doubling_tasks, read_lines, write, write_lines
from tests.support.page import Page
from tests.support.waiting import eventually

ENV = 'env=[{id="t.jsonl",evaluator="own:grade"}]'


@pytest.fixture
def train(cli, tiny_model):
    write_lines("t.jsonl", [{"question": f"Is shop {n} open?", "answer": "ok"} for n in range(40)])
    write_lines("rows.jsonl", [{"messages": [user(f"Is bar {n} open?"), assistant("ok")]} for n in range(16)])
    write(
        "own.py",
        """
        from rollflow import Score

        def grade(task, episode):
            return Score(episode.answer == "ok", reason=None if episode.answer == "ok" else "it is <b>not</b> ok")
        """,
    )
    write(
        "run.toml",
        f"""
        model.name = "{tiny_model}"
        run.evaluator_timeout = 0
        training = {{ learning_rate = 1e-2, max_steps = 20 }}
        eval = {{ temperature = 0, max_tokens = 4 }}
        promote.name = "tiny"
        """,
    )
    return lambda *overrides, status=0: cli("train", "run.toml", *overrides, "--json", status=status).json


def test_runs_on_a_training_file_are_reported_and_paired_on_their_held_out_tasks(cli, train):
    weak = train(ENV, "training.train_file=rows.jsonl", "training.max_steps=1", "training.learning_rate=1e-6")
    strong = train(ENV, "training.train_file=rows.jsonl")
    gate = strong["promotion"]
    assert (weak["promotion"]["candidate"], gate["candidate"]) == (0, 1)

    alone = cli("report", "--json").json
    assert (alone["run"], alone["promotion"], alone["training"]) == (strong["run_id"], gate, strong["training"])
    assert (alone["envs"]["t"]["mean_reward"], alone["envs"]["t"]["tasks"]) == (1, gate["tasks"])
    assert "Promoted: tiny version 1" in cli("report", strong["run_id"]).out
    paired = cli("report", weak["run_id"], strong["run_id"], "--html", "--json").json["comparison"]
    assert (paired["delta"], paired["interval"]) == (1, gate["interval"])
    assert Page().headings[0] == "B is better than A"
    assert {flip["pair"] for flip in Page().flips} == {"A to B, held-out", "B gate"}

    cli("report", strong["run_id"], "--html")
    first = Page().html.split("</section>")[0]
    assert Page().headings[0] == "Promoted: tiny version 1"
    assert first.index("<strong>0.000<") < first.index("<strong>1.000<") < first.index('alt="loss by step"')
    cli("report", weak["run_id"], "--html")
    assert f"<td>{gate['tasks']}</td>\n<td>it is &lt;b&gt;not&lt;/b&gt; ok</td>" in Page().html
    assert Page().content(Page().rows[0])["reason"] == "it is <b>not</b> ok"

    # The held-out results must never become training rows.
    assert "no scored rollouts" in cli("dataset", "from-eval", strong["run_id"], "--name", "d", status=3).err


def test_runs_without_an_environment_give_their_training(cli, train):
    short, long = (train("training.train_file=rows.jsonl", f"training.max_steps={n}") for n in (2, 3))
    data = cli("report", short["run_id"], long["run_id"], "--json").json
    assert "comparison" not in data
    for side, summary in ((data, short), (data["other"], long)):
        assert side["curves"] == {"training": read_lines(summary["training"]["curve"])}
        assert f"{summary['training']['final_loss']:.3f}" in cli("report", summary["run_id"]).out
    cli("report", short["run_id"], long["run_id"], "--html")
    assert Page().headings[:2] == ["How A and B differ", "Trained, but not evaluated"]
    assert 'alt="A loss, B loss by step"' in Page().html
    assert "<td>training.max_steps</td>\n<td>2</td>\n<td>3</td>" in Page().html


def test_a_sweep_shows_each_trial_once(cli, train):
    write("run.toml", Path("run.toml").read_text() + '[sweep]\n"training.max_steps" = [1, 20]\n')
    summary = train(ENV, "training.train_file=rows.jsonl")
    assert "winner" in cli("report").out
    cli("report", "--html")
    first, tasks = Page().html.split("</section>")[0], summary["sweep"]["tasks"]
    assert 'alt="trial 1 loss, trial 2 loss by step"' in first and "<td>winner</td>" in first
    assert (Page().sets["trial 1 validation"], Page().sets["trial 2 validation"]) == (tasks, tasks)


def test_reinforcement_learning_that_stopped_keeps_its_curve_and_episodes(cli, train):
    failed = train(
        *(ENV, "training.method=grpo", "training.group_size=2", "training.max_steps=2"),
        *("data.train_batch_size=3", "rollout.max_tokens=2"),
        status=1,
    )
    curve = cli("report", failed["run_id"], "--html", "--json").json["curves"]["training"]
    assert [(point["step"], point["reward"]) for point in curve] == [(1, 0), (2, 0)]
    assert (Page().headings[0], Page().sets) == ("Failed", {"training": 2 * 3 * 2})
    assert "every group was uniform" in cli("report", failed["run_id"]).out


def stored_run(folder, rollouts=(), held_out=(), root=""):
    """Each of `rollouts` and `held_out` maps a task to its reward."""

    def scored(path, rewards):
        rollflow_run(path, [episode(task) for task in rewards])
        write_json_lines(path / "envs/maths/scores.jsonl", (Outcome(t, 0, r, r == 1) for t, r in rewards.items()))

    if held_out:
        scored(folder / root / "gate/candidate", held_out)
    write_json(folder / "run.json", {"format": 1, "id": folder.name, "envs": {}})
    if rollouts:
        scored(folder, rollouts)
    RunFolder(folder).update(name="run", command="train", status="done")
    return folder


def test_whichever_results_share_tasks_are_paired(cli, tmp_path):
    a = stored_run(tmp_path / "a", {"t1": 0.5, "t2": 0.5}, {"h1": 0.0, "h2": 0.0})
    b = stored_run(tmp_path / "b", {"t1": 0.5, "t2": 0.5}, {"h1": 1.0, "h2": 1.0})
    both = cli("report", a, b, "--json").json
    assert (both["comparison"]["delta"], both["held_out_comparison"]["delta"]) == (0, 1)
    for tasks, delta in ((("h1", "h2"), 0.75), (("t1", "t2"), 0.25)):
        evaluated = stored_run(tmp_path / tasks[0], dict.fromkeys(tasks, 0.25))
        assert cli("report", evaluated, b, "--json").json["comparison"]["delta"] == delta
    refusal = cli("report", stored_run(tmp_path / "c", {"x": 1.0}), b, status=2).err
    assert "share no scored task: each has other tasks" in refusal


def test_a_killed_run_shows_its_latest_round_and_the_curve_so_far(cli, tmp_path):
    run = stored_run(tmp_path / "run", held_out={"h": 0.25}, root="rounds/9")
    stored_run(run, held_out={"h": 0.5}, root="rounds/10")
    write(run / "training/curve.jsonl", '{"step": 1, "loss": 2.5}\n{"step": 2, "lo')
    RunFolder(run).update(status="running")
    data = cli("report", run, "--json").json
    assert (data["status"], data["envs"]["maths"]["mean_reward"]) == ("killed", 0.5)
    assert data["curves"] == {"training": [{"step": 1, "loss": 2.5}]}
    RunFolder(run).update(lines={"rounds/10/gate/candidate/envs/maths/scores.jsonl": 2})
    assert "is cut short" in cli("report", run, status=2).err


def test_an_earlier_rounds_promotion_is_not_hidden_by_the_last(cli, tmp_path):
    run = stored_run(tmp_path / "run", held_out={"h": 1.0})
    rounds = [{"promoted": True, "name": "m", "version": 4}, {"promoted": False, "reason": "No gain."}]
    write_json(run / "summary.json", {"rounds": rounds, "promotion": rounds[-1]})
    cli("report", run, "--html")
    assert Page().headings[0] == "Promoted in round 1, not in the last: m version 4"
    assert "version 4" in cli("report", run).out


def test_held_out_tasks_that_were_trained_on_are_pointed_out(cli, tmp_path):
    run = stored_run(tmp_path / "run", held_out={"h": 1.0})
    write_json(run / "summary.json", {"promotion": {"promoted": False, "trained_on": 1}})
    assert "include 1 task that a model at the gate was trained on" in cli("report", run, "--json").json["notices"][0]


def test_a_run_records_its_progress_as_it_goes(cli, serve, monkeypatch):
    monkeypatch.setattr("flows.engine.progress._SECONDS_BETWEEN_WRITES", 0.02)
    seen, turn = [], threading.Lock()

    def after_two():
        progress = RunFolder.all()[0].progress()
        return [(bar["done"], bar["total"]) for bar in progress.get("bars", ())] == [(2, 3)] and progress

    def reply(request):
        with turn:
            seen.append(len(seen) == 2 and eventually(after_two, "two rollouts are counted", 60))
        return doubler(request)

    write_lines("t.jsonl", doubling_tasks(3))
    cli("eval", "t.jsonl", "-m", "m", "-b", serve(reply).url, "-c1")
    assert seen[2]["stages"] == [
        ["resolve", "done"],
        ["dataset t", "done"],
        ["rollout t", "running"],
        ["score t", "waiting"],
    ]


@pytest.mark.parametrize(
    ("ending", "heading", "status"),
    [("done", "Results of m", 0), ("dies", "Killed before it ended", 0), ("Ctrl-C", "Running", 130)],
)
def test_following_ends_with_a_page_that_stands_alone(cli, tmp_path, monkeypatch, ending, heading, status):
    run, alive, looks = RunFolder(stored_run(tmp_path / "run")), ExitStack(), []
    run.update(status="running")

    def score():
        shutil.copytree(stored_run(tmp_path / "scored", {"a": 1.0}) / "envs", run.path / "envs")
        run.update(envs={"maths": {"model": "m"}}, lines={"envs/maths/scores.jsonl": 1})

    def end():
        if ending == "Ctrl-C":
            raise KeyboardInterrupt
        alive.close()

    steps = [
        lambda: alive.enter_context(locked(run.liveness_lock)),  # Until now it has looked killed.
        lambda: write(run.path / "training/curve.jsonl", '{"step": 1, "loss": 2.5}\n'),
        score,
        end,
        lambda: ending == "done" and run.update(status="done"),
    ]

    def sleep(_):
        if Path("report.html").exists():
            update = json.loads(Path("report.html.live.js").read_text().partition("=")[2].rstrip(";\n"))
            looks.append(("loss by step" in update["overview"], len(Page().rows)))
        clock.now += 2
        if steps:
            steps.pop(0)()

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(follow, "time", clock)
    with alive:
        cli("report", run.path, "--follow", status=status)
    assert looks[:3] == [(False, 0), (True, 0), (True, 1)]
    assert Page().headings[0] == heading
    assert "strict-dynamic" not in Page().html and not Path("report.html.live.js").exists()
