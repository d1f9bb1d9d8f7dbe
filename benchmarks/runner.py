"""The runner's own cost, against an instant endpoint: CPU per rollout beside verifiers 0.3.1, and growth with size.

python benchmarks/runner.py [--sizes 10000 100000] [--peer-sizes 200 1200]
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from uv import find_uv_bin

from blocks.prefect.server import embedded_server

PEER = "verifiers==0.3.1"
CONCURRENCY = 32
LIMITS = {"cpu_ratio": 0.25, "time_growth": 1.1, "memory_growth": 1.5}
PEER_PROGRAM = """
import asyncio, sys
import verifiers as vf
from datasets import Dataset

def exact(completion, answer):
    return float(completion[-1]["content"] == answer)

rows = Dataset.from_json(sys.argv[1], cache_dir="cache")
env = vf.SingleTurnEnv(dataset=rows, rubric=vf.Rubric(funcs=[exact]))
client = vf.ClientConfig(api_base_url=sys.argv[2], api_key_var="UNUSED_KEY")
results = asyncio.run(env.evaluate(client=client, model="instant", max_concurrent=int(sys.argv[3])))
print(sum(output["reward"] for output in results["outputs"]))
"""


@dataclass
class Cost:
    rollouts: int
    seconds: float
    cpu_seconds: float
    peak_mb: float


def answer_instantly(listener: socket.socket) -> None:
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "yes"}}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
    header = {"id": "c", "object": "chat.completion", "created": 0, "model": "instant"}
    body = json.dumps({**header, "choices": [choice], "usage": usage}).encode()

    async def chat(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    web.run_app(app, sock=listener, access_log=None, print=None)


@contextlib.contextmanager
def instant_endpoint() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = multiprocessing.Process(target=answer_instantly, args=(listener,), daemon=True)
        endpoint.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            endpoint.terminate()


def install_peer(venv: Path) -> None:
    subprocess.run([find_uv_bin(), "venv", "-q", "--python", sys.executable, venv], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "--python", venv, PEER], check=True)


def measure(runner: str, count: int, url: str, scratch: Path) -> Cost:
    """Each run has an empty home. Half of the tasks have the endpoint's answer, which checks that all were scored."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    with (folder / "tasks.jsonl").open("w") as file:
        for number in range(count):
            print(json.dumps({"question": f"Is {number} even?", "answer": "no" if number % 2 else "yes"}), file=file)
    if runner == "rollflow":
        command = [sys.executable, "-m", "flows.eval", "tasks.jsonl", "-m", "instant", "-b", url, "-n", str(count)]
        command += ["-r1", f"-c{CONCURRENCY}", "--json", "run.evaluator=exact"]
    else:
        command = [str(scratch / "peer" / "bin" / "python"), "-c", PEER_PROGRAM, "tasks.jsonl", url, str(CONCURRENCY)]
    variables = os.environ | {"ROLLFLOW_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1", "UNUSED_KEY": "none"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        started = time.monotonic()
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
    if status:
        sys.exit(f"{runner} failed:\n{(folder / 'err').read_text()[-2000:]}")
    printed = (folder / "out").read_text()
    correct = json.loads(printed)["envs"]["tasks"]["correct"] if runner == "rollflow" else float(printed.split()[-1])
    if correct != (count + 1) // 2:
        sys.exit(f"{runner} found {correct} of {count} correct, which is not half.")
    cost = Cost(count, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
    print(f"{runner:9} {count:7} rollouts {seconds:6.1f} s {cost.cpu_seconds:6.1f} s of CPU {cost.peak_mb:5.0f} MB")
    return cost


def marginal_ms(small: Cost, large: Cost) -> float:
    return 1000 * (large.cpu_seconds - small.cpu_seconds) / (large.rollouts - small.rollouts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("--peer-sizes", type=int, nargs=2, default=[200, 1200])
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(instant_endpoint())
        if "PREFECT_API_URL" not in os.environ:
            os.environ["PREFECT_HOME"] = str(scratch / "prefect")
            os.environ["PREFECT_API_URL"] = stack.enter_context(embedded_server())
        install_peer(scratch / "peer")
        for runner in ("verifiers", "rollflow"):  # Compiling imports must not count against the smaller size.
            measure(runner, 2, url, scratch)
        theirs = marginal_ms(*(measure("verifiers", count, url, scratch) for count in arguments.peer_sizes))
        small, large = (measure("rollflow", count, url, scratch) for count in arguments.sizes)
    ours, scale = marginal_ms(small, large), large.rollouts / small.rollouts
    print(f"CPU per rollout: {ours:.2f} ms, against {theirs:.2f} ms for {PEER}")
    figures = [
        ("CPU per rollout, as a share of verifiers'", ours / theirs, LIMITS["cpu_ratio"]),
        (f"time at {scale:g} times the rollouts", large.seconds / small.seconds, LIMITS["time_growth"] * scale),
        (f"memory at {scale:g} times the rollouts", large.peak_mb / small.peak_mb, LIMITS["memory_growth"]),
    ]
    for name, figure, limit in figures:
        print(f"{name}: {figure:.2f}× (at most {limit:g}×){'' if figure <= limit else '  OVER'}")
    sys.exit(any(figure > limit for _, figure, limit in figures))


if __name__ == "__main__":
    main()
