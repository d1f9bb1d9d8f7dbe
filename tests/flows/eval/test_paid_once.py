"""No rollout or verdict is asked for twice."""

import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from blocks.storage import Store
from blocks.storage.claims import produce_once
from tests.support.direct import run_directly
from tests.support.endpoint import Raw, question
from tests.support.files import doubler, doubling_tasks, read_lines, write, write_lines

ENVIRONMENT = """
import re
from dataclasses import dataclass
from rollflow import Environment, Task

PREFIX = "Now: "
NUMBER = re.compile(r"\\d+")
COUNT = 3

@dataclass
class Agent:
    suffix: str = "!"

    async def run(self, task, config):
        await config.complete([{"role": "user", "content": worded(task) + self.suffix}])

def worded(task):
    return PREFIX + task.instruction

def add(a: int, b: int) -> int:
    "Adds."
    return a + b

def grade(task, episode):
    return 0.25 if NUMBER.search(episode.answer) else 0

def environment():
    return Environment(tasks=[Task(f"Double {n}.", 2 * n) for n in range(COUNT)], agent=Agent(), evaluator=grade)
"""


@pytest.fixture
def endpoint(cli, serve):
    endpoint = serve(doubler)
    write_lines("t.jsonl", doubling_tasks(20))
    write("own.py", ENVIRONMENT)
    table = f'eval = {{ model = "m", base_url = "{endpoint.url}" }}\nrun.evaluator_timeout = 0\n'
    for name, env in {"file": '{ id = "t.jsonl" }', "python": '{ id = "own:environment" }'}.items():
        write(f"{name}.toml", f"{table}env = [{env}]")
    return endpoint


def edit(old, new):
    text = Path("own.py").read_text()
    assert old in text
    write("own.py", text.replace(old, new))


def test_two_runs_at_once_share_their_rollouts_and_verdicts(endpoint, serve):
    has_begun, last_is_asked = threading.Event(), threading.Event()

    def held_until_both_run(request):
        (last_is_asked if question(request) == "Double 19." else has_begun).set()
        assert last_is_asked.wait(20)
        return doubler(request)

    endpoint.script, judge = held_until_both_run, serve(lambda _: "VERDICT: CORRECT")
    judged = f'run.evaluator={{name="judge",args={{model="j",base_url="{judge.url}"}}}}'
    with ThreadPoolExecutor() as threads:
        first = threads.submit(run_directly, "eval", "file.toml", judged, "eval.max_examples=19")
        assert has_begun.wait(20)
        second = run_directly("eval", "file.toml", judged, "eval.max_examples=20")
    assert (len(first.result().rewards), len(second.rewards)) == (19, 20)
    assert (len(endpoint.requests), len(judge.requests)) == (20, 20)


def test_what_a_claim_leaves_undone_passes_on():
    keys, has_claimed, made = [letter * 32 for letter in "abc"], threading.Event(), []
    ledgers = [Store().ledger("rollout", "k") for _ in range(2)]
    may_end = threading.Event()

    def fail_after_one(own):
        has_claimed.set()
        with ledgers[0].opened("first"):
            ledgers[0].add(keys[0], b"done\n")
        assert may_end.wait(20)

    first = threading.Thread(target=produce_once, args=(ledgers[0], keys[:2], fail_after_one, lambda: None))
    first.start()
    assert has_claimed.wait(20)
    produce_once(ledgers[1], keys, made.append, lambda: made and may_end.set())
    first.join()
    assert made == [{keys[2]}, {keys[1]}]


def test_two_environments_on_one_file_share_their_rollouts(cli, endpoint):
    envs = 'env=[{id="t.jsonl",num_examples=19},{id="t.jsonl"},{id="t.jsonl",shuffle=true}]'
    figures = cli("eval", "file.toml", envs, "--json").json["envs"]
    assert ([env["correct"] for env in figures.values()], len(endpoint.requests)) == ([19, 20, 20], 20)


