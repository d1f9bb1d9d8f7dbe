"""Functions that no file holds: nothing stale is served, and nothing is paid for twice."""

import importlib
import sys
from pathlib import Path

import pytest

import rollflow
from blocks.envs.plugins import live, loading, watch
from tests.support.files import doubling_tasks, write

TASKS = doubling_tasks(4)
# Each gives another reward with 1 and with 2 in place of N.
DEFINITIONS = {
    "body": "def f(task, episode): return N",
    "global": "X = N\nf = lambda task, episode: X",
    "helper": "def g(): return N\ndef h(): return g()\nasync def f(task, episode): return h()",
    "closure": "def make(x): return lambda task, episode: x\nf = make(N)",
    "default": "def f(task, episode, x=N): return x",
    "partial": "import functools\ndef g(task, episode, x): return x\nf = functools.partial(g, x=N)",
    "nested": "X = {'a': [N, {'b', 'c'}]}\ndef f(task, episode): return [X[k][0] for k in 'a'][0]",
    "class": "class C:\n def g(self): return N\ndef f(task, episode): return C().g()",
    "instance": "class C:\n def evaluate(self, task, episode): return self.x\nf = C()\nf.x = N",
    "decorated": "import functools\n@functools.cache\ndef g(): return N\ndef f(task, episode): return g()",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass C:\n x: int = N\nf = lambda task, episode: C().x",
    "factory": "import collections as c\nC = c.namedtuple('C', 'x', defaults=[N])\nf = lambda task, episode: C().x",
    "enum": "import enum\nclass E(enum.Enum):\n A = N\nf = lambda task, episode: E.A.value",
    "pydantic": "import pydantic\nclass C(pydantic.BaseModel):\n x: int = N\nf = lambda task, episode: C().x",
    "types": "from typing import *\ndef f(a: Literal[N], b: list[str] | float, c: Optional[Annotated[int, 'c']]): pass",
    "pattern": "import re\nX = re.compile('aN')\nf = lambda task, episode: bool(X.match('a1'))",
    "array": "import numpy\nX = numpy.zeros(5000)\nX[2500] = N\nf = lambda task, episode: X.sum()",
    "pandas": "import pandas\nX = pandas.DataFrame({'a': [N], 'b': ['c']})\nf = lambda task, episode: X.a.sum()",
    "query": "import pandas\nX, Y = pandas.DataFrame({'a': [1]}), N\nf = lambda t, episode: len(X.query('a == @Y'))",
    "polars": "import polars\nX = polars.DataFrame({'a': [N]})\nf = lambda task, episode: X['a'].sum()",
    "module": "import types\nX = types.ModuleType('x')\nX.y = N\nf = lambda task, episode: X.y",
    "variable": "import os\nos.environ['LEVEL'] = 'N'\nf = lambda task, episode: int(os.getenv('LEVEL'))",
}


def stages_run(run):
    return {stage["name"] for stage in run.summary["stages"] if not stage["cached"]}


def rewards(run):
    return run.scores()["reward"].to_list()


@pytest.mark.parametrize("source", DEFINITIONS.values(), ids=DEFINITIONS)
def test_a_function_is_known_by_all_that_it_uses(new_kernel, monkeypatch, source):
    monkeypatch.setenv("LEVEL", "")

    def identity(number, before=""):
        function = new_kernel()(before + source.replace("N", str(number))).f
        with live.holding():
            found = loading.held[live.reference_to(function)].source_digest
            assert live.notices == []
        return found

    assert identity(1) == identity(1, "# A comment.\nsum_of = a = g2 = x = object()\n") != identity(2)
    watch.stop()


def test_a_changed_cell_scores_again_and_a_new_kernel_does_not(evaluate, endpoint, new_kernel):
    source = """
        BONUS = 0
        def is_right(task, episode): return episode.answer == str(task.answer)
        def grade(task, episode): return is_right(task, episode) + BONUS
    """
    cell = new_kernel()
    assert rewards(evaluate(TASKS, evaluator=cell(source).grade)) == [1, 0, 1, 0]
    assert rewards(evaluate(TASKS, evaluator=cell("BONUS = 2").grade)) == [3, 2, 3, 2]
    assert rewards(evaluate(TASKS, evaluator=cell("def is_right(*_): return 5").grade)) == [7] * 4
    again = evaluate(doubling_tasks(4), evaluator=new_kernel()(source).grade)
    assert (rewards(again), stages_run(again), len(endpoint.requests)) == ([1, 0, 1, 0], set(), 4)


