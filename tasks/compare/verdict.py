"""Whether tonight is really worse."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from rollflow.config.schema import NightlyConfig
from rollflow.markdown import interval, interval_name
from rollflow.records import Outcome
from rollflow.statistics import compare, pair_tasks, pool

ALL = "(all)"


@dataclass(frozen=True)
class Rival:
    """One environment's earlier result, and tonight's."""

    run_id: str
    dataset: str
    before: Iterable[Outcome]
    tonight: Iterable[Outcome]


def judge(rivals: Mapping[str, Mapping[str, Rival]], config: NightlyConfig) -> list[dict[str, Any]]:
    """`rivals` is by "previous" or "baseline", then by environment. Gives a row for each comparison."""
    paired = []
    for against, envs in rivals.items():
        frames = {env: pair_tasks(rival.before, rival.tonight) for env, rival in envs.items()}
        paired += [(against, env, envs[env].run_id, frame) for env, frame in frames.items()]
        if len(envs) > 1:
            runs = ", ".join(dict.fromkeys(rival.run_id for rival in envs.values()))
            paired.append((against, ALL, runs, pool((envs[env].dataset, frame) for env, frame in frames.items())))
    # Each comparison is another chance of a false alarm, so they share the allowance.
    confidence = 1 - (1 - config.confidence) / max(len(paired), 1)
    rows = []
    for against, env, run_id, frame in paired:
        result = compare(frame, confidence)
        regressed = result.interval is not None and result.interval[1] < -config.min_drop
        figures = asdict(result) | {"confidence": confidence, "regressed": regressed}
        rows.append({"against": against, "env": env, "run_id": run_id, **figures})
    return rows


def describe(name: str, rows: list[dict[str, Any]]) -> str:
    """An environment that fell against both runs is named once."""
    fallen: dict[str, dict[str, Any]] = {}
    for row in rows:
        if row["regressed"]:
            fallen.setdefault(row["env"], row)
    falls = [
        f"{row['env']} fell from {row['baseline']:.3f} to {row['candidate']:.3f} against the {row['against']} run "
        f"(on {row['tasks']} tasks, the {interval_name(row['confidence'])} of the change is "
        f"{interval(row['interval'], signed=True)})."
        for row in fallen.values()
    ]
    if falls:
        return " ".join([f"{name} regressed.", *falls])
    return f"{name} shows no regression." if rows else f"{name} has no earlier night to be compared with."
