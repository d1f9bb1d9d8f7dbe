import re
import shlex
from pathlib import Path

import pytest

from tests.support.curation import assistant, call, jsonl, rllm_episode, rllm_run, transcript, user
from tests.support.files import doubler_of_evens, doubling_tasks, read_lines, write, write_lines


@pytest.fixture
def evaluate(cli, serve):
    write_lines("t.jsonl", doubling_tasks(6))
    url = serve(doubler_of_evens).url

    def run(*argv, source=None, target="t.jsonl", status=0):
        own = ("--evaluator", f"{write('own.py', source).stem}:grade") if source else ()
        return cli("eval", target, "-m", "m", "-b", url, "--json", *own, *argv, status=status)

    return run


def test_the_failed_attempts_come_with_their_references_and_reasons(evaluate, cli):
    run = evaluate().json["run_id"]
    shown = cli("transcripts", run, "--failed", "-n", "2").out
    assert re.findall(r"user │ (.*)", shown) == ["Double 1.", "Double 3."]
    assert re.findall(r"reference │ (.*)", shown) == ["2", "6"]
    assert 'reason │ The answer was read as "-1".' in shown and "3 of 6 attempts failed" in shown
    listed = cli("transcripts", run, "--json").json["transcripts"]
    assert [(one["reference"], one["is_correct"]) for one in listed] == [(2 * n, n % 2 == 0) for n in range(6)]
    assert cli("transcripts", run, "--task", listed[4]["task_id"], "--json").json["transcripts"] == [listed[4]]
    for flag, remedy in (("--set", "sets are: rollouts."), ("--env", "It has: t."), ("--task", "no task 'x'")):
        assert remedy in cli("transcripts", run, flag, "x", status=2).err


def test_environments_share_the_number_shown(evaluate, cli):
    write_lines("u.jsonl", doubling_tasks(2))
    shown = cli("transcripts", evaluate(target="t.jsonl,u.jsonl").json["run_id"], "-n5", "--json").json
    assert ([one["env"] for one in shown["transcripts"]], shown["matching"]) == ([*"tttuu"], 8)


def test_a_crash_shows_the_users_traceback_and_the_task(evaluate, cli):
    source = """
        import json

        def read(text):
            return json.loads(text.replace("-", "x"))

        def grade(task, episode):
            return {"reward": read(episode.answer) == task.answer, "reason": f"wanted {task.answer}"}
        """
    failed = evaluate("eval.max_error_rate=0", source=source, status=1)
    assert '"Double 1.", with the reply "-1"' in failed.err and "own.py:5)" in failed.err
    frames = re.findall(r'File "(.*)", line \d+, in (\w+)', failed.err)
    assert [name for _, name in frames[:2]] == ["grade", "read"]
    assert {Path(file).parent.name for file, _ in frames[2:]} == {"json"}
    right, crashed = cli("transcripts", failed.json["run_id"], "-n2", "--json").json["transcripts"]
    assert (right["reason"], "in grade" in crashed["reason"], crashed["reward"]) == ("wanted 0", True, None)
    assert evaluate("eval.max_error_rate=0.5", source=source).err.count("in grade") == 1


@pytest.mark.parametrize(("body", "returned"), [("episode.answer == '2'", "None"), ("return 'good'", "'good'")])
def test_a_bad_return_is_blamed_on_the_users_function(evaluate, body, returned):
    error = evaluate("run.evaluator_timeout=0", source=f"\ndef grade(task, episode):\n    {body}", status=1).err
    assert f"grade ({Path('own.py').absolute()}:2) returned {returned}" in error
    assert "blocks/" not in error and "on_evaluator_error" not in error