@pytest.mark.parametrize(
    "source",
    [
        "def f(task, episode): return int(open('level').read())",
        "class f:\n def __init__(self): self.x = int(open('level').read())\n def evaluate(self, t, e): return self.x",
    ],
)
def test_the_files_that_it_opens_count(evaluate, new_kernel, source):
    function = new_kernel()(source).f
    for level, runs in ((1, True), (1, False), (2, True)):
        write("level", str(level))
        run = evaluate(TASKS, evaluator=function)
        assert (rewards(run), "score" in stages_run(run)) == ([level] * 4, runs)


def test_what_cannot_be_read_is_never_served_from_the_cache(evaluate, new_kernel):
    main = new_kernel()("numbers = (n for n in range(8))\ndef f(task, episode): return next(numbers)")
    first, second = (evaluate(TASKS, evaluator=main.f, concurrency=1) for _ in range(2))
    assert (sum(rewards(first)), sum(rewards(second))) == (6, 22)
    assert "f are not cached, since it uses 'numbers'" in second.summary["notices"][0]


def test_lambdas_are_read_without_the_rest_of_their_line(evaluate, new_kernel):
    own = [lambda completion, answer: completion == str(answer), {"role": "content"}][0]
    typed = new_kernel()("f = lambda completion, answer: completion[-1]['content'] == str(answer)").f
    scores = evaluate(TASKS, evaluator=[own, typed]).scores()
    assert scores["lambda"].to_list() == scores["lambda_2"].to_list() == [1, 0, 1, 0]


def test_an_agent_and_a_tool_roll_out_again_when_they_change(evaluate, endpoint, new_kernel):
    cell = new_kernel()
    main = cell("""
        MARK = "!"
        async def agent(task, config):
            return (await config.complete(task.messages))["content"][0]["text"] + MARK
        def shout(text: str) -> str:
            return text + MARK
    """)
    call = {"id": "1", "type": "function", "function": {"name": "shout", "arguments": '{"text": "a"}'}}

    def script(request):
        last = request["messages"][-1]
        return {"tool_calls": [call]} if request.get("tools") and last["role"] == "user" else last["content"][:2]

    endpoint.script = script
    for mark, requests in (("!", 3), ("!", 3), ("?", 6)):
        cell(f"MARK = {mark!r}")
        assert evaluate(TASKS[:1], agent=main.agent).episodes()[0].answer == f"Do{mark}"
        assert evaluate(TASKS[:1], tools=[main.shout]).episodes()[0].answer == f"a{mark}"
        assert len(endpoint.requests) == requests


def test_a_file_is_run_as_it_now_is_and_an_imported_function_as_it_was(evaluate, cli, endpoint):
    write("marks.py", "from scale import MARK\ndef grade(task, episode): return MARK")
    write("scale.py", "MARK = 1")
    sys.path.append(str(Path.cwd()))
    imported = importlib.import_module("marks")
    for mark in (2, 3):
        write("scale.py", f"MARK = {mark}")
        assert rewards(evaluate(TASKS, {"run.evaluator_timeout": 0}, evaluator="marks:grade")) == [mark] * 4
    assert rewards(evaluate(TASKS, evaluator=imported.grade)) == [1] * 4
    assert (sys.modules.pop("marks"), sys.modules.pop("scale").MARK) == (imported, 1)


def test_a_function_is_refused_before_any_work_on_a_pool(prefect_api, evaluate, endpoint):
    with pytest.raises(rollflow.BadInput, match="lambda: an object of this Python process cannot be sent"):
        evaluate(TASKS, {"stages.score.work_pool": "cpu"}, evaluator=lambda task, episode: 1)
    assert endpoint.requests == []
