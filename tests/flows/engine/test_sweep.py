"""Sweeps, from the run file to the model card."""

import json
from collections import Counter
from pathlib import Path

import pytest

from blocks.data.rows import read_rows
from rollflow import text_of
from rollflow.errors import Outage
from tasks.rollout.episode import EpisodeRunner
from tasks.train.sft.stage import SupervisedTraining
from tests.support.files import read_lines, write, write_lines

RATE = "training.learning_rate"
OWN = ("rollout.model=null", "rollout.base_url=null")


def rows(numbers, reply="ok"):
    return [{"prompt": f"Task {n}", "completion": reply} for n in numbers]


@pytest.fixture
def teacher(serve):
    return serve(lambda _: "ok")


@pytest.fixture
def train(cli, tiny_model, teacher):
    """Only the rate 1e-2 teaches the model to say "ok"."""
    write_lines("t.jsonl", [{"question": f"Task {n}", "answer": "ok"} for n in range(60)])
    write(
        "run.toml",
        f"""
        model.name = "{tiny_model}"
        env = [{{ id = "t.jsonl", evaluator = "exact" }}]
        rollout = {{ model = "teacher", base_url = "{teacher.url}", max_tokens = 4 }}
        training.max_steps = 20
        eval.temperature = 0
        [sweep]
        "training.learning_rate" = [1e-6, 1e-2, 1e-5]
        """,
    )
    return lambda *argv, status=0: cli("train", "run.toml", *argv, "--json", status=status).json


@pytest.fixture
def generated(monkeypatch):
    """The question of each rollout that was really made."""
    seen, play = [], EpisodeRunner.run

    async def counting(self, task, attempt):
        seen.append(task.instruction)
        return await play(self, task, attempt)

    monkeypatch.setattr(EpisodeRunner, "run", counting)
    return seen


def asked(summary, name, env="t"):
    return {task["instruction"] for task in read_lines(Path(summary["run_dir"], "envs", env, f"{name}.jsonl"))}


def ran(summary, name):
    return [stage.get("trial") for stage in summary["stages"] if stage["name"] == name and not stage["cached"]]


def test_three_rates_generate_their_rollouts_once_and_use_the_held_out_tasks_once(train, cli, teacher, generated):
    planned = train("--dry-run")
    assert [trial["values"][RATE] for trial in planned["sweep"]["trials"]] == [1e-6, 1e-2, 1e-5]
    summary = train()
    training, validation, held_out = (asked(summary, name) for name in ("tasks", "validation", "held_out"))
    assert len(training | validation | held_out) == len(training) + len(validation) + len(held_out) == 60
    # The teacher once; each trial; the incumbent and the winner.
    assert Counter(generated) == dict.fromkeys(training, 1) | dict.fromkeys(validation, 3) | dict.fromkeys(held_out, 2)
    assert (len(teacher.requests), planned["envs"][0]["rollouts_to_buy"]) == (len(training), len(generated))
    assert [ran(summary, name) for name in ("rollout", "curate", "train")] == [[None], [None], [1, 2, 3]]

    sweep, promotion = summary["sweep"], summary["promotion"]
    assert ([trial["score"] for trial in sweep["trials"]], sweep["tasks"]) == ([0, 1, 0], len(validation))
    assert (sweep["winner"]["values"], sweep["winner"]["checkpoint"]) == (
        {RATE: 1e-2},
        summary["training"]["checkpoint"],
    )
    assert [promotion[key] for key in ("version", "tries", "tasks", "delta")] == [1, 1, len(held_out), 1]
    curves = (Path(summary["run_dir"], folder, "training/curve.jsonl").read_text() for folder in ("", "trials/2"))
    assert len(set(curves)) == 1
    assert (
        json.loads(Path(promotion["path"], "lineage.json").read_text())["config"]["training"]["learning_rate"] == 1e-2
    )
    (artifact,) = Path(summary["run_dir"]).glob("artifacts/*-sweep.md")
    for page in (artifact, Path(promotion["path"], "README.md")):
        assert any(line.startswith("| 2 | 0.01 |") and "winner" in line for line in page.read_text().splitlines())

    generated.clear()
    shown = cli("train", "run.toml").out
    assert "every stage" in shown and "Trial 2 leads trial 1 by 1.000" in shown
    more = train(f"sweep.{RATE}=2e-6,1e-6,1e-2,1e-5")
    assert (ran(more, "train"), Counter(generated)) == ([1], dict.fromkeys(validation, 1))
    assert [more["promotion"][key] for key in ("version", "tries")] == [1, 1]

    # Without the sweep, the held-out tasks are the same, and the validation tasks are trained on.
    plain = train(f"{RATE}=1e-2", "training.max_steps=1")
    assert "sweep" not in plain and any("is not swept" in notice for notice in plain["notices"])
    assert (asked(plain, "held_out"), asked(plain, "tasks")) == (held_out, training | validation)


