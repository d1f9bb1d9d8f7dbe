import asyncio
import json
import time
from typing import Literal

import pytest

from blocks.envs.agents.terminal import commands_in
from blocks.inference.base import ContextOverflow
from rollflow import AgentSandbox, Task, text_of, thinking_of
from rollflow.errors import BadInput, Outage
from tests.support.agents import block, play, runner


def call(name, arguments):
    return {"tool_calls": [{"id": "c1", "function": {"name": name, "arguments": arguments}}]}


def heard(episode, role):
    return [text_of(message) for message in episode.transcript if message["role"] == role]


async def again(task, messages):
    return None if text_of(messages[-1]) == "7" else "Try again."


def divide(a: int, b: int, task: Task, json: Literal["exact", "floor"] = "exact") -> dict:
    """Divides a by b."""
    return {"asked": task.instruction, "value": a / b if json == "exact" else a // b}


async def never():
    await asyncio.Event().wait()


@pytest.mark.parametrize(("keep", "thoughts"), [(False, ["", "second"]), (True, ["first", "second"])])
def test_feedback_continues_a_conversation_without_its_reasoning(keep, thoughts):
    replies = [{"content": "3", "reasoning": "first"}, {"content": "7", "reasoning": "second"}]
    episode = play("multi-turn", replies, feedback=again, keep_reasoning=keep)
    assert (episode.ending, episode.answer, heard(episode, "user")) == ("done", "7", ["Do it.", "Try again."])
    assert [thinking_of(m) for m in episode.transcript if m["role"] == "assistant"] == thoughts
    assert list(map(thinking_of, episode.replies)) == ["first", "second"]


@pytest.mark.parametrize(
    ("limit", "steps"), [({"max_turns": 2}, 2), ({"max_total_tokens": 6}, 2), ({"max_seconds": 2}, 3)]
)
def test_each_limit_is_a_named_ending_that_counts_as_truncated(limit, steps):
    episode = play("multi-turn", ["1", "2", "3", never], feedback=again, **limit)
    assert ([episode.ending], len(episode.steps), episode.truncated, episode.error) == ([*limit], steps, True, None)


def test_an_endpoint_that_never_replies_is_an_error_and_not_a_time_limit():
    assert "gave no reply" in play("multi-turn", [never], feedback=again, max_seconds=0.05).error


def test_tools_are_described_from_their_types_and_bad_calls_go_back_to_the_model():
    calls = [{"a": 7, "b": 2, "json": "floor"}, {"a": "x", "c": 1}, "{not json", {"a": 1, "b": 0}]
    episode = play("tools", [*(call("divide", c) for c in calls), call("add", {}), "3"], tools=[divide])
    function = episode.toolsets[0][0]["function"]
    assert (function["description"], function["parameters"]["required"]) == ("Divides a by b.", ["a", "b"])
    assert function["parameters"]["properties"] == {
        "a": {"type": "integer"},
        "b": {"type": "integer"},
        "json": {"type": "string", "enum": ["exact", "floor"], "default": "exact"},
    }
    right, wrong, broken, raised, unknown = heard(episode, "tool")
    assert json.loads(right) == {"asked": "Do it.", "value": 3}
    assert "b: Field required" in wrong and "c: Extra" in wrong and "Invalid JSON" in broken
    assert "ZeroDivisionError" in raised and "Use: divide" in unknown
    assert episode.ending == "done" and episode.transcript[2]["tool_call_id"] == "c1"


def test_a_tools_outage_is_an_error():
    def search(query: str):
        raise Outage("the index is down")

    assert play("tools", [call("search", {"query": "x"}), "?"], tools=[search]).error == "the index is down"


def test_a_tools_source_is_in_the_cache_key(tmp_path):
    def identity(body):
        (tmp_path / "keyed_tools.py").write_text(f"def f(x: int):\n    return {body}\n")
        return runner("tools", folders=[tmp_path], tools=["keyed_tools:f"]).agent.identity

    assert identity("x") == identity("x") != identity("x + 1")


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("tools", {"tools": [again]}, "needs a type"),
        ("tools", {"tools": ["divide"]}, "named function"),
        ("tools", {"tools": [divide, divide]}, "same name"),
        ("multi-turn", {}, "feedback"),
        ("terminal", {"max_turns": 0}, "max_turns must be"),
        ("terminus2", {"enable_summarize": "no"}, "true or false"),
        ("bash", {"max_turn": 3}, "Did you mean 'max_turns'"),
    ],
)
def test_bad_args_are_named(name, args, message):
    with pytest.raises(BadInput, match=message):
        runner(name, **args)


