"""Writes `release-1.tar.xz` and `surface-1.json` with a released Rollflow.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE:. python -P tests/release/write_home.py

Rollouts are stored under their endpoint's URL and adapters name their base by its path, so both are fixed.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = Path("/tmp/rollflow-release-1")
PORT = 18927
KILLED_AFTER = 5

PLUGINS = """\
from rollflow import Environment, Task


def add(a: int, b: int) -> int:
    "Adds two numbers."
    return a + b


def grade(task, episode):
    return episode.answer == str(task.answer)


async def agent(task, config):
    await config.complete(task.messages)


def environment():
    return Environment(tasks=[Task(f"Double {n}.", 2 * n) for n in range(4)], agent=agent, evaluator=grade)
"""
ENDPOINT = f'model = "teacher", base_url = "http://127.0.0.1:{PORT}/v1"'
RUN_FILES = {
    "eval.toml": f"""\
eval = {{ {ENDPOINT}, attempts = 2, sampling_args = {{ temperature = 1 }} }}
run.env.REGION = "north"

[[env]]
id = "doubles.jsonl"
name = "plain"

[[env]]
id = "doubles.jsonl"
name = "templated"
args.prompt_template = "Be brief. {{question}}"
evaluator = [{{ name = "judge", args = {{ {ENDPOINT} }} }}]

[[env]]
id = "doubles.jsonl"
name = "tools"
agent = {{ name = "tools", args = {{ tools = ["mine:add"] }} }}
evaluator = "mine:grade"

[[env]]
id = "mine:environment"
name = "python"
""",
    "nightly.toml": f"""\
eval = {{ {ENDPOINT}, sampling_args = {{ temperature = 0 }} }}
env = [{{ id = "doubles.jsonl", evaluator = "mine:grade" }}]
""",
    "killed.toml": f'eval = {{ {ENDPOINT}, concurrency = 1, max_tokens = 9 }}\nenv = [{{ id = "doubles.jsonl" }}]\n',
    "train.toml": f"""\
model = {{ name = "base", lora_rank = 4 }}
env = [{{ id = "ok.jsonl", evaluator = "exact", num_examples = 16 }}]
rollout = {{ {ENDPOINT}, max_tokens = 4 }}
training = {{ learning_rate = 1e-2, max_steps = 20 }}
eval.temperature = 0
promote.name = "tiny"
""",
}


def reply(request):
    asked = request["messages"][-1]["content"]
    if asked.startswith("Grade"):
        return "VERDICT: CORRECT"
    if asked.startswith("Task"):
        return "ok"
    number = int(asked.rstrip(".").split()[-1])
    return str(2 * number) if number % 4 else "-1"


def write_home():
    from tests.support.endpoint import Endpoint
    from tests.support.files import doubling_tasks, write, write_lines
    from tests.support.tiny_model import save_tiny_model

    shutil.rmtree(ROOT, ignore_errors=True)
    (project := ROOT / "project").mkdir(parents=True)
    os.chdir(project)
    os.environ |= {"ROLLFLOW_HOME": str(ROOT / "home"), "PREFECT_HOME": str(ROOT / "prefect")}
    os.environ["ROLLFLOW_SERVER_IDLE_SECONDS"] = "0"
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    for name, text in {**RUN_FILES, "mine.py": PLUGINS}.items():
        write(name, text)
    write_lines("doubles.jsonl", doubling_tasks(12))
    write_lines("ok.jsonl", [{"question": f"Task {n}", "answer": "ok"} for n in range(60)])
    save_tiny_model(project / "base")
    endpoint, printed = Endpoint(reply, PORT), {}
    command = [sys.executable, "-P", "-c", "from flows.cli.main import main; main()"]

    def run(*argv):
        return json.loads(subprocess.run([*command, *argv, "--json"], stdout=subprocess.PIPE, check=True).stdout)

    printed["eval"] = run("eval", "eval.toml")
    printed["dataset from-eval"] = run("dataset", "from-eval", printed["eval"]["run_id"], "--name", "curated")
    printed["dataset register"] = run("dataset", "register", "doubles", "doubles.jsonl")
    printed["train"] = run("train", "train.toml")
    printed["eval promoted"] = run("eval", "train.toml", "-m", "promoted:tiny", "--split", "held-out")
    printed["models export"] = run("models", "export", "tiny", "exported")
    printed["nightly"] = [run("nightly", "nightly.toml") for _ in range(2)][-1]

    before, reached = len(endpoint.requests), threading.Event()

    def stall(request):
        if len(endpoint.requests) - before > KILLED_AFTER:
            reached.set()
            threading.Event().wait()
        return reply(request)

    endpoint.script = stall
    with subprocess.Popen([*command, "eval", "killed.toml"]) as killed:
        reached.wait()
        killed.kill()

    runs = [printed[name]["run_id"] for name in ("eval", "train", "nightly")]
    readers = ["runs list", "dataset list", "models list", "models show tiny", "dataset show curated --model base"]
    readers += [*(f"{reader} {run}" for run in runs for reader in ("report", "runs show"))]
    readers += [f"report {runs[0]} {runs[0]}"]
    shown = {reader: run(*reader.split()) for reader in readers}
    printed["dry run"] = run("train", "train.toml", "--dry-run")
    (ROOT / "printed.json").write_text(json.dumps({"runs": printed, "readers": shown}))
    with tarfile.open(HERE / "release-1.tar.xz", "w:xz") as archive:
        for part in ("home", "project", "printed.json"):
            archive.add(ROOT / part, part)


if __name__ == "__main__":
    from tests.release.surface import surface

    (HERE / "surface-1.json").write_text(json.dumps(surface(), indent=1) + "\n")
    write_home()
