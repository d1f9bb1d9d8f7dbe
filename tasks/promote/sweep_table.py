"""A sweep's trials as a table, for the terminal, Prefect and the model card."""

import json
from collections.abc import Mapping
from typing import Any

from rollflow import markdown
from rollflow.wording import counted


def written(value: Any) -> str:
    """In full: as figures, 1e-3 and 1.2e-3 would look alike."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def sweep_title(sweep: Mapping[str, Any]) -> str:
    on = counted(sweep["tasks"], "validation task") if "tasks" in sweep else "the validation rows"
    return f"Sweep of {counted(len(sweep['trials']), 'trial')}, compared on {on}"


def sweep_rows(sweep: Mapping[str, Any]) -> tuple[list[str], list[list[Any]]]:
    """The header, and a row for each trial."""

    def row(trial: Mapping[str, Any]) -> list[Any]:
        score = markdown.figure(trial["score"]) + (f" ± {trial['stderr']:.3f}" if trial.get("stderr") else "")
        outcome = "winner" if trial["trial"] == sweep["winner"]["trial"] else "failed" if "error" in trial else ""
        return [trial["trial"], *map(written, trial["values"].values()), trial.get("final_loss"), score, outcome]

    score = "reward ± standard error" if "tasks" in sweep else "validation loss"
    return ["trial", *sweep["winner"]["values"], "final loss", score, ""], list(map(row, sweep["trials"]))


def sweep_remarks(sweep: Mapping[str, Any]) -> list[str]:
    failed = (f"Trial {trial['trial']} failed: {trial['error']}" for trial in sweep["trials"] if "error" in trial)
    return [*failed, sweep["reason"]]


def sweep_section(sweep: Mapping[str, Any], heading: str) -> str:
    remarks = map(markdown.escape, sweep_remarks(sweep))
    return "\n\n".join([f"{heading} {sweep_title(sweep)}", markdown.table(*sweep_rows(sweep)), *remarks])
