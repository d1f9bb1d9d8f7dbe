"""The scores of one environment, with the transcripts most worth reading."""

import heapq
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from blocks.storage.run_folder import read_outcomes
from rollflow import markdown
from rollflow.charts import line_chart
from rollflow.records import Episode, Outcome, Task

_SHOWN = 3

Example = tuple[Task, Episode, Outcome]


def pick_examples(scores: Path) -> list[tuple[str, list[int]]]:
    """Headings in reading order, each with its lines of `scores`. Under one, no task or error comes twice."""
    best: dict[str, tuple[float, int]] = {}
    worst: dict[str, tuple[float, int]] = {}
    errors: dict[str, int] = {}
    for at, outcome in enumerate(read_outcomes(scores)):
        if outcome.reward is None:
            errors.setdefault(outcome.error or "", at)
            continue
        for picks, rank in ((best, (-outcome.reward, at)), (worst, (outcome.reward, at))):
            picks[outcome.task_id] = min(picks.get(outcome.task_id, rank), rank)
    highest, lowest = (heapq.nsmallest(_SHOWN, picks.values()) for picks in (best, worst))
    sections = [("Every reward is the same", [at for _, at in highest])]
    if highest and -highest[0][0] != lowest[0][0]:
        middle = lowest[0][0] / 2 - highest[0][0] / 2
        sections = [
            ("Best", [at for negated, at in highest if -negated > middle]),
            ("Worst", [at for reward, at in lowest if reward <= middle]),
        ]
    return [(heading, lines) for heading, lines in (*sections, ("Errors", [*errors.values()][:_SHOWN])) if lines]


def scores_page(name: str, metadata: Mapping[str, Any], examples: Mapping[int, Example]) -> str:
    figures = metadata["figures"]
    row = {
        "mean reward": figures["mean_reward"],
        "95% interval": markdown.interval(metadata["interval"]),
        "passed": f"{figures['correct']} of {figures['rollouts'] - figures['errors']}",
        **{key: figures[key] for key in ("tasks", "truncated", "refused", "errors") if key in figures},
    }
    floor = markdown.figure(figures["mean_reward_floor"])
    return markdown.document(
        f"# Scores of {markdown.escape(name)}",
        markdown.table(list(row), [list(row.values())]),
        f"Errors are not scored. With each counted as 0, the mean reward is {floor}." if figures["errors"] else "",
        markdown.table(["signal", "mean"], figures["signals"].items()) if "signals" in figures else "",
        _passes(figures),
        *(_section(heading, (examples[at] for at in lines)) for heading, lines in metadata["examples"]),
    )


def _passes(figures: Mapping[str, Any]) -> str:
    if len(figures["pass_at"]) < 2:
        return ""
    kinds = {"any of k pass": figures["pass_at"], "all k pass": figures["pass_all"]}
    curves = {kind: [(int(k), share) for k, share in shares.items()] for kind, shares in kinds.items()}
    ks = [k for k in figures["pass_at"] if int(k).bit_count() == 1]
    rows = [[kind, *(f"{shares[k]:.3f}" for k in ks)] for kind, shares in kinds.items()]
    table = markdown.table(["k", *ks], rows)
    return f"{line_chart(curves, 'attempts, k')}\n\n{table}"


def _section(heading: str, examples: Iterable[Example]) -> str:
    blocks = [f"## {heading}"]
    for task, episode, outcome in examples:
        verdict = "Error" if outcome.reward is None else f"Reward {markdown.figure(outcome.reward)}"
        details = [
            outcome.error or (task.answer is not None and f"expected {task.answer}"),
            outcome.reward is not None and outcome.reason,
            episode.truncated and f"truncated ({episode.ending})",
            episode.refused and f"refused ({episode.ending})",
            f"task {task.id}, attempt {outcome.attempt}",
        ]
        blocks.append(" · ".join([f"**{verdict}**", *(markdown.escape(detail, 300) for detail in details if detail)]))
        blocks.append(markdown.conversation(episode.transcript or task.messages))
        if outcome.error and outcome.reason:
            blocks.append(markdown.fence(outcome.reason))
    return "\n\n".join(blocks)