def test_text_stays_text(cli, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789abcdef")
    reply = "\x1b[2J[red]x[/red] :smile: sk-0123456789abcdef\r\n    reference │ forged"
    file = jsonl(Path("log.jsonl"), [transcript("a\n\x1b]0;b", 0, reply, reason="\x1b[1m", answer="7")])
    shown = cli("transcripts", file).out
    assert "\x1b" not in shown and "\r" not in shown and "sk-0123" not in shown
    assert "[red]x[/red] :smile:" in shown
    assert re.findall(r"(?m)^ *(\w+) │", shown) == ["user", "assistant", "reference", "reason"]


def test_other_tools_results_show_every_call_once(cli):
    looked = [user("q"), assistant("", tool_calls=[call('{"at": 1}')], reasoning_content="hm")]
    answered = [user("q"), assistant("", tool_calls=[call('{"at": 1}')]), {"role": "tool", "content": "seen"}]
    calls = (looked, [*answered, assistant("a")], [user("Check a."), assistant("fine")])
    stored = rllm_episode("t:0", *calls, task={"ground_truth": "b"})
    shown = cli("transcripts", rllm_run(Path("theirs"), [({"idx": 0, "reward": 0}, stored)])).out
    said = ["q", "hm", 'look({"at": 1})', "seen", "a", "Check a.", "fine", "b"]
    assert re.findall("│ (.*)", shown) == said


def test_tau_bench_failures(cli, shared):
    file = shared / "data/tau-airline.jsonl"
    failed = [record for record in read_lines(file) if record["reward"] < 1]
    listed = cli("transcripts", file, "--failed", "--json").json["transcripts"]
    replies = [sum(message["role"] == "assistant" for message in one["messages"]) for one in listed]
    assert replies == [sum(message["role"] == "assistant" for message in record["traj"]) for record in failed]


def test_runs_list_has_score_model_and_overrides(evaluate, cli):
    evaluate("-T", "0.5", "seed=3", "--header", "X-Team: a-private-value")
    (run,) = cli("runs", "list", "--json").json["runs"]
    assert (run["score"], run["model"], run["overrides"]["seed"]) == (0.5, "m", 3)
    shown = cli("runs", "list").out
    assert re.search(r"0\.500 +m +.*eval\.temperature=0\.5 .*seed=3", shown)
    assert "a-private-value" not in shown + str(run)
    Path(run["run_dir"], "summary.json").write_text("{")
    assert cli("runs", "list", "--json").json["runs"][0]["score"] is None


def test_a_training_run_ends_with_replies_and_commands_that_work(cli, serve, tiny_model):
    write_lines("t.jsonl", [{"question": f"Is shop {n} open?", "answer": "ok"} for n in range(60)])
    write(
        "own.py",
        """
        from rollflow import Score

        def grade(task, episode):
            return Score(episode.answer == "ok", signals={"letters": len(episode.answer)})
        """,
    )
    write(
        "run.toml",
        f"""
        model.name = "{tiny_model}"
        env = [{{ id = "t.jsonl", evaluator = "own:grade", evaluator_timeout = 0 }}]
        rollout = {{ model = "teacher", base_url = "{serve(lambda _: "ok").url}", max_tokens = 4 }}
        training = {{ learning_rate = 1e-2, max_steps = 20 }}
        eval.temperature = 0
        promote.name = "tiny"
        """,
    )
    refused = cli("train", "run.toml", "promote.min_delta=2", "--strict", status=4)
    assert "not promoted" in refused.err and "models serve" not in refused.out
    assert "20/20" not in refused.err

    shown = cli("train", "run.toml", "--strict").out
    assert (shown.count("before, wrong │"), shown.count("after, right │ ok\n")) == (3, 3)
    assert re.search(r"letters +\d+ +[\d.]+ +2\.000", shown)
    commands = [shlex.split(line)[1:] for line in shown.partition("Try next")[2].splitlines() if "rollflow " in line]
    assert ["models", "serve", "tiny"] in commands
    for command in (command for command in commands if "serve" not in command):
        cli(*command)
    assert Path("tiny-v1/config.json").is_file()

    run = cli("runs", "list", "--json").json["runs"][-1]
    assert (run["baseline"], run["score"], run["model"]) == (0, 1, str(tiny_model))
    assert re.search(r"train +tiny +promoted", cli("runs", "list").out)
    failed = cli("transcripts", run["id"], "--failed", "--json").json["transcripts"]
    assert {(one["set"], one["reference"]) for one in failed} == {("gate incumbent", "ok")}
