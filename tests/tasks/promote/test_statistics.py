import random
import statistics

import pytest

from rollflow.config.schema import PromoteConfig
from rollflow.questions import Question
from rollflow.records import Outcome
from rollflow.statistics import summarize
from tasks.promote.gate import Evidence, decide


def outcomes(rewards_by_task):
    return [
        Outcome(str(task), attempt, reward, bool(reward), error="down" if reward is None else None)
        for task, rewards in enumerate(rewards_by_task)
        for attempt, reward in enumerate(rewards)
    ]


def gate(*envs, **config):
    def tasks(env, count):
        return {str(task): Question((f"Task {task} of set {env}",)) for task in range(count)}

    evidence = [
        Evidence(f"e{n}", tasks(n, len(old)), outcomes(old), outcomes(new)) for n, (old, new) in enumerate(envs)
    ]
    return decide(evidence, PromoteConfig(**config))


def test_the_figures_of_a_small_run():
    figures = summarize(outcomes([[1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0], [None] * 4]))
    assert [figures[key] for key in ("tasks", "rollouts", "errors", "correct")] == [4, 16, 4, 6]
    assert (figures["mean_reward"], figures["mean_reward_floor"]) == (0.5, 0.375)
    assert figures["stderr"] == pytest.approx(statistics.stdev([0.5, 1, 0]) / 3**0.5)
    assert figures["pass_at"] == pytest.approx({"1": 0.5, "2": (5 / 6 + 1) / 3, "3": 2 / 3, "4": 2 / 3})
    assert figures["pass_all"] == pytest.approx({"1": 0.5, "2": (1 / 6 + 1) / 3, "3": 1 / 3, "4": 1 / 3})


def test_k_runs_to_eight_and_then_doubles():
    assert list(summarize(outcomes([[1] * 40]))["pass_at"]) == [*"12345678", "16", "32"]


def test_only_errors_give_no_mean():
    figures = summarize(outcomes([[None]]))
    assert (figures["mean_reward"], figures["stderr"], figures["pass_at"]) == (None, None, {})


@pytest.mark.parametrize(("tasks", "attempts"), [(2, 1), (5, 1), (30, 1), (100, 8)])
def test_equal_models_are_promoted_at_most_one_time_in_twenty(tasks, attempts):
    draw = random.Random(tasks)

    def model():
        """Each is good at its own tasks, so that attempts at one task go together."""
        skills = [draw.betavariate(0.5, 0.5) for _ in range(tasks)]
        return [[float(draw.random() < skill) for _ in range(attempts)] for skill in skills]

    assert sum(gate((model(), model()))["passed"] for _ in range(400)) <= 20


def test_a_clear_gain_passes_unless_min_delta_is_out_of_reach():
    env = ([[0]] * 50 + [[1]] * 50, [[1]] * 25 + [[0]] * 25 + [[1]] * 50)
    decision = gate(env)
    assert (decision["passed"], decision["delta"]) == (True, 0.25)
    assert decision["interval"] == pytest.approx((0.25 - 0.0905, 0.25 + 0.0905), abs=1e-3)
    assert not gate(env, min_delta=0.2)["passed"]


def test_an_interval_holds_only_changes_that_rewards_between_0_and_1_allow():
    wrong, right = [[0]] * 59, [[1]] * 59
    assert gate((wrong, right))["interval"] == pytest.approx((0.933, 1), abs=1e-3)
    assert gate((right, wrong))["interval"] == pytest.approx((-1, -0.933), abs=1e-3)
    assert gate((wrong, [[2]] * 59))["interval"] == pytest.approx((1.867, 2.133), abs=1e-3)


def test_a_few_unchanged_tasks_do_not_prove_a_model_no_worse():
    few, many = ([[1]] * 6,) * 2, ([[1]] * 600,) * 2
    assert gate(few)["interval"] == pytest.approx((-0.561, 0.561), abs=1e-3)
    assert [gate(env, min_delta=-0.02)["passed"] for env in (few, many)] == [False, True]


def test_one_environment_regressing_blocks_an_overall_gain():
    envs = ([[0]] * 100, [[1]] * 100), ([[1]] * 20, [[1]] * 18 + [[0]] * 2)
    assert "e1 fell by 0.100" in gate(*envs)["reason"]
    assert gate(*envs, max_regression=0.1)["passed"]


def test_too_few_tasks_or_too_many_errors_are_no_evidence():
    assert not any(gate(([[0]] * count, [[1]] * count))["passed"] for count in (1, 2, 3, 4))
    assert gate(([[0]] * 50, [[1]] * 46 + [[None]] * 4))["passed"]
    assert "Errors left 10" in gate(([[0]] * 50, [[1]] * 40 + [[None]] * 10))["reason"]
