"""`rollflow runs ...`"""

import argparse
import json
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from blocks.files import remove, rollflow_home
from blocks.storage import Store, discard
from blocks.storage.run_folder import UNREADABLE, RunFolder
from blocks.storage.shared import mirror_of
from flows.cli.result import Result
from flows.cli.terminal import say
from flows.cli.views import show_summary
from rollflow.errors import BadInput, Missing, RollflowError, did_you_mean
from rollflow.markdown import figure
from rollflow.wording import counted, excerpt

# Paid work that no finished stage points to yet: what a killed run resumes from.
_RESUMABLE = ("ledgers", "unfinished")
# No lock says whether another machine is using the shared store, so what is this new stays.
_SHARED_GRACE_SECONDS = 7 * 86_400


def list_runs(_: argparse.Namespace) -> Result:
    runs = sorted(map(_listed, RunFolder.all()), key=lambda run: run["started"])
    return Result({"runs": runs}, lambda: _show_runs(runs) if runs else say("No runs yet."))


def _show_runs(runs: list[dict[str, Any]]) -> None:
    """Not a table, which would fold ids and overrides to fit a narrow terminal."""
    rows, overrides = [["id", "command", "name", "status", "score", "model"]], ["overrides"]
    for run in runs:
        score = figure(run["score"]) if run["baseline"] is None else f"{run['baseline']:.3f}→{run['score']:.3f}"
        score += f" ({counted(run['errors'], 'error')})" if run["errors"] else ""
        status = "promoted" if run["promoted"] and run["status"] == "done" else run["status"]
        name = run["promote_name"] or run["name"]  # Every project of `init` has a run.toml.
        rows.append([run["id"], run["command"], name, status, score, figure(run["model"])])
        changed = ((key.removesuffix(".0.name"), v) for key, v in run["overrides"].items() if v != run["model"])
        overrides.append(" ".join(f"{key}={excerpt(v if isinstance(v, str) else json.dumps(v))}" for key, v in changed))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for at, (row, changed) in enumerate(zip(rows, overrides, strict=True)):
        line = "  ".join(map(str.ljust, row, widths))
        if sys.stdout.isatty():
            say(line.rstrip(), "" if at else "bold")
            if at and changed:
                say(f"    {changed}", "dim")
        else:
            say(f"{line}  {changed}".rstrip())
    say("\nscore: the mean reward; after training, incumbent→candidate on held-out tasks.", "dim")


def _listed(run: RunFolder) -> dict[str, Any]:
    """With several environments, an eval's score is the mean of theirs."""
    record = {key: value for key, value in run.record().items() if key not in ("format", "uses", "lines")}
    summary, trained, promote_name = {}, None, None
    with suppress(BadInput):  # `runs show` says that it is damaged.
        summary = run.summary()
    with suppress(OSError, *UNREADABLE):
        config = json.loads((run.path / "config.json").read_bytes())
        trained, promote_name = config["model"]["name"], config["promote"]["name"]
    promotion, trains = summary.get("promotion", {}), record["command"] == "train"
    means = [mean for figures in summary.get("envs", {}).values() if (mean := figures["mean_reward"]) is not None]
    evaluated = dict.fromkeys(filter(None, (about.get("model") for about in record["envs"].values())))
    return {"overrides": {}, **record} | {
        "status": run.status(),
        "run_dir": str(run.path),
        "model": trained if trains else ", ".join(evaluated) or None,
        "score": promotion.get("candidate") if trains else sum(means) / len(means) if means else None,
        "errors": 0 if trains else sum(figures["errors"] for figures in summary.get("envs", {}).values()),
        "baseline": promotion.get("baseline"),
        "promote_name": promote_name if trains else None,
        "promoted": promotion.get("promoted"),
    }


def show(arguments: argparse.Namespace) -> Result:
    run = RunFolder.find(arguments.run)
    if run is None:
        hint = did_you_mean(arguments.run, (known.path.name for known in RunFolder.all()))
        raise Missing(f"There is no run {arguments.run!r}.{hint} `rollflow runs list` shows them.")
    summary = {"run_id": run.id, "run_dir": str(run.path), "status": run.status(), "stages": []} | run.summary()

    def show() -> None:
        say(f"{summary['run_id']}: {summary['status']}", "bold")
        for line in (*summary.get("notices", ()), *summary.get("failures", ())):
            say(str(line))
        show_summary(summary)

    return Result(summary, show)


def collect_garbage(arguments: argparse.Namespace) -> Result:
    """The registry and registered datasets hold their own copies, and are never touched."""
    if arguments.older_than is not None and not arguments.older_than >= 0:
        raise BadInput("--older-than is a number of days, 0 or more.")

    def refuse() -> None:
        raise RollflowError("A run is using the store. Try again when it has ended.")

    store = Store()
    cutoff = 0.0 if arguments.older_than is None else time.time() - arguments.older_than * 86_400
    with store.alone(refuse):
        records = {run.path: run.record() for run in RunFolder.all()}
        old_runs = [path for path, record in records.items() if record["started"] < cutoff]
        used = {name for path, record in records.items() if path not in old_runs for name in record.get("uses", ())}
        unused = [
            folder
            for folder in store.folders()
            if f"{folder.parent.name}/{folder.name}" not in used
            and (folder.parent.name not in _RESUMABLE or _last_written(folder) < cutoff)
        ]
        files = [file.stat() for folder in (*old_runs, *unused) for file in folder.rglob("*") if file.is_file()]
        size = sum({file.st_ino: file.st_size for file in files}.values())
        shared = _unused_shared(store, used, cutoff)
        if not arguments.dry_run:
            for folder in (*old_runs, *shared):
                discard(folder)
            notes = (note for note in rollflow_home().glob("digests/rollouts-*") if note.stat().st_mtime < cutoff)
            for path in (*unused, *notes, store.root / "locks"):
                remove(path)
    data = {
        "runs": [path.name for path in old_runs],
        "outputs": len({*unused, *shared}),
        "bytes": size + sum(shared.values()),
        "dry_run": arguments.dry_run,
    }
    verb = "Would remove" if arguments.dry_run else "Removed"
    return Result(
        data,
        lambda: say(
            f"{verb} {counted(len(old_runs), 'run')} and {counted(data['outputs'], 'stored output')}: "
            f"{data['bytes'] / 1e6:,.1f} MB."
        ),
    )


def _unused_shared(store: Store, used: set[str], cutoff: float) -> dict[Path, int]:
    """The size of each."""
    mirror, folders = mirror_of(store.root), defaultdict(list)
    for name, stored in mirror.listing().items() if mirror else ():
        folders["/".join(name.split("/")[:2])].append(stored)
    recent = time.time() - _SHARED_GRACE_SECONDS
    return {
        store.root / name: sum(stored.size for stored in objects)
        for name, objects in folders.items()
        if name not in used
        and max(stored.written for stored in objects) < (min(cutoff, recent) if name.startswith(_RESUMABLE) else recent)
    }


def _last_written(folder: Path) -> float:
    return max(path.stat().st_mtime for path in (folder, *folder.rglob("*")))