def test_no_later_gate_counts_the_validation_tasks_as_unseen(train):
    write_lines("rows.jsonl", rows(range(100, 120)))
    settings = ("training.train_file=rows.jsonl", *OWN)
    before = train(*settings, f"{RATE}=1e-2", "promote.name=before")
    swept = train(*settings, f"sweep.{RATE}=1e-6,1e-2")
    assert (ran(swept, "train"), before["promotion"]["tasks"], swept["promotion"]["tasks"]) == ([1], 60, 45)
    assert asked(swept, "validation").isdisjoint(asked(swept, "held_out"))
    for rate in (1e-2, 1e-6):  # The loser was looked at too.
        later = train(*settings, f"{RATE}={rate}", "promote.name=later")["promotion"]
        assert (later["tasks"], later["trained_on"]) == (45, 15)
    child = train(*settings, "model.name=promoted:run", "training.max_steps=1", f"sweep.{RATE}=[1e-6]")
    assert [asked(child, name) for name in ("validation", "held_out")] == [
        asked(swept, name) for name in ("validation", "held_out")
    ]


def test_validation_tasks_are_in_no_file_and_no_other_environment_trains_on_them(train):
    write_lines("other.jsonl", [{"question": f"Task {n}", "answer": "ok"} for n in range(30)])
    envs = 'env=[{id="t.jsonl",evaluator="exact"},{id="other.jsonl",evaluator="exact",val="far.jsonl"}]'
    write_lines("far.jsonl", [{"question": "Something else", "answer": "ok"}])
    summary = train(envs, "training.max_steps=1", f"sweep.{RATE}=[1e-6]", "training.val_examples=7")
    trained = {text_of(row.messages[0]) for _, row in read_rows(Path(summary["curation"]["path"]))}
    validation = asked(summary, "validation") | asked(summary, "validation", "other")
    assert validation & (asked(summary, "tasks") | asked(summary, "tasks", "other"))
    assert trained and trained.isdisjoint(validation)

    write_lines("a.jsonl", rows(range(20)))
    write_lines("b.jsonl", rows(range(20, 40)))
    summary = train(*OWN, "training.max_steps=1", f"{RATE}=1e-6", "sweep.training.train_file=a.jsonl,b.jsonl")
    assert asked(summary, "validation") | asked(summary, "held_out") == {f"Task {n}" for n in range(40, 60)}


def test_a_grid_shares_what_its_trials_have_in_common(train, teacher):
    grid = ("sweep.rollout.num_examples=4,8", "sweep.curate.select=best,all", f"sweep.{RATE}=1e-6,1e-5")
    stages = train(*grid, "--dry-run")["stages"]
    assert {name: [s.get("trial") for s in stages if s["name"] == name] for name in ("rollout", "curate", "train")} == {
        "rollout": [1, 3],
        "curate": [1, 2, 3, 4],
        "train": [1, 2, 3, 4, 5, 6, 7, 8],
    }
    summary = train("sweep.rollout.num_examples=4,8", "training.max_steps=1", f"{RATE}=1e-6")
    assert (len(teacher.requests), summary["envs"]["t"]["tasks"], len(asked(summary, "tasks"))) == (8, 4, 4)
    assert "ties with trial 2" in summary["sweep"]["reason"]


