"""Tonight's comparisons, and the trend."""

import time
from typing import Any

from rollflow import markdown
from rollflow.charts import interval_chart, line_chart
from tasks.compare.history import Night

_NIGHTS_LISTED = 30


def artifact(verdict: dict[str, Any], nights: list[Night], min_drop: float) -> str:
    trend = {
        env: [(at, night["envs"][env]["mean_reward"]) for at, night in enumerate(nights, 1) if env in night["envs"]]
        for env in nights[-1]["envs"]
    }
    listed = [
        [at, time.strftime("%Y-%m-%d %H:%M", time.gmtime(night["time"])), night["run_id"], _models(night), _flag(night)]
        for at, night in enumerate(nights, 1)
    ]
    return markdown.document(
        f"# {markdown.escape(verdict['name'])}: {'a regression' if verdict['regressed'] else 'no regression'}",
        markdown.escape(verdict["reason"]),
        *(_against(against, verdict["comparisons"], min_drop) for against in ("previous", "baseline")),
        "## Mean reward, night by night",
        line_chart(trend, "night"),
        markdown.table(["night", "UTC", "run", "model", "verdict"], reversed(listed[-_NIGHTS_LISTED:])),
    )


def _against(against: str, comparisons: list[dict[str, Any]], min_drop: float) -> str:
    if not (rows := [row for row in comparisons if row["against"] == against]):
        return ""
    cells = [
        [r["env"], r["baseline"], r["candidate"], r["delta"], markdown.interval(r["interval"], signed=True), _flag(r)]
        for r in rows
    ]
    interval = markdown.interval_name(rows[0]["confidence"])
    changes = {row["env"]: (row["delta"], row["interval"]) for row in rows}
    return markdown.document(
        f"## Against the {against} run",
        markdown.escape(rows[-1]["run_id"]),
        markdown.table(["environment", "then", "tonight", "change", interval, "verdict"], cells),
        interval_chart(changes, f"change and its {interval}; a bar wholly left of the dark line regressed", -min_drop),
    )


def _models(night: Night) -> str:
    return ", ".join(dict.fromkeys(str(figures["model"]) for figures in night["envs"].values()))


def _flag(result: dict[str, Any]) -> str:
    return "REGRESSED" if result["regressed"] else "ok"
