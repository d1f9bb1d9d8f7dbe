"""Two runs, paired task by task."""

from dataclasses import asdict
from typing import Any

import polars as pl

from blocks.data.results.base import Results
from rollflow.statistics import compare, pair_tasks, pool

CONFIDENCE = 0.95


def match_envs(first: list[Results], second: list[Results]) -> list[tuple[Results, Results]]:
    """By name, unless each run has just one."""
    if len(first) == len(second) == 1:
        return [(first[0], second[0])]
    return [(a, b) for a in first for b in second if a.env == b.env]


def compare_runs(first: list[Results], second: list[Results]) -> dict[str, Any] | None:
    """None when they share no scored task."""
    matched = match_envs(first, second)
    envs, frames = {}, []
    for before, after in matched:
        pairs = pair_tasks(before.outcomes(), after.outcomes())
        frames.append((before.dataset, pairs))
        flips = flipped_tasks(pairs)
        prompts = before.prompts([flip["task_id"] for flip in flips])
        flips = [flip | {"prompt": prompts.get(flip["task_id"])} for flip in flips]
        envs[before.env] = asdict(compare(pairs, CONFIDENCE)) | {"flipped": flips}
    if not any(result["tasks"] for result in envs.values()):
        return None
    paired = {id(results) for pair in matched for results in pair}
    unmatched = [results.env for results in (*first, *second) if id(results) not in paired]
    return asdict(compare(pool(frames), CONFIDENCE)) | {
        "confidence": CONFIDENCE,
        "envs": envs,
        "unmatched": unmatched,
    }


def flipped_tasks(pairs: pl.DataFrame) -> list[dict[str, Any]]:
    """The broken ones first. A task counts as solved when at least half of its attempts pass."""
    before, after = pl.col("baseline_passed") >= 0.5, pl.col("candidate_passed") >= 0.5
    change = pl.when(after).then(pl.lit("fixed")).otherwise(pl.lit("broken")).alias("change")
    flips = pairs.filter(before != after).select("task_id", change, "baseline", "candidate")
    return flips.sort("change", "task_id").to_dicts()
