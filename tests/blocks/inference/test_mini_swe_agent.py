"""mini-swe-agent from PyPI, unmodified. The scripted model asks only for the fixed commands below."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from blocks.data.rows import read_rows
from rollflow.messages import text_of
from tests.support.files import ROOT

RELEASE = "2.4.6"
ADAPTER = ROOT / "examples" / "mini_swe_agent.py"
COMMANDS = [
    "expr 6 '*' 7 > answer.txt && wc -l < answer.txt",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat answer.txt",
]


@pytest.fixture
def mini():
    venv = Path.home() / ".cache" / "rollflow-tests" / f"mini-swe-agent-{RELEASE}"
    if not (venv / "ready").exists():
        subprocess.run([find_uv_bin(), "venv", "--clear", "--python", sys.executable, venv], check=True)
        subprocess.run([find_uv_bin(), "pip", "install", "--python", venv, f"mini-swe-agent=={RELEASE}"], check=True)
        (venv / "ready").touch()
    return venv / "bin" / "mini"


def model(request):
    turn = sum(message["role"] == "assistant" for message in request["messages"])
    call = {"name": "bash", "arguments": json.dumps({"command": COMMANDS[turn]})}
    calls = [{"id": f"call_{turn}", "type": "function", "function": call}]
    return {"content": f"Step {turn + 1}.", "tool_calls": calls, "finish_reason": "tool_calls"}


def run_file(folder, url, args):
    (folder / "tasks.jsonl").write_text(json.dumps({"question": "Submit six times seven.", "answer": "42"}))
    agent = f'{{ name = "{ADAPTER}:MiniSweAgent", args = {{ {args} }} }}'
    env = f'[[env]]\nid = "tasks.jsonl"\nevaluator = "exact"\nagent = {agent}\nrollouts_per_example = 1'
    (folder / "run.toml").write_text(f'{env}\n[eval]\nmodel = "teacher"\nbase_url = "{url}"\n')
    return "run.toml"


@pytest.mark.outside
def test_it_solves_a_task_and_its_episode_curates(cli, serve, mini, tmp_path):
    file = run_file(tmp_path, serve(model).url, f'environment = "local", command = "{mini}"')
    summary = cli("eval", file, "--json").json
    assert (summary["envs"]["tasks"]["mean_reward"], summary["envs"]["tasks"]["errors"]) == (1, 0)
    assert not (tmp_path / "answer.txt").exists()

    cli("dataset", "from-eval", summary["run_id"], "--name", "mini", "--output", "rows.jsonl")
    ((_, row),) = read_rows(tmp_path / "rows.jsonl", "cumulative")
    assert [(message["role"], message["trainable"]) for message in row.messages] == [
        ("system", False),
        ("user", False),
        ("assistant", True),
        ("tool", False),
        ("assistant", True),
    ]
    assert json.loads(text_of(row.messages[3])) == {"returncode": 0, "output": "1\n"}
    assert [tool["function"]["name"] for tool in row.tools] == ["bash"]


def test_the_run_file_must_say_where_commands_run(cli, tmp_path):
    url = "http://127.0.0.1:1/v1"  # A dry run calls nothing.
    assert "environment" in cli("eval", run_file(tmp_path, url, "max_turns = 3"), "--dry-run", status=2).err
    absent = run_file(tmp_path, url, 'environment = "docker", command = "no-such-mini"')
    assert "Install mini-swe-agent" in cli("eval", absent, "--dry-run", status=3).err