def test_a_failed_trial_loses_and_an_outage_picks_nothing(train, monkeypatch):
    summary = train(f"sweep.{RATE}=1e30,1e-2")
    failed, winner = summary["sweep"]["trials"]
    assert "not finite" in failed["error"] and summary["sweep"]["winner"] == winner
    assert (summary["status"], summary["promotion"]["promoted"]) == ("done", True)
    assert "Every trial failed" in train(f"sweep.{RATE}=1e30,1e31", status=1)["failures"][0]

    def unreachable(self, run, renderer):
        raise Outage("The machine is gone.")

    monkeypatch.setattr(SupervisedTraining, "train", unreachable)
    summary = train(f"sweep.{RATE}=1e-2,1e-3", "stages.train.retries=0", status=1)
    assert summary.keys().isdisjoint({"sweep", "promotion"})


def test_replies_that_crash_the_evaluator_lose_and_its_outage_picks_nothing(train):
    write(
        "own.py",
        """
        from rollflow import Outage
        def strict(task, episode):
            return {"ok": 1.0}[episode.answer]
        def unreachable(task, episode):
            if episode.answer != "ok":
                raise Outage("the grader is down")
            return 1.0
        """,
    )
    settings = (f"sweep.{RATE}=1e-6,1e-2", "run.evaluator_timeout=0")
    sweep = train(*settings, "env.t.evaluator=own:strict", "eval.max_error_rate=1", status=None)["sweep"]
    assert [(trial["score"], trial["errors"]) for trial in sweep["trials"]] == [(0, sweep["tasks"]), (1, 0)]
    assert "no winner is picked" in train(*settings, "env.t.evaluator=own:unreachable", status=1)["failures"][0]


def test_reinforcement_learning_shares_its_warm_start_in_every_round(train, generated):
    write("own.py", "def odd(task, episode):\n    return sum(episode.answer.encode()) % 2")
    settings = (
        *(f"{RATE}=1e-3", "sweep.training.method=grpo,rloo", "training.max_steps=1", "training.group_size=4"),
        *("sft.max_steps=1", "data.train_batch_size=2", "training.val_examples=3", "eval.max_examples=3", "rounds=2"),
        *("env.t.evaluator=own:odd", "run.evaluator_timeout=0", "rollout.num_examples=6", "curate.select=all"),
        "curate.filter=True",
    )
    planned = train(*settings, "--dry-run")["envs"][0]["rollouts_to_buy"]
    summary = train(*settings)
    trained = [(stage["round"], stage.get("trial")) for stage in summary["stages"] if stage["name"] == "train"]
    assert trained == [(number, trial) for number in (1, 2) for trial in (None, 1, 2)]
    assert summary["training"]["method"] == summary["sweep"]["winner"]["values"]["training.method"]
    assert (len(summary["rounds"]), planned) == (2, len(generated))
    assert Path(summary["run_dir"], "rounds/1/trials/2/validation/envs/t/scores.jsonl").is_file()


def test_trials_share_a_warm_start_on_examples_and_its_rollouts(train, generated):
    write_lines("a.jsonl", rows(range(100, 108)))
    write_lines("b.jsonl", rows(range(108, 110)))
    settings = (*OWN, "sft={train_file=['a.jsonl','b.jsonl'],learning_rate=1e-2,max_steps=20}", "training.max_steps=1")
    settings += ("rollout.num_examples=5", "rollout.temperature=0", f"sweep.{RATE}=1e-6,1e-5")
    planned, apart = (
        train(*settings, *more, "--dry-run")["envs"][0]["rollouts_to_buy"]
        for more in ((), (f"{RATE}=1e-6", "sweep.sft.train_batch_size=2,4"))
    )
    summary = train(*settings)
    assert [ran(summary, name) for name in ("rollout", "train")] == [[None], [None, 1, 2]]
    assert (planned, apart) == (len(generated), len(generated) + 5)
    assert (len(summary["sft"]["files"]), summary["promotion"]["promoted"]) == (2, True)


