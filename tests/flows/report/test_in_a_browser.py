"""A real run with a hostile teacher, in the Prefect UI and in the HTML report."""

import io
import json
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, chdir, redirect_stdout

import httpx
import pytest

from blocks.files import locked, write_json
from blocks.storage.run_folder import RunFolder
from flows.cli.main import run_command
from rollflow.messages import normalize
from rollflow.records import Episode
from tests.support.browser import CHROMIUM, open_tab, prefect_ui
from tests.support.curation import assistant, call, episode, jsonl, rollflow_run, transcript, user
from tests.support.endpoint import Endpoint, Raw, question
from tests.support.files import number_asked, write, write_lines
from tests.support.waiting import eventually

pytestmark = [pytest.mark.outside, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")]

ENVS = ("left", "right")
HOSTILE = [
    "<think>in the answer</think>",
    '<img src="trap.png" onerror="window.ran = 1">',
    "<script>window.ran = 1</script>",
    "</script><!--",
    "````",
    "![a](trap.png) `code` **bold**",
]
TEXT = "\n".join(["Well.", *HOSTILE])
# Prefect draws its graph on a canvas. PixiJS offers this hook to its developer tools.
KEEP_THE_GRAPH = "globalThis.__PIXI_APP_INIT__ = (app) => { globalThis.graph = app }"
LABELS_ONCE_IN_TWO_ROWS = """() => {
    const under = (node) => [node, ...node.children.flatMap(under)];
    const labels = globalThis.graph ? under(graph.stage).filter((node) => node.text && node.visible) : [];
    const places = Object.fromEntries(labels.map((node) => [node.text, node.getBounds().rectangle]));
    const [left, right] = [places["rollout left"], places["rollout right"]];
    return left && right && places.promote && Math.abs(left.y - right.y) > left.height && places;
}"""


def command(*argv):
    with redirect_stdout(io.StringIO()) as out:
        assert run_command([*map(str, argv), "--json"]) == 0
    return json.loads(out.getvalue())


def hostile_teacher():
    asking = {env: threading.Event() for env in ENVS}

    def reply(request):
        # Neither environment is answered until both have asked, so they must run at once.
        asking[question(request).split()[0]].set()
        assert all(event.wait(120) for event in asking.values())
        if number_asked(request) % 5 == 0:
            return Raw(400, json.dumps({"error": {"message": HOSTILE[1]}}))
        return {"reasoning_content": "pondering", "content": f"{TEXT}\n{number_asked(request) % 2}"}

    return Endpoint(reply)


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    """The UI's address, the run's summary, and its report."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    folder, teacher = tmp_path_factory.mktemp("browser"), hostile_teacher()
    with (
        prefect_ui(tmp_path_factory.mktemp("prefect-ui")) as url,
        temporary_settings({PREFECT_API_URL: f"{url}/api"}),
    ):
        with pytest.MonkeyPatch.context() as patch, chdir(folder):
            patch.setenv("ROLLFLOW_HOME", str(folder / "home"))
            for env in ENVS:
                write_lines(f"{env}.jsonl", [{"question": f"{env} {n}\n{TEXT}", "answer": TEXT} for n in range(30)])
            write("odd.py", "def reward(task, episode):\n    return float(episode.answer.endswith('1'))\n")
            write(
                "run.toml",
                f"""
                model.name = "{tiny_model}"
                env = ["left.jsonl", "right.jsonl"]
                run.evaluator = "odd:reward"
                rollout = {{ model = "t", base_url = "{teacher.url}", num_examples = 10, max_error_rate = 0.5 }}
                training.max_steps = 2
                eval = {{ max_examples = 2, max_tokens = 4 }}
                """,
            )
            summary = command("train", "run.toml")
            report = command("report", summary["run_id"], "--html")["html"]
        teacher.close()
        yield url, summary, f"file://{report}"


def count_nodes(summary):
    return sum(1 + len(stage.get("gate", ())) for stage in summary["stages"])


def assert_only_text(tab, allowed):
    assert [url for url in tab.requests if "trap" in url or not url.startswith((allowed, "data:", "blob:"))] == []
    assert tab.page.locator("img[src*=trap], think").count() == 0
    assert tab.page.evaluate("window.ran") is None


def assert_readable(title, shown):
    """By `expect`, which waits: Prefect may take an artifact off the page and draw it again."""
    from playwright.sync_api import expect

    stage = title.split()[0]
    expected = {
        "resolve": ["Resolved config", "training.max_steps"],
        "dataset": ["First held-out tasks", *HOSTILE],
        "rollout": HOSTILE,
        "score": ["95% interval", "Best", "Worst", "Errors", "pondering", *HOSTILE],
        "curate": ["user (context)", *(f"█ {line}" for line in HOSTILE)],
        "train": ["final loss"],
        "promote": ["incumbent", "95% interval", *ENVS],
        "gate": ["95% interval"] if "score" in title else [],
    }
    for words in expected[stage]:
        expect(shown, title).to_contain_text(words, use_inner_text=True)
    if stage in ("curate", "train"):
        expect(shown.locator("img").first, title).not_to_have_js_property("naturalWidth", 0)
    shown.locator("img").evaluate_all("images => Promise.all(images.map(image => image.decode()))")


def test_the_prefect_graph_has_the_environments_side_by_side(run):
    url, summary, _ = run
    with open_tab(url, 1000, 600) as tab:
        tab.page.add_init_script(KEEP_THE_GRAPH)
        tab.page.goto(f"{url}/v2/runs/flow-run/{summary['prefect']['flow_run_id']}")
        drawn = tab.page.wait_for_function(LABELS_ONCE_IN_TWO_ROWS, polling=500).json_value()
        graph = httpx.get(next(asked for asked in tab.requests if "graph-v2" in asked), trust_env=False).json()
    nodes = {node["label"]: node for _, node in graph["nodes"]}
    assert len(nodes) == count_nodes(summary) == 19
    assert nodes.keys() <= drawn.keys()
    left, right = (nodes[f"rollout {env}"] for env in ENVS)
    assert max(left["start_time"], right["start_time"]) < min(left["end_time"], right["end_time"])


def test_each_artifact_is_readable_in_prefect(run):
    url, summary, _ = run
    artifacts = httpx.post(f"{url}/api/artifacts/filter", json={}, trust_env=False).json()
    assert len(artifacts) == count_nodes(summary)
    with open_tab(url) as tab:
        tab.page.goto(f"{url}/v2/artifacts/artifact/{artifacts[0]['id']}")
        shown = tab.page.locator(".prose:has(h1)")
        for artifact in artifacts:
            # Within the app: loading it afresh takes seconds.
            tab.page.evaluate("id => history.pushState(history.state, '', id)", artifact["id"])
            heading = artifact["data"].partition("\n")[0].removeprefix("# ").replace("\\", "")
            shown.get_by_role("heading", name=heading, exact=True).wait_for()
            assert_readable(artifact["description"], shown)
            assert_only_text(tab, url)


def test_the_report_shows_the_same_and_every_transcript(run):
    from playwright.sync_api import expect

    _, summary, report = run
    with open_tab(report) as tab:
        page = tab.page
        page.goto(report)
        sections = page.locator("section").all()[1:]
        assert len(sections) == count_nodes(summary)
        for section in sections:
            assert_readable(section.locator(".stage").text_content(), section)

        page.click("#tab-transcripts")
        expect(page.locator("#count")).to_have_text("1–28 of 28")
        page.select_option("[name=status]", "error")
        expect(page.locator(".entry")).to_have_count(sum(env["errors"] for env in summary["envs"].values()))
        expect(page.locator("#detail .alert")).to_contain_text("<img src=")
        page.select_option("[name=set]", "rollouts")
        page.select_option("[name=env]", "right")
        page.select_option("[name=status]", "passed")
        expect(page.locator(".entry")).to_have_count(summary["envs"]["right"]["correct"])
        expect(page.locator("#detail .reasoning .text")).to_have_text("pondering")
        assert page.locator("#detail .assistant > .text").inner_text() == f"{TEXT}\n1"
        assert_only_text(tab, report)
        assert tab.errors == []

        # Were markup ever to get in, the page's policy would still stop it.
        with page.expect_console_message(lambda line: "inline event handler" in line.text):
            page.evaluate("markup => document.body.insertAdjacentHTML('beforeend', markup)", HOSTILE[1])
        assert page.evaluate("window.ran") is None


def test_search_links_and_flips_in_a_large_comparison(cli, tmp_path):
    from playwright.sync_api import expect

    def results(name, failing):
        return jsonl(tmp_path / name, [transcript(f"t{n}", n != failing, f"{name} ({n}) " * 20) for n in range(3000)])

    cli("report", results("old.jsonl", 7), results("new.jsonl", 2999), "--html")
    report = (tmp_path / "report.html").as_uri()
    with open_tab(report) as tab:
        page = tab.page
        page.goto(f"{report}#view=transcripts")
        page.click("#next")
        expect(page.locator("#count")).to_have_text("51–100 of 6,000")
        page.fill("[name=q]", "NEW.jsonl (2998)")
        expect(page.locator("#count")).to_have_text("1–1 of 1")
        expect(page.locator("mark")).to_have_count(20)
        link = page.locator(".permalink").get_attribute("href")

        page.click("#tab-flips")
        expect(page.locator(".entry .badge")).to_have_text(["broken1 → 0", "fixed0 → 1"])
        page.keyboard.press("j")
        replies = page.locator(".sides .assistant")
        expect(replies).to_contain_text(["old.jsonl (7)", "new.jsonl (7)"])
        before, after = (reply.bounding_box() for reply in replies.all())
        assert before["x"] + before["width"] < after["x"]

        page.goto("about:blank")
        page.goto(report + link)
        expect(page.locator("#detail .assistant")).to_contain_text("new.jsonl (2998)")
        assert tab.errors == []


def test_every_step_of_a_rewritten_history_is_shown(cli, tmp_path):
    from playwright.sync_api import expect

    asked, looked = normalize(user("asked")), normalize(assistant("looking", tool_calls=[call('{"at": 1}')]))
    found, summed = normalize({"role": "tool", "content": "found"}), normalize(user("summed up"))
    played = Episode("t")
    played.add_step([asked], looked)
    played.add_step([asked, looked, found], normalize(assistant("forgotten")))
    played.add_step([asked, summed], normalize(assistant("answered")))
    played.intern(normalize(user("thanks")))
    RunFolder(rollflow_run(tmp_path / "run", [played])).update(name="run", command="eval", status="done")
    cli("report", tmp_path / "run", "--html")
    report = (tmp_path / "report.html").as_uri()
    with open_tab(report) as tab:
        tab.page.goto(f"{report}#view=transcripts")
        texts = [
            "asked",
            "looking",
            "found",
            "forgotten",
            "Step 3 was given a rewritten history",
            "summed up",
            "answered",
            "thanks",
        ]
        expect(tab.page.locator(".message > .text, .rewritten")).to_have_text(texts)
        expect(tab.page.locator(".call .text")).to_have_text('look {"at": 1}')
        tab.page.click(".kept summary")
        expect(tab.page.locator(".kept .text")).to_have_text(["asked"])


def test_a_followed_page_keeps_itself_current_and_the_readers_place(tmp_path):
    from playwright.sync_api import expect

    run = RunFolder(rollflow_run(tmp_path / "run", [episode(str(n), f"reply {n}\n" * 200) for n in range(3)]))
    run.update(name="run", command="train", status="running")
    write(run.path / "artifacts/05-late.md", "line\n\n" * 200)
    path = tmp_path / "a #1.html"
    argv = [sys.executable, "-c", "from flows.cli.main import main; main()", "report", run.path, "--html", path]
    with ExitStack() as alive, open_tab(tmp_path.as_uri()) as tab:
        alive.enter_context(locked(run.liveness_lock))
        follower, page = subprocess.Popen([*argv, "--follow"]), tab.page
        eventually(lambda: path.exists() or follower.poll() is not None, "the page is written")
        copy = write(tmp_path / "sent/copy.html", path.read_text())
        page.goto(path.as_uri())
        page.evaluate("window.same = true; sections.scrollTop = 1500")
        late = page.locator("section").last
        place = late.bounding_box()["y"]

        bars = [{"label": HOSTILE[1], "done": 2, "total": 9, "note": ""}]
        write(run.path / "training/curve.jsonl", '{"step": 1, "loss": 2.5}\n{"step": 2, "loss": 1.5}\n')
        write(run.path / "artifacts/01-early.md", "line\n\n" * 20)
        write_json(run.path / "progress.json", {"format": 1, "stages": [["train", "running"]], "bars": bars})
        expect(page.locator(".bar")).to_contain_text(f"{HOSTILE[1]} 2 of 9")
        expect(page.locator(".tiles")).to_contain_text("2.500 → 1.500")
        assert page.evaluate("window.same") and late.bounding_box()["y"] == pytest.approx(place, abs=1)

        page.click("#tab-transcripts")
        page.keyboard.press("j")
        expect(page.locator("#detail")).to_contain_text("reply 1")
        page.evaluate("detail.scrollTop = 700")
        assert tab.errors == []
        run.update(status="done")
        assert follower.wait(120) == 0
        expect(page.locator("html")).not_to_have_attribute("data-version", re.compile(""))
        expect(page.locator("#detail")).to_contain_text("reply 1")
        expect(page.locator("#detail")).to_have_js_property("scrollTop", 700)

        page.goto(copy.as_uri())
        expect(page.locator("#following")).to_have_text("No longer updated")
        assert page.evaluate("window.ran") is None
