import asyncio

import pytest

from blocks.envs.evaluators.loading import load_evaluators
from rollflow import Episode, Task
from rollflow.config.schema import EvaluatorConfig, SandboxConfig
from tasks.score.scoring import evaluate

STUB = 'from typing import List\n\ndef helper():\n    return 2\n\ndef double(x: List[int]):\n    """Doubles."""\n'
CHECKED = Task(
    f"Complete this.\n\n```python\n{STUB}```",
    metadata={"entry_point": "double", "test": "def check(candidate):\n    assert candidate([1]) == [helper()]"},
)
RIGHT = "def double(x: List[int]):\n    return [2 * n for n in x]\n"


def score(task, reply, **args):
    (code,) = load_evaluators([EvaluatorConfig(name="code", args=args)], [], None, "", SandboxConfig())
    return asyncio.run(evaluate(code, None, task, Episode(task.id, artifacts={"answer": reply})))


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        (f"Here:\n```python\n{RIGHT}```\nUse it so:\n```python\nprint(double([1]))\n```", 1),
        (RIGHT + "if __name__ == '__main__':\n    input()", 1),
        ("    return [2 * n for n in x]\n", 1),
        ("def double(x):\n    return x", 0),
        ("I cannot.", 0),
        ("import os\nos._exit(0)", 0),
        ("print('passed')\nraise SystemExit(0)", 0),
    ],
)
def test_a_function_is_checked_by_its_tests(reply, reward):
    assert score(CHECKED, reply).reward == reward


def test_an_endless_loop_is_wrong_and_says_so():
    verdict = score(CHECKED, "while True: pass", timeout=1)
    assert (verdict.reward, verdict.signals) == (0, {"timed_out": 1})


@pytest.mark.parametrize(
    "tests",
    [
        ["assert f(1) == 2", "assert f(2) == 3"],
        "from solution import f\ndef test_f():\n    assert f(1) == 2",
        "import unittest\nclass Cases(unittest.TestCase):\n    def test_f(self):\n        self.assertEqual(f(1), 2)",
        "import unittest\nclass TestF(unittest.TestCase):\n    def test_f(self):\n        self.assertEqual(f(1), 2)\n"
        "unittest.main()",
        "def test_f():\n    assert f(1) == 2\nif __name__ == '__main__':\n    test_f()",
        "async def test_f():\n    assert f(1) == 2",
        [{"input": "1\n", "output": "2"}],
    ],
)
def test_each_shape_of_tests_tells_right_from_wrong(tests):
    program = "def f(x):\n    return x + {}\nif __name__ == '__main__':\n    print(f(int(input())))"
    task = Task("Add one.", metadata={"tests": tests})
    assert [score(task, program.format(step)).reward for step in (1, 2)] == [1, 0]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (None, "has no tests"),
        ("def f(x): return x", "assert nothing"),
        ("assert (", "not Python"),
        ("def check(f):\n    assert f()", "entry_point"),
        ("LIMIT = 3\ndef verify():\n    assert f()", "nothing calls"),
        ("import no_such_library\nassert True", "no_such_library"),
    ],
)
def test_tests_that_could_not_judge_are_an_error(tests, message):
    assert message in score(Task("Write f.", tests), "def f(): return 1").message


def test_a_failing_test_is_the_reason():
    reason = score(CHECKED, "def double(x):\n    return x").reason
    assert reason == "AssertionError, at: assert candidate([1]) == [helper()]"
    suite = "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n        self.assertEqual(n, 2)"
    assert score(Task("?", suite), "n = 1").reason == "AssertionError: 1 != 2, at: self.assertEqual(n, 2)"