def test_without_an_environment_the_validation_loss_picks(train):
    write_lines("rows.jsonl", rows(range(16)))
    write_lines("val.jsonl", rows(range(16, 20)))
    settings = ("env=[]", "training.train_file=rows.jsonl", "training.max_steps=3")
    assert "something to compare its trials on" in train(*settings, status=2)["failures"][0]
    summary = train(*settings, "training.val_file=val.jsonl")
    low, high, middle = (trial["score"] for trial in summary["sweep"]["trials"])
    assert summary["training"]["val_loss"] == high < middle < low


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("sweep.model.name=a,b", "model.name cannot be swept: all trials start from one model"),
        ("sweep.eval.temperature=0,1", "eval.temperature cannot be swept: all trials are compared on the same"),
        ("sweep.env.t.evaluator=exact,math", "env.t.evaluator cannot be swept"),
        ("sweep.env.u.weight=1,2", "with one of these names: t"),
        ("sweep.rounds=1,2", "applies to the run as a whole"),
        ("sweep.training.micro_batch_size=1,2", "does not change the trained weights"),
        ("sweep.training.kl_beta=0.0,0.1", "training.kl_beta has no effect (they are for reinforcement learning)"),
        ("sweep.training.epochs=1,2", "training.max_steps decides"),
        ("sweep.rollout.max_tokens=4,8", "Set eval.max_tokens."),
        ("sweep.training.learning_rat=0.1,0.2", "Did you mean 'learning_rate'?"),
        ("sweep.lora_rank=4,8", "Did you mean 'model.lora_rank'?"),
        ("sweep.training.warmup_steps=2", "must be a list of the values to try"),
        ("sweep.training.warmup_steps=[]", "must be a list of the values to try"),
        ("sweep.training.warmup_steps=1,2,1", "value 3 of sweep.training.warmup_steps repeats"),
        ("sweep.training.warmup_steps=1,many", "training.warmup_steps must be a whole number, not 'many'"),
        ("sweep.curate.filter=solved,nonsense(", "override sweep.curate.filter"),
        (f"sweep.seed={list(range(22))}".replace(" ", ""), "66 trials. The limit is 64."),
        ("sweep.training=[{learning_rate=0.1}]", "which set one key"),
        ("promote.name=x${training.learning_rate}", "promote.name follows a swept key"),
        ("sweep=3", "sweep must be a table"),
        ("sweep.model.lora_rank=4,8 rounds=2", "each round continues the LoRA"),
    ],
)
def test_what_makes_no_sense_is_refused(train, overrides, said):
    assert said in train(*overrides.split(), "--dry-run", status=2)["failures"][0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "[sweep]\ntraining.learning_rate = [0.1, 0.2]\nmodel.lora_rank = [2, 4]"),
        ("a.toml", 'sweep."training.learning_rate" = [0.1, 0.2]\n[sweep.model]\nlora_rank = [2, 4]'),
        ("a.yaml", "sweep:\n  training.learning_rate: [1e-1, 2e-1]\n  model:\n    lora_rank:\n    - 2\n    - 4"),
    ],
)
def test_every_spelling_gives_the_same_grid(train, cli, name, text):
    from tests.support.run_file_schema import validator

    def grid(*overrides):
        planned = cli("train", name, *overrides, "--dry-run", "--json").json.get("sweep", {"trials": []})
        return [tuple(trial["values"].values()) for trial in planned["trials"]]

    write(name, ('extends = "run.toml"\n' if name == "a.toml" else "extends: run.toml\n") + text)
    assert grid() == [(0.1, 2), (0.1, 4), (0.2, 2), (0.2, 4)]
    assert grid("model.lora_rank=16") == grid("sweep.model.lora_rank=null") == [(0.1,), (0.2,)]
    assert grid("sweep=null") == []
    if name == "a.toml":
        import tomllib

        validator().validate(tomllib.loads(text))
