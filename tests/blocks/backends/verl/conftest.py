import json
import shlex
import sys

import pytest

from tests.support.files import ROOT, read_lines, write, write_lines

PLUGINS = """
import os
from rollflow import text_of

def is_a(task, episode):
    letter = text_of(episode.replies[-1])
    if letter and letter in os.environ.get("RAISES_ON", ""):
        raise ValueError("the grader is down")
    return float(letter == "a")

def by_attempt(task, episode):
    if episode.attempt == 3:
        raise ValueError("the grader is down")
    return episode.attempt % 2 if "left" in task.instruction else 1

def nothing(task, episode):
    return 0
"""


class Project:
    """A run file whose verl is a program in tests/support."""

    def __init__(self, folder, model, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        monkeypatch.setenv("STAND_IN_FOLDER", str(folder))
        self.use("verl_stand_in.py")
        write(folder / "plugins.py", PLUGINS)
        for name in ("left", "right"):
            write_lines(folder / f"{name}.jsonl", [{"question": f"{name} {n}", "answer": "a"} for n in range(16)])
        turns = [{"role": role, "content": role[0]} for role in ("user", "assistant")]
        rows = [{"messages": [{"role": "user", "content": f"row {n}"}, turns[1], *turns * (n % 2)]} for n in range(7)]
        write_lines(folder / "rows.jsonl", rows)
        shared = f'backend = "verl"\nmodel.name = "{model}"\nverl_config.python = "env/python"\n'
        shared += "stages.train.retries = 0\n"
        write(folder / "sft.toml", f'{shared}data.train_batch_size = 3\ntraining.train_file = "rows.jsonl"')
        write(
            folder / "rl.toml",
            f"""{shared}
            run.evaluator = "plugins:is_a"
            run.evaluator_timeout = 0  # So that no stage starts a process for it.
            rollout = {{ max_tokens = 4, temperature = 0.7 }}
            data.train_batch_size = 4
            training = {{ method = "grpo", group_size = 4, max_steps = 4 }}
            env = [{{ id = "left.jsonl", weight = 3 }}, {{ id = "right.jsonl", top_p = 0.9 }}]
            """,
        )

    def use(self, program):
        command = shlex.join([sys.executable, "-P", str(ROOT / "tests" / "support" / program)])
        write(self.folder / "env/python", f'#!/bin/sh\nexec {command} "$@"\n').chmod(0o755)

    def script(self, **misbehaviour):
        self._monkeypatch.setenv("STAND_IN", json.dumps(misbehaviour))
        (self.folder / "seen.jsonl").unlink(missing_ok=True)

    def seen(self, kind):
        path = self.folder / "seen.jsonl"
        return [line for line in (read_lines(path) if path.exists() else []) if line["kind"] == kind]


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    return Project(tmp_path, tiny_model, monkeypatch)
