"""The gate as nodes, and the dry run's count of what a run then generates."""

from pathlib import Path

import pytest

from blocks.models.registry import Registry
from tasks.promote.stage import Promote
from tasks.rollout.episode import EpisodeRunner
from tests.support.files import write, write_lines

ENDS_REPLIES = "model.name=promoted:taught"
VARIED = ("rollout.temperature=0.5", "rollout.max_tokens=6")  # Equal rows would find their model in the cache.
RL = ("training.method=grpo", "training.group_size=4", "training.max_steps=3", "data.train_batch_size=2")


@pytest.fixture
def train(cli, tiny_model, serve):
    write_lines("a.jsonl", [{"question": f"Task {n}", "answer": "ok"} for n in range(40)])
    write_lines("b.jsonl", [{"question": f"Other {n}", "answer": "ok"} for n in range(30)])
    write("own.py", "def odd(task, episode):\n    return sum(episode.answer.encode()) % 2")
    common = f"""
        model.name = "{tiny_model}"
        training = {{ learning_rate = 1e-2, max_steps = 20 }}
        eval = {{ temperature = 0, attempts = 2, max_examples = 7 }}
        promote.name = "tiny"
        """
    url = serve(lambda _: "ok").url
    teacher = f'rollout = {{ model = "teacher", base_url = "{url}", max_tokens = 4 }}'
    write("sft.toml", f'{common}{teacher}\nenv = [{{ id = "a.jsonl", evaluator = "exact", num_examples = 8 }}]')
    envs = '[{ id = "a.jsonl", weight = 2.0, num_examples = 5 }, { id = "b.jsonl", num_examples = 3 }]'
    graded = 'run = { evaluator = "own:odd", evaluator_timeout = 0 }'
    write("own.toml", f"{common}rollout.max_tokens = 2\n{graded}\nenv = {envs}")
    return lambda *argv, status=0: cli("train", *argv, "--json", status=status).json


@pytest.fixture
def generated(monkeypatch):
    """The task of each rollout that was really made."""
    seen, play = [], EpisodeRunner.run

    async def counting(self, task, attempt):
        seen.append(task)
        return await play(self, task, attempt)

    monkeypatch.setattr(EpisodeRunner, "run", counting)
    return seen


@pytest.mark.parametrize(
    "argv",
    [
        ("sft.toml",),
        ("own.toml", ENDS_REPLIES, *VARIED, "curate.select=all", "curate.filter=True"),
        ("own.toml", *RL, "training.eval_every=2", "training.eval_before_train=true", "training.val_examples=2"),
    ],
    ids=["teacher", "own rollouts", "rl"],
)
def test_a_dry_run_counts_the_rollouts_of_every_round_and_of_the_gate(train, generated, argv):
    def check(*more):
        generated.clear()
        counts = {env["name"]: env["rollouts_to_buy"] for env in train(*argv, *more, "--dry-run")["envs"]}
        train(*argv, *more)
        made = ["a" if task.instruction.startswith("Task") else "b" for task in generated]
        assert counts == {name: made.count(name) for name in counts}
        return len(made)

    if ENDS_REPLIES in argv:
        train("sft.toml", "promote.name=taught")
    assert check("rounds=2") > 3 * 6 * 2
    assert check("rounds=2") == 0


@pytest.mark.usefixtures("prefect_api")
def test_the_gate_is_tasks_in_prefect_and_part_of_promote_in_the_summary(train):
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    from tests.support.waiting import eventually

    summary = train("sft.toml")
    *_, promote = summary["stages"]
    assert [(stage["name"], stage["side"]) for stage in promote["gate"] if "env" in stage] == [
        *(("rollout", "incumbent"), ("score", "incumbent"), ("rollout", "candidate"), ("score", "candidate"))
    ]
    assert Path(summary["run_dir"], "gate/candidate/envs/a/scores.jsonl").is_file()
    assert summary["envs"]["a"]["model"] == "teacher"
    of_run = FlowRunFilter(id={"any_": [summary["prefect"]["flow_run_id"]]})
    with get_client(sync_client=True) as client:
        wanted = {"gate rollout a incumbent", "gate score a candidate"}
        eventually(lambda: wanted <= {run.name for run in client.read_task_runs(flow_run_filter=of_run)}, "the tasks")


@pytest.mark.usefixtures("prefect_api")
def test_the_gate_is_run_again_when_the_incumbent_changes_under_it(train, monkeypatch):
    rival = train("sft.toml", "promote.name=rival")["promotion"]
    decide = Promote._decide

    def overtaken(self, job):
        if Registry().current("tiny") is None:
            Registry().promote("tiny", Path(rival["path"]), {}, "", None)
        return decide(self, job)

    monkeypatch.setattr(Promote, "_decide", overtaken)
    summary = train("sft.toml", "training.max_steps=21", "stages.promote.retries=0")
    assert [summary["promotion"][key] for key in ("promoted", "incumbent", "delta")] == [False, "promoted:tiny@1", 0]
    assert any("Another run promoted tiny meanwhile" in notice for notice in summary["notices"])
