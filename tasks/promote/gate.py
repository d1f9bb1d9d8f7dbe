"""The decision, from the two models' outcomes on the same held-out tasks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import polars as pl

from blocks.plan import CRASH_REMEDY
from rollflow.config.schema import PromoteConfig
from rollflow.overlap import distinct
from rollflow.questions import Question
from rollflow.records import Outcome
from rollflow.statistics import Comparison, compare, pair_tasks, pool
from rollflow.wording import counted

# A comparison in which errors took more of the tasks than this is no evidence.
MOST_UNPAIRED = 0.1


@dataclass(frozen=True)
class Evidence:
    env: str
    tasks: Mapping[str, Question]
    """By id, those that count."""
    incumbent: Iterable[Outcome]
    candidate: Iterable[Outcome]
    has_hidden_state: bool = False
    """Whether one prompt with two answers is two tasks, as in a guessing game."""


def decide(evidence: Sequence[Evidence], config: PromoteConfig, rounds: int = 1) -> dict[str, Any]:
    # Each round is another chance of a false promotion, so the rounds share the allowance.
    confidence = 1 - (1 - config.confidence) / rounds if rounds > 1 else config.confidence
    pairs, envs, signals, errors = [], {}, {}, {"incumbent": 0, "candidate": 0}
    for item, names in zip(evidence, _task_names(evidence), strict=True):
        sides = {
            side: [replace(o, task_id=names[o.task_id]) for o in getattr(item, side) if o.task_id in names]
            for side in errors
        }
        for side, outcomes in sides.items():
            errors[side] += sum(outcome.reward is None for outcome in outcomes)
        pairs.append(_worst_for_candidate(**sides))
        scored = [{o.task_id for o in outcomes if o.reward is not None} for outcomes in sides.values()]
        unpaired = pairs[-1].height - len(scored[0] & scored[1])
        envs[item.env] = replace(compare(pairs[-1], confidence), unpaired=unpaired)
        signals[item.env] = _signals(confidence, **sides)
    overall = compare(pool(("", frame) for frame in pairs), confidence)
    overall = replace(overall, unpaired=sum(result.unpaired for result in envs.values()))
    objection = _objection(overall, envs, config, confidence)
    reason = objection or f"{_gain(overall, confidence)} lies above min_delta = {config.min_delta:g}."
    repeats = sum(len(item.tasks) for item in evidence) - overall.tasks
    if repeats:
        reason += f" Copies and near copies count once, so {overall.tasks + repeats} tasks count as {overall.tasks}."
    if any(errors.values()):
        reason += " " + _on_errors(errors, passed=objection is None)
    return {
        "passed": objection is None,
        **asdict(overall),
        "confidence": confidence,
        "reason": reason,
        "repeats": repeats,
        "errors": errors,
        "envs": {env: asdict(comparison) | signals[env] for env, comparison in envs.items()},
    }


def _signals(confidence: float, incumbent: list[Outcome], candidate: list[Outcome]) -> dict[str, Any]:
    """Each compared as the reward is, on the tasks where both models have it. They decide nothing."""
    found = {}
    for name in dict.fromkeys(name for outcome in (*candidate, *incumbent) for name in outcome.signals):
        pairs = pair_tasks(*((replace(o, reward=o.signals.get(name)) for o in side) for side in (incumbent, candidate)))
        found[name] = asdict(compare(pairs, confidence))
        if not found[name]["tasks"]:
            found[name] |= {side: pairs[side].mean() for side in ("baseline", "candidate")}
    return {"signals": found} if found else {}


def _task_names(evidence: Sequence[Evidence]) -> list[dict[str, str]]:
    """For each environment, from a task's id to a name that it shares with its duplicates in any environment."""
    names = []
    for item, numbers in zip(evidence, distinct([list(item.tasks.values()) for item in evidence]), strict=True):
        tasks, answers = list(zip(item.tasks.items(), numbers, strict=True)), defaultdict(set)
        for (_, question), number in tasks if item.has_hidden_state else ():
            answers[number].add(question.answer)
        names.append({id: f"{n:09} {q.answer if len(answers[n]) > 1 else ''}" for (id, q), n in tasks})
    return names


def _worst_for_candidate(incumbent: list[Outcome], candidate: list[Outcome]) -> pl.DataFrame:
    """Errors need not fall at random. Left out, those that a model's bad replies cause would raise its mean."""
    rewards = [0.0, 1.0, *(outcome.reward for outcome in (*incumbent, *candidate) if outcome.reward is not None)]

    def filled(outcomes: list[Outcome], reward: float) -> Iterable[Outcome]:
        return (replace(outcome, reward=reward) if outcome.reward is None else outcome for outcome in outcomes)

    return pair_tasks(filled(incumbent, max(rewards)), filled(candidate, min(rewards)))


def _objection(
    overall: Comparison, envs: dict[str, Comparison], config: PromoteConfig, confidence: float
) -> str | None:
    for env, result in envs.items():
        if result.tasks == 0:
            return f"Every held-out task of {env} was trained on, so there is no evidence. Give it new ones with `val`."
        if result.unpaired > MOST_UNPAIRED * result.tasks:
            unscored = counted(result.unpaired, "held-out task")
            return f"Errors left {unscored} of {env} unscored. Remove the cause; run again."
    if overall.interval is None:
        return "One held-out task is no evidence. Hold out more."
    if overall.interval[0] <= config.min_delta:
        return f"{_gain(overall, confidence)} does not lie above min_delta = {config.min_delta:g}."
    for env, result in envs.items():
        if result.delta is not None and round(-result.delta, 12) > config.max_regression:
            return f"{env} fell by {-result.delta:.3f}, more than max_regression = {config.max_regression:g}."
    return None


def _gain(overall: Comparison, confidence: float) -> str:
    assert overall.interval is not None
    low, high = overall.interval
    return (
        f"On {overall.tasks} held-out tasks the mean reward changed by {overall.delta:+.3f}, "
        f"and its {confidence * 100:.4g}% interval [{low:+.3f}, {high:+.3f}]"
    )


def _on_errors(errors: dict[str, int], passed: bool) -> str:
    return (
        f"Attempts that ended in an error count against the candidate: its own {errors['candidate']} as the lowest "
        f"reward, and the incumbent's {errors['incumbent']} as the highest."
    ) + ("" if passed else f" {CRASH_REMEDY}")
