"""What the page holds. test_in_a_browser.py checks what it does."""

import json
import re
import shutil
from pathlib import Path

import pytest

from blocks.files import write_json, write_json_lines
from rollflow import secrets
from rollflow.charts import line_chart
from rollflow.records import Outcome
from tests.support.curation import assistant, episode, jsonl, rllm_episode, rllm_run, rollflow_run, transcript, user
from tests.support.files import write
from tests.support.page import Page


@pytest.fixture
def run(tmp_path):
    folder = rollflow_run(tmp_path / "run", [episode("a"), episode("b")])
    record = json.loads((folder / "run.json").read_text())
    write_json(folder / "run.json", record | {"name": "demo", "command": "train", "status": "done"})
    return folder


def test_every_transcript_of_every_round_is_there(cli, run):
    for root in (run, run / "rounds/1"):
        for side in ("incumbent", "candidate"):
            shutil.copytree(run / "envs", root / "gate" / side / "envs")
    write_json_lines(run / "gate/incumbent/envs/maths/scores.jsonl", [Outcome("a", 0, 0.0), Outcome("b", 0, 1.0, True)])
    (run / "training").mkdir()
    played = {"step": 7, "env": "maths", "outcome": Outcome("a", 0, 0.5), "episode": episode("a").to_json()}
    write_json_lines(run / "training/episodes.jsonl", [played])
    write(run / "envs/unfinished/episodes.jsonl", json.dumps(episode("c").to_json()) + "\n")

    assert "12 transcripts" in cli("report", run, "--html").out
    page = Page()
    gates = {f"{stem}gate {side}": 2 for stem in ("", "round 1 ") for side in ("incumbent", "candidate")}
    assert page.sets == {"rollouts": 3, "training": 1, **gates}
    assert [row[3:9] for row in page.rows[2:4]] == [
        ["unfinished", "c", 0, None, None, "unscored"],
        ["maths", "a", 0, 7, 0.5, "failed"],
    ]
    assert [(flip["pair"], flip["task_id"], flip["change"]) for flip in page.flips] == [("gate", "a", "fixed")]


def test_artifacts_keep_their_order_and_only_charts_become_images(cli, run):
    write(run / "artifacts/100-promote.md", "<img src=a> ![b](b.png) [c](c.html) <script>d</script>")
    write(run / "artifacts/20-train-round-2.md", line_chart({"loss": [(1, 2)]}))
    write(run / "artifacts/notes.md", "not a stage's")
    cli("report", run, "--html", "out/page.html")
    page = Page("out/page.html")
    assert page.sections == ["result", "train round 2", "promote"]
    assert "&lt;img src=a&gt; ![b](b.png) [c](c.html) &lt;script&gt;d" in page.html
    assert re.findall(r'<img src="(.*?),', page.html) == ["data:image/svg+xml;base64"]


def test_a_run_without_scores_has_a_page(cli, run):
    shutil.rmtree(run / "envs")
    write_json(run / "run.json", json.loads((run / "run.json").read_text()) | {"envs": {}, "status": "failed"})
    write_json(run / "summary.json", {"failures": ["train: out of memory"]})
    assert cli("report", run, "--html", "--json").json["html"] == str(Path("report.html").absolute())
    assert "out of memory" in Page().html
    assert "no scores to pair" in cli("report", run, run, "--html", status=3).err


def test_two_files_of_another_tool_are_paired_across_blocks(cli, tmp_path):
    def results(name, passes):
        return jsonl(tmp_path / name, [transcript(str(n), n in passes, f"{name} {n} " * 800) for n in range(40)])

    cli("report", results("old.jsonl", {1, 2}), results("new.jsonl", {2, 3}), "--html")
    page = Page()
    assert (page.sets, len(page.data) > 2) == ({"A rollouts": 40, "B rollouts": 40}, True)
    assert [(flip["task_id"], flip["change"]) for flip in page.flips] == [("1", "broken"), ("3", "fixed")]
    for row in page.rows:
        assert page.content(row)["messages"][1]["text"].startswith(f"{row[3]}.jsonl {row[4]} ")


def test_each_agent_of_an_episode_is_there(cli, tmp_path):
    stored = rllm_episode("t:0", [user("q"), assistant("solved")])
    stored["trajectories"].append({"name": "judge", "steps": [{"chat_completions": [user("q"), assistant("judged")]}]})
    cli("report", rllm_run(tmp_path / "rllm", [({"idx": 0, "reward": 1}, stored)]), "--html")
    said = {row[0]: row[-1] for row in Page().rows}
    assert said == {"rollouts": "solved", "agent solver": "solved", "agent judge": "judged"}


def test_a_key_in_another_tools_results_is_masked(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_known", ())
    monkeypatch.setenv("TEACHER_KEY", "sk-0123456789abcdef")
    cli("report", jsonl(tmp_path / "t.jsonl", [transcript("a", 1, "x" * 100 + "sk-0123456789abcdef \ud83d")]), "--html")
    assert "sk-0" not in json.dumps(Page().data)
    assert Page().rows[0][-1].endswith("*** \ud83d")


def test_a_failure_overwrites_nothing(cli, run, tmp_path):
    other = jsonl(tmp_path / "other.jsonl", [transcript("a", 1)])
    assert "name both before --html" in cli("report", run, "--html", other, status=2).err
    assert json.loads(other.read_text()) == transcript("a", 1)

    write("report.html", "the last report")
    write(run / "envs/maths/episodes.jsonl", "{\n{\n")
    assert "line 1 is damaged" in cli("report", run, "--html", status=2).err
    assert [path.read_text() for path in tmp_path.glob("*.html")] == ["the last report"]
