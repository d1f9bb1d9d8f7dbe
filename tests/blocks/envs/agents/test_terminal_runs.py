"""Whole runs on the example terminal tasks."""

import json
import subprocess
import sys

import pytest

from rollflow import text_of, thinking_of
from tests.support.agents import EXAMPLES, block

RUN_FILE = EXAMPLES.parents[1] / "run_configs/terminal.toml"
COMMANDS = [
    "mkdir /tmp/w && cd /tmp/w",
    "awk '$2 == \"ERROR\" {print $3}' /app/service.log | sort | uniq -c | sort -nr > counts; seq 100",
    "awk '{print $2, $1}' counts > /app/errors.txt",
]
SUMMARY = "The counts are in ./counts, with the number first."
SAID = [block(COMMANDS[0]), block(COMMANDS[1]), SUMMARY, block(COMMANDS[2]), "Done."]


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1.0), ("nop", 0.0)])
def test_the_oracle_solves_every_example_and_doing_nothing_solves_none(cli, agent, reward):
    figures = cli("eval", RUN_FILE, f"run.agent.name={agent}", "--json").json["envs"]["terminal-tasks"]
    assert (figures["tasks"], figures["errors"], figures["mean_reward"]) == (4, 0, reward)


def test_a_run_finds_its_saved_block_and_scores_code_in_it(rollflow, serve, tmp_path):
    from blocks.prefect.sandbox_blocks import LocalSandboxBlock

    LocalSandboxBlock(memory_mb=100).save("tight", overwrite=True)
    rows = [{"prompt": f"Allocate {size} MB.", "tests": f"assert len(make({size}))"} for size in (10, 200)]
    (tmp_path / "sizes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    url = serve(lambda request: "```python\ndef make(size):\n    return bytearray(size << 20)\n```").url
    settings = ["run.evaluator=code", "run.sandbox.block=tight"]
    figures = rollflow("eval", "sizes.jsonl", "-m", "coder", "-b", url, *settings, "--json").json["envs"]["sizes"]
    assert (figures["correct"], figures["rollouts"], figures["errors"]) == (1, 2, 0)


def teacher(request):
    last, turns = request["messages"][-1]["content"], len(request["messages"]) // 2 - 1
    at = 2 if "Write a summary" in last else turns + (3 if SUMMARY in request["messages"][1]["content"] else 0)
    return {"content": SAID[at], "reasoning_content": f"Thought {at}."}


def test_a_summarised_episode_goes_through_eval_curation_and_training(cli, serve, tiny_model, tmp_path):
    given = cli, serve, tiny_model, tmp_path
    stripped = tokens_trained(*given, keep_reasoning="false", trained=[[0], [1], [2], [3], [4]])
    retained = tokens_trained(*given, keep_reasoning="true", trained=[[0, 1, 2], [3, 4]])
    assert stripped == retained > 0  # However the rows are cut, each turn is trained once.


def tokens_trained(cli, serve, tiny_model, tmp_path, keep_reasoning, trained):
    """`trained` lists the turns that each row must train."""
    args = [f"run.agent.args.keep_reasoning={keep_reasoning}", "run.agent.args.summarize_at_tokens=60"]
    run = cli("eval", RUN_FILE, "-n1", "-m", "teacher", "-b", serve(teacher).url, *args, "--json").json
    assert run["envs"]["terminal-tasks"]["correct"] == 1  # So the shell's directory outlasted the summary.
    cli("dataset", "from-eval", run["run_id"], "--name", "shell", "--output", "rows.jsonl")

    rows = [json.loads(line)["messages"] for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    turns = [[(thinking_of(m), text_of(m)) for m in row if m["trainable"]] for row in rows]
    assert turns == [[(f"Thought {at}.", SAID[at]) for at in row] for row in trained]
    assert not any(thinking_of(m) for row in rows for m in row if not m["trainable"])
    assert [m["role"] for m in rows[-1]] == ["system", "user", "assistant", "user", "assistant"]
    assert text_of(rows[-1][1]).endswith(SUMMARY)

    settings = f'[model]\nname = "{tiny_model}"\n[training]\ntrain_file = "rows.jsonl"\noverlong = "error"\n'
    (tmp_path / "sft.toml").write_text(settings)
    return cli("train", "sft.toml", "--json").json["training"]["trained_tokens"]


@pytest.mark.parametrize(
    ("agent", "status", "said"), [("nop", 3, "ocker"), ("oracle", 3, "ocker"), ("terminal", 2, "no model is named")]
)
def test_a_missing_sandbox_makes_no_agent_need_a_model(cli, monkeypatch, tmp_path, agent, status, said):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.setattr("blocks.sandboxes.docker._SOCKET", str(tmp_path / "absent"))
    settings = (f"run.agent.name={agent}", "run.sandbox.backend=docker")
    assert said in cli("eval", RUN_FILE, *settings, "--dry-run", status=status).err


def test_a_dry_run_imports_no_sdk():
    code = (
        "import sys; from flows.cli.main import run_command;"
        "[run_command([*sys.argv[1:], f'run.sandbox.backend={name}']) for name in ('local', 'docker', 'modal')];"
        "print({'prefect', 'modal', 'docker'} & set(sys.modules))"
    )
    argv = ["eval", RUN_FILE, "--dry-run", "run.agent.name=nop"]
    printed = subprocess.check_output([sys.executable, "-c", code, *argv], text=True)
    assert printed.endswith("set()\n")