def test_an_interrupted_refresh_is_continued_and_never_mixed_with_the_old(rollflow, endpoint):
    def replies(*flags, status=0):
        summary = rollflow("eval", "file.toml", "-c", "1", "--json", *flags, status=status).json
        episodes = Path(summary["run_dir"], "envs/t/episodes.jsonl")
        return status or Counter(episode["messages"][-1]["content"][0]["text"] for episode in read_lines(episodes))

    def new_until_interrupted(request):
        if len(endpoint.requests) == 28:
            os.kill(os.getpid(), signal.SIGINT)
            return Raw(503, headers={"Retry-After": 60})
        return "new"

    endpoint.script = lambda _: "old"
    replies()
    endpoint.script = new_until_interrupted
    replies("--refresh", "rollout", status=130)
    assert replies() == {"old": 20}
    assert (replies("--refresh", "rollout"), len(endpoint.requests)) == ({"new": 20}, 41)
    assert (replies(), len(endpoint.requests)) == ({"new": 20}, 41)

    endpoint.script = lambda request: Raw(422) if question(request) == "Double 3." else "newer"
    rollflow("eval", "file.toml", "--refresh", "rollout")
    endpoint.script = lambda _: "newer"
    assert (replies(), len(endpoint.requests)) == ({"newer": 20}, 62)
    assert not list(Store().root.glob("ledgers/*draft*"))


def test_editing_an_evaluator_keeps_the_rollouts_of_a_tool_in_its_file(endpoint, cli):
    settings = ('run.agent={name="tools",args={tools=["own:add"]}}', "run.evaluator=own:grade", "eval.max_examples=3")
    run_directly("eval", "file.toml", *settings)
    edit("0.25", "0.75")
    assert (run_directly("eval", "file.toml", *settings).rewards, len(endpoint.requests)) == ([0.75] * 3, 3)
    edit('"Adds."', '"Adds two numbers."')
    assert "changed since its last run: agent (own.py)." in cli("eval", "file.toml", *settings, "--dry-run").out
    run_directly("eval", "file.toml", *settings)
    assert len(endpoint.requests) == 6


@pytest.mark.parametrize(
    ("old", "new", "calls"),
    [
        ("COUNT = 3", "COUNT = 4", 1),
        ("import re", "# A comment.\nimport re", 0),
        ('"Now: "', '"Please: "', 3),
        ('"!"', '"?"', 3),
        ("PREFIX + task.instruction", "task.instruction", 3),
        ("COUNT = 3", "COUNT = 3\nre.purge()", 3),
    ],
)
def test_a_python_environment_pays_only_for_what_an_edit_can_change(endpoint, old, new, calls):
    run_directly("eval", "python.toml")
    edit(old, new)
    run_directly("eval", "python.toml")
    assert len(endpoint.requests) == 3 + calls


@pytest.mark.parametrize("hidden", ["eval('PREFIX')", "globals()['PREFIX']", "str(time.time())[:0] + STARTED * PREFIX"])
def test_an_agent_that_cannot_be_seen_through_is_kept_until_its_file_changes(endpoint, hidden):
    edit("PREFIX + task", f"{hidden} + task")
    edit(
        "COUNT = 3",
        "COUNT = 3\nimport time\nSTARTED = type('Once', (), {'at': time.time(), '__mul__': lambda _, x: x})()",
    )
    run_directly("eval", "python.toml")
    assert run_directly("eval", "python.toml").rerun == set()
    edit('"Now: "', '"Please: "')
    run_directly("eval", "python.toml")
    assert question(endpoint.requests[-1]).startswith("Please: ")


def test_a_number_is_the_same_however_it_is_written_and_a_key_in_the_url_may_change(endpoint, cli):
    for number, key in (("1", "first-key-01"), ("1.0", "first-key-01"), ("1", "second-key-02")):
        sampling = f"eval.sampling_args={{temperature={number},top_p={number}}}"
        run_directly("eval", "file.toml", sampling, f"eval.base_url={endpoint.url}?key={key}")
    assert len(endpoint.requests) == 20
    (outlook,) = cli("eval", "file.toml", "-T", "0.5", "--dry-run", "--json").json["envs"]
    assert outlook["changed"] == ["model", "sampling"]
