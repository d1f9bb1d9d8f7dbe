"""Whole runs, against a stand-in for verl."""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from blocks.backends.local.trainer import LocalTrainer
from blocks.backends.verl.process import run_program
from tests.support.files import ROOT, read_lines, stored_text, write_lines
from tests.support.waiting import eventually


def step_of(checkpoint):
    """The stand-in's adapter holds the step that it was saved at."""
    return next(iter(load_file(Path(checkpoint) / "adapter_model.safetensors").values()))[0, 0].item() * 64


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


def test_reinforcement_learning_reaches_the_gate_and_the_registry(rollflow, project, tiny_model, monkeypatch):
    monkeypatch.setenv("RAISES_ON", "d")
    project.script(best=1)
    tasks = [{"question": f"left {n}" + "!" * 99 * (n < 4), "answer": "a"} for n in range(16)]
    write_lines("left.jsonl", tasks)
    command = ["train", "rl.toml", "--json", "training.eval_every=1", "training.eval_before_train=true"]
    command += ["data.max_prompt_length=60", "promote.min_delta=-2", "run.agent.args.system_prompt=Hi"]
    command += ["run.evaluator_timeout=60"]
    summary = rollflow(*command).json
    training, run = summary["training"], Path(summary["run_dir"])

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    sampled = project.seen("sampled")
    opening, closing = "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
    texts = [(tokenizer.decode(s["prompt"]), s["validates"]) for s in sampled]
    assert all(text.startswith(opening) and text.endswith(closing) and "!" not in text for text, _ in texts)
    trained = {text[len(opening) : -len(closing)] for text, validates in texts if not validates}
    kept_back = [
        json.dumps(task)
        for name in ("held_out", "validation")
        for path in run.rglob(f"{name}.jsonl")
        for task in read_lines(path)
    ]
    assert len(kept_back) > 8 and not [q for q in trained if any(f'"{q}"' in task for task in kept_back)]
    assert any("training tasks are longer than data.max_prompt_length" in notice for notice in summary["notices"])
    asked = {(s["sampling"]["top_p"], s["sampling"]["temperature"]) for s in sampled if not s["validates"]}
    assert asked == {(1.0, 0.7), (0.9, 0.7)}

    groups = project.seen("group")
    assert Counter(group["env"] for group in groups) == {"left": 12, "right": 4}
    for group in groups:  # `d` raised in the evaluator. Left out, it would escape the penalty.
        rewards = {tokenizer.decode(o["response_ids"]): o["reward_score"] for o in group["outputs"]}
        assert rewards == {"a<|im_end|>": 1, "b<|im_end|>": 0, "c<|im_end|>": 0, "d<|im_end|>": 0}
    assert project.seen("stranger") == [{"kind": "stranger", "status": 401}]

    curve = read_lines(training["curve"])
    assert [(p["step"], p["val_reward"], p.get("loss")) for p in curve[:3]] == [(0, 0, None), (1, 1, 1), (2, 0, 0.5)]
    assert (training["errors"], training["trained_tokens"], training["last_reward"]) == (16, 128, 1 / 4)
    assert len(read_lines(run / "training/episodes.jsonl")) == 64
    assert training["best_step"] == 1 == step_of(training["checkpoint"])
    model = AutoPeftModelForCausalLM.from_pretrained(summary["promotion"]["path"])
    assert model.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight[0, 0] == 1 / 64
    assert "verl.trainer.main_ppo" in (run / "training/verl.log").read_text()

    assert rollflow(*command).rerun == set()
    changed = rollflow(*command, "--dry-run", 'verl_config.rl_overrides=["trainer.balance_batch=false"]').json
    assert [stage["cached"] for stage in changed["stages"] if stage["name"] == "train"] == [False]


def test_sft_gets_the_local_trainers_batches(cli, project, tiny_model, monkeypatch):
    local, forward_backward = [], LocalTrainer.forward_backward

    def noting(self, samples):
        local.append([[sample.ids, [int(weight > 0) for weight in sample.weights]] for sample in samples])
        return forward_backward(self, samples)

    monkeypatch.setattr(LocalTrainer, "forward_backward", noting)
    command = ["train", "sft.toml", "--json", "training.epochs=2", "training.val_file=rows.jsonl", "model.lora_rank=0"]
    expected = cli(*command, "backend=local").json["training"]
    training = cli(*command, "verl_config.gpus=2").json["training"]

    batches = [batch["rows"] for batch in project.seen("batch")]
    assert [[row for row in batch if any(row[1])] for batch in batches] == local
    assert {len(batch) for batch in batches} == {4} and [len(batch) for batch in local] == [3, 3, 1] * 2
    assert (training["steps"], training["trained_tokens"]) == (expected["steps"], expected["trained_tokens"])
    # The stand-in's validation loss is the number of rows that it was given.
    assert [point.get("val_loss") for point in read_lines(training["curve"])] == [None, None, 7] * 2
    assert AutoModelForCausalLM.from_pretrained(training["checkpoint"]).model.norm.weight[0] == 1 + 6 / 64


