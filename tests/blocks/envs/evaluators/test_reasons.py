import json

import pytest

from blocks.envs.evaluators import EVALUATORS
from rollflow.records import Task
from tests.support.environments import replying


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


@pytest.mark.parametrize(
    ("name", "args", "reference", "reply", "reason"),
    [
        ("exact", {}, "Paris", "Paris", None),
        ("exact", {}, "Paris", "Hm.\nAnswer: Rome", 'The answer was read as "Rome".'),
        ("math", {}, "18", "She makes $18 from 9 eggs.", 'The answer was read as "9".'),
        ("math", {}, "18", "I cannot say.", "No answer was found."),
        ("choice", {}, "B", "The answer is C.", "The reply picks C."),
        ("regex", {"pattern": r"n=(\d)"}, "1", "n=2", 'The answer was read as "2".'),
        ("regex", {"pattern": r"n=(\d)"}, "1", "1", r"Nothing in the reply matches n=(\d)"),
        ("json", {}, {"a": [1, {"b": 1}]}, '{"a": [1, {"b": true}]}', "$.a[1].b is true, and should be 1."),
        ("json", {}, {"a": None}, "{}", "$.a is missing."),
        ("json", {}, {"a": 1}, '{"a": 1, "b": 2}', "$.b is not in the reference."),
        ("json", {"schema": {"maxItems": 1}}, None, "[1, 2]", "$ does not fit the schema: [1, 2] is too long"),
        ("tool-call", {}, call("go", to="A"), "No.", "The model called no tool, and should call go."),
        ("tool-call", {}, call("go", to="A"), call("go", to="B"), 'go.to is "B", and should be "A".'),
    ],
)
def test_a_wrong_answer_has_a_reason(name, args, reference, reply, reason):
    score = EVALUATORS[name](**args).evaluate(Task("?", reference), replying(reply))
    assert (score.reason, score.is_correct) == (reason, reason is None)
