from pathlib import Path

import pytest

from tests.support.endpoint import question
from tests.support.files import doubler, doubling_tasks, read_lines, write, write_lines


@pytest.fixture
def teacher(serve):
    return serve(doubler)


@pytest.fixture
def evaluate(cli, teacher):
    """The run file and its plug-ins lie in a folder that is not the working one."""
    write_lines("project/t.jsonl", doubling_tasks(4))

    def call(text, *argv, status=0):
        write("project/run.toml", text)
        return cli("eval", "project/run.toml", "-m", "m", "-b", teacher.url, "--json", *argv, status=status)

    return call


@pytest.mark.usefixtures("prefect_api")
def test_an_rllm_agent_is_recorded_through_its_base_url(evaluate, teacher):
    write(
        "project/agents.py",
        """
        import json, urllib.request

        class Twice:
            def __init__(self, again):
                self.again = again

            async def arun(self, task, config):  # Blocks its loop, as such agents often do.
                messages = [{"role": "user", "content": task.instruction}]
                for follow_up in (self.again + task.instruction, None):
                    body = json.dumps({"model": config.model, "messages": messages, **config.sampling_params})
                    request = urllib.request.Request(config.base_url + "/chat/completions", body.encode())
                    messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
                    messages.append({"role": "user", "content": follow_up})
                print("noise")
        """,
    )
    result = evaluate(
        '[run]\ndataset.train = "t.jsonl"\nagent = { name = "agents:Twice", args = { again = "Sure? " } }'
    )
    assert result.json["envs"]["t"]["correct"] == 4
    episode = read_lines(Path(result.json["run_dir"], "envs/t/episodes.jsonl"))[1]
    assert [message["content"][0]["text"] for message in episode["messages"]] == [
        "Double 1.",
        "2",
        "Sure? Double 1.",
    ]
    assert [step["reply"] for step in episode["steps"]] == [1, 1]
    assert episode["steps"][1]["history"] == {"keep": 1, "add": [1, 2]}


@pytest.mark.usefixtures("prefect_api")
def test_editing_a_helper_of_a_plugin_rescores_and_buys_nothing(evaluate, teacher):
    # Named like Rollflow's own packages, on purpose.
    write("project/tasks.py", "from blocks import WORTH\ndef check(task, episode):\n    return WORTH")
    write("project/blocks.py", "WORTH = 0.25")
    text = '[[env]]\nid = "t.jsonl"\nevaluator = "tasks:check"'
    assert evaluate(text).json["envs"]["t"]["mean_reward"] == 0.25
    write("project/blocks.py", "WORTH = 0.75")
    result = evaluate(text)
    assert (result.json["envs"]["t"]["mean_reward"], result.rerun, len(teacher.requests)) == (0.75, {"score"}, 4)


def test_an_evaluator_that_raises_is_an_error_and_is_tried_again(evaluate):
    write(
        "project/own.py",
        "import os\ndef check(task, episode):\n    return task.instruction != 'Double 0.' or os.stat('ready') and 1",
    )
    text = '[[env]]\nid = "t.jsonl"\nevaluator = "own:check"'
    result = evaluate(text)
    assert [result.json["envs"]["t"][key] for key in ("errors", "mean_reward")] == [1, 1.0]
    assert "FileNotFoundError" in result.err
    assert "own.py:3" in evaluate(text, "eval.max_error_rate=0", status=1).err
    write("ready", "")
    assert evaluate(text).json["envs"]["t"]["errors"] == 0


def test_weighted_evaluators_report_signals_and_a_judge_is_paid_once(evaluate, serve):
    judge = serve(lambda request: f"Hm. VERDICT: {'CORRECT' if 'Double 1.' in question(request) else 'INCORRECT'}")
    write(
        "project/own.py",
        "def size(task, episode):\n    return {'reward': 0, 'signals': {'chars': len(episode.answer)}}",
    )
    text = f"""
        [[env]]
        id = "t.jsonl"
        evaluator = [
            {{ name = "math", weight = 3 }},
            {{ name = "judge", signal = "style", args = {{ model = "j", base_url = "{judge.url}" }} }},
            {{ name = "own:size", weight = 0 }},
        ]
        """
    figures = evaluate(text).json["envs"]["t"]
    assert (figures["mean_reward"], figures["correct"]) == ((3 + 0.25) / 4, 1)
    assert figures["signals"] == {"math": 1.0, "style": 0.25, "size": 0.0, "chars": 1.0}
    assert evaluate(text, "env.t.evaluator.0.weight=1").json["envs"]["t"]["mean_reward"] == (1 + 0.25) / 2
    assert len(judge.requests) == 4


def test_an_entrypoint_serves_eval(evaluate):
    write(
        "project/entry.py",
        """
        class Agent:
            prefix = ""

            def configure(self, args):
                self.prefix = args["prefix"]

            async def run(self, task, config):
                await config.complete(task.messages)
                return self.prefix + str(config.is_validation)

        def build():
            return {
                "agent_flow": Agent(),
                "evaluator": lambda task, episode: episode.answer == "isTrue",
                "train_dataset": [{"question": "Double 1."}],
                "val_dataset": [{"question": "Double 2."}, {"question": "Double 3."}],
            }
        """,
    )
    figures = evaluate('[run]\nentrypoint = "entry:build"\nagent.args.prefix = "is"').json["envs"]["entry"]
    assert (figures["tasks"], figures["correct"]) == (2, 2)


def test_plugins_are_found_by_entry_point(evaluate, monkeypatch, tmp_path):
    write("site/graders.py", "def half(task, episode):\n    return 0.5")
    write("site/graders-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: graders\nVersion: 1.0\n")
    write("site/graders-1.0.dist-info/entry_points.txt", "[rollflow.evaluators]\nhalf = graders:half\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert evaluate('[[env]]\nid = "t.jsonl"\nevaluator = "half"').json["envs"]["t"]["mean_reward"] == 0.5


@pytest.mark.parametrize(
    ("source", "args", "expected"),
    [
        ("class Agent:\n    def __init__(self, turns=1): ...", "{ turn = 2 }", "Did you mean 'turns'"),
        ("class Agent: ...", "{}", "run(task, config)"),
        ("class Agnt: ...", "{}", "Did you mean 'Agnt'"),
        ("1 / 0", "{}", "own.py:1"),
    ],
)
def test_a_faulty_plugin_is_refused_before_any_rollout(evaluate, teacher, source, args, expected):
    write("project/own.py", source)
    assert (
        expected in evaluate(f'[[env]]\nid = "t.jsonl"\nagent = {{ name = "own:Agent", args = {args} }}', status=2).err
    )
    assert not teacher.requests


def test_an_agent_that_blocks_its_loop_is_reported(evaluate):
    write(
        "project/own.py",
        "import time\nasync def run(task, config):\n    time.sleep(0.4)\n    await config.complete(task.messages)",
    )
    assert "event loop lagged" in evaluate('[[env]]\nid = "t.jsonl"\nagent = "own:run"').err


def test_the_multi_turn_environment_makes_a_step_a_turn(cli, serve):
    result = cli("eval", "alphabet-sort", "-n2", "-m", "m", "-b", serve(lambda _: "Ann").url, "--json").json
    episodes = read_lines(Path(result["run_dir"], "envs/alphabet-sort/episodes.jsonl"))
    assert [len(episode["steps"]) for episode in episodes] == [3, 3]
