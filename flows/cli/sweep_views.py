"""How a sweep looks in the terminal."""

from collections.abc import Callable, Mapping
from typing import Any

from flows.cli.terminal import say, show_table
from rollflow.wording import counted
from tasks.promote.sweep_table import sweep_remarks, sweep_rows, sweep_title, written


def show_sweep(sweep: Mapping[str, Any]) -> None:
    say(sweep_title(sweep), "bold")
    show_table(*sweep_rows(sweep))
    for remark in sweep_remarks(sweep):
        say(remark)
    say()


def show_planned_sweep(sweep: Mapping[str, Any], describe: Callable[[Mapping[str, Any]], str]) -> None:
    def row(trial: Mapping[str, Any]) -> list[Any]:
        known = (trial[part] for part in ("sft", "training") if part in trial and "unknown" not in trial[part])
        return [trial["trial"], *map(written, trial["values"].values()), " ".join(map(describe, known))]

    say(f"\nSweep of {counted(len(sweep['trials']), 'trial')}", "bold")
    show_table(["trial", *sweep["trials"][0]["values"], ""], list(map(row, sweep["trials"])))