def test_a_failure_is_explained_and_the_run_resumes(cli, project, home, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789abcdef")
    command = [
        "train",
        "rl.toml",
        "--json",
        "training.save_every=1",
        "training.train_file=rows.jsonl",
        "sft.max_steps=1",
    ]
    monkeypatch.setenv("RAISES_ON", "abc")
    failed = cli(*command, status=1)
    assert "12 rollouts of step 1 ended in an error" in failed.err and "the grader is down" in failed.err
    config = project.seen("config")[-1]
    assert step_of(config["actor_rollout_ref.model.lora_adapter_path"]) == 1
    assert not Path(config["trainer.default_local_dir"]).exists()

    monkeypatch.delenv("RAISES_ON")
    project.script(fail_at=3, error="torch.OutOfMemoryError: CUDA out of memory.")
    failed = cli(*command, status=1)
    log = Path(failed.json["run_dir"]) / "training/verl.log"
    assert "CUDA out of memory. Lower training.max_pass_tokens" in failed.err and str(log) in failed.err
    assert "key ***, token ***" in log.read_text() and b"sk-0123456789abcdef" not in stored_text(home)

    # Step 3 was saved but never logged, so it is taken again.
    project.script()
    training = cli(*command).json["training"]
    assert {group["step"] for group in project.seen("group")} == {3, 4}
    assert (training["resumed_from_step"], step_of(training["checkpoint"])) == (2, 4)
    assert [point["step"] for point in read_lines(training["curve"])] == [1, 2, 3, 4]


def test_a_run_with_nothing_to_learn_is_stopped(cli, project):
    project.script(hang_at=11)
    failed = cli("train", "rl.toml", "run.evaluator=plugins:nothing", "training.max_steps=50", status=1)
    assert "For 10 steps every group was uniform" in failed.err
    assert Counter(len(group["outputs"]) for group in project.seen("group")) == {0: 30, 4: 10}


def test_a_loss_that_is_not_finite_fails_the_run(cli, project):
    project.script(loss=None)
    assert "The loss is not finite at step 1" in cli("train", "sft.toml", status=1).err


def test_a_time_out_ends_every_process(cli, project, monkeypatch):
    project.script(hang_at=2)
    # The deadline passes once verl hangs, however slow the machine.
    clock = type("Clock", (), {"monotonic": lambda: time.monotonic() + 1e4 * bool(project.seen("hanging"))})
    monkeypatch.setattr("blocks.job.time", clock)
    failed = cli("train", "sft.toml", "stages.train.timeout=1000", status=1)
    assert "Raise stages.train.timeout" in failed.err
    assert not any(map(is_alive, project.seen("hanging")[0]["pids"]))


LEAVES_A_DAEMON = "setsid sleep 100 & echo $! > pids.tmp; echo $$ >> pids.tmp; mv pids.tmp pids"


def test_what_verl_leaves_behind_is_ended(tmp_path):
    assert asyncio.run(run_program(["/bin/sh", "-c", f"{LEAVES_A_DAEMON}; exit 7"], tmp_path / "log", {})) == 7
    assert not any(map(is_alive, (tmp_path / "pids").read_text().split()))


def test_verl_does_not_outlive_a_killed_run(tmp_path):
    call = f"run_program(['/bin/sh', '-c', '{LEAVES_A_DAEMON}; sleep 100'], Path({str(tmp_path / 'log')!r}), {{}})"
    imports = "import asyncio; from pathlib import Path; from blocks.backends.verl.process import run_program"
    source = f"{imports}; asyncio.run({call})"
    run = subprocess.Popen([sys.executable, "-c", source], cwd=ROOT)
    eventually((tmp_path / "pids").exists, "the program started")
    run.kill()
    run.wait()
    pids = (tmp_path / "pids").read_text().split()
    eventually(lambda: not any(map(is_alive, pids)), "its processes ended", seconds=60)