def test_bash_starts_a_shell_for_each_command_and_terminal_keeps_one():
    commands = ["cd /tmp; echo kept > /tmp/f", "pwd; cat /tmp/f; false"]
    fresh = play("bash", [*(call("bash", {"command": command}) for command in commands), "Done."])
    assert heard(fresh, "tool") == ["[No output.]", "/app\nkept\n[Exit status 1.]"]
    lasting = play("terminus2", [*map(block, commands), "Done."], max_turns=75, enable_summarize=False)
    assert heard(lasting, "user")[1:] == ["[No output.]", "/tmp\nkept\n[Exit status 1.]"]


def test_commands_are_the_closed_shell_blocks():
    text = "```python\nno\n```\n1. First:\n   ```sh\n   cat <<E\n   E\n   ```\n````bash\n```\n````\n```bash\nrm -r /cut"
    assert commands_in(text) == ["cat <<E\nE\n", "```\n"]


def test_an_overflow_is_met_with_a_summary_unless_that_is_off():
    replies = [block("echo one"), block("echo two"), ContextOverflow(), ContextOverflow(), "I echoed.", "Done."]
    episode = play("terminal", replies)
    asked = [text_of(episode.messages[index]) for index in episode.steps[-2].history]
    assert asked[2] == block("echo two") and asked[3].startswith("two\n\nYour history") and len(asked) == 4
    (opening,) = heard(episode, "user")
    assert opening.startswith("Do it.") and opening.endswith("I echoed.") and episode.ending == "done"
    assert play("terminal", replies, enable_summarize=False).ending == "context_overflow"


def test_users_agents_and_tools_get_the_sandbox_from_threads_too():
    def blocking(task, config):
        config.sandbox.run_sync("cat > f", stdin=b"written")
        return config.sandbox.run_sync("cat f").output

    def where(sandbox: AgentSandbox) -> str:
        return sandbox.run_sync("pwd").output

    assert play(None, own=blocking).answer == "written"
    assert heard(play("tools", [call("where", ""), "."], tools=[where]), "tool") == ["/app\n"]


def test_a_sandbox_outage_is_an_error_even_if_the_agent_swallows_it(monkeypatch):
    async def refuse(self):
        raise OSError("no room")

    async def careless(task, config):
        try:
            await config.sandbox.run("true")
        except Exception:
            return "42"

    monkeypatch.setattr("blocks.sandboxes.local.LocalSandbox.create", refuse)
    assert "no room" in play(None, own=careless).error


def test_the_wait_for_a_sandbox_is_not_on_the_rollouts_clock(monkeypatch):
    from blocks import sandboxes
    from blocks.sandboxes import Needs, Sandboxes
    from rollflow.config.schema import SandboxConfig

    async def main():
        async with Sandboxes(SandboxConfig()).open(Needs()):
            refused, take_slot, clock = asyncio.Event(), sandboxes._take_slot, time.monotonic
            monkeypatch.setattr(sandboxes, "_take_slot", lambda settings: take_slot(settings) or refused.set())
            waiting = runner("terminal", ["Done."], sandbox={"concurrency": 1}, timeout=300)
            episode = asyncio.ensure_future(waiting.run(Task("Do it."), 0))
            await refused.wait()
            monkeypatch.setattr(time, "monotonic", lambda: clock() + 301)
        return await episode

    assert asyncio.run(main()).ending == "done"


def test_the_oracle_answers_other_tasks_with_their_reference():
    assert asyncio.run(runner("oracle").run(Task("2 + 2?", 4), 0)).answer == "4"
    assert "no reference" in play("oracle").error
