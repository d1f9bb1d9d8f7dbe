import json

import pytest

from blocks.envs.catalog.voice_commands import open_voice_commands
from rollflow import Episode
from tests.support.files import ROOT, read_lines, write, write_lines


@pytest.fixture
def train(cli, tiny_model):
    write_lines("chats.jsonl", [{"prompt": f"Chat {n}", "completion": "ok"} for n in range(8)])
    write_lines("t.jsonl", [{"question": f"Task {n}", "answer": "ok"} for n in range(60)])
    write(
        "run.toml",
        f"""
        model = {{ name = "{tiny_model}", lora_rank = 0 }}
        sft = {{ train_file = "chats.jsonl", learning_rate = 1e-2, max_steps = 15 }}
        env = [{{ id = "t.jsonl", evaluator = "exact", num_examples = 6 }}]
        rollout = {{ max_tokens = 4, temperature = 0 }}
        training = {{ learning_rate = 1e-4, max_steps = 1 }}
        eval.temperature = 0
        """,
    )
    return lambda *argv, status=0: cli("train", "run.toml", "--json", *argv, status=status)


def test_the_warmed_model_rolls_out_and_is_trained_further(train, tiny_model):
    planned = train("--dry-run").json
    assert planned["envs"][0]["rollouts_to_buy"] > 6 and not planned["notices"]
    summary = train().json
    assert (summary["envs"]["t"]["model"], summary["envs"]["t"]["correct"]) == (f"{tiny_model} after SFT", 6)
    assert (summary["sft"]["steps"], summary["training"]["steps"], summary["curation"]["rows"]) == (15, 1, 6)
    # One small step from the base model could not do this, and the gate compares with the base model.
    assert (summary["promotion"]["baseline"], summary["promotion"]["candidate"]) == (0, 1)
    assert train("--dry-run").json["envs"][0]["rollouts_to_buy"] == 0
    assert train("--dry-run", "sft.max_steps=16").json["envs"][0]["rollouts_to_buy"] > 6
    later = train("training.learning_rate=2e-4").json["stages"]
    assert [stage["cached"] for stage in later if stage["name"] in ("train", "rollout")] == [True, True, False]


def test_the_file_also_starts_reinforcement_learning(train):
    planned = train("--dry-run", "training.method=grpo", "rollout.temperature=1").json
    assert [stage["name"] for stage in planned["stages"]] == [
        "resolve",
        "dataset",
        "dataset",
        "train",
        "train",
        "promote",
    ]
    assert "Keep the first" in train("training.train_file=chats.jsonl", status=2).err


def test_the_demo_is_tested_on_values_that_it_never_trains_on():
    source = open_voice_commands({})
    tasks = {split: list(source.tasks(split)) for split in source.splits}
    examples = {(row["prompt"], row["completion"]) for row in read_lines(ROOT / "run_configs/demo-examples.jsonl")}
    assert examples <= {(task.instruction, task.answer) for task in tasks["train"]}
    train, test = ({pair for task in side for pair in json.loads(task.answer).items()} for side in tasks.values())
    assert {name for name, _ in train & test} == {"tool"}
    task = tasks["test"][0]
    replies = (task.answer, f"Sure! {task.answer}", tasks["test"][5].answer)
    assert [source.evaluator.evaluate(task, Episode("t", artifacts={"answer": r})).reward for r in replies] == [1, 0, 0]
