"""verifiers' results: `results.jsonl` up to 0.3.1, and `traces.jsonl` from 0.4.0."""

import json
from typing import Any

from blocks.data.results.records import UNNUMBERED, Reading, add_turns, judged, keep_reference
from blocks.data.rows.fields import (
    Record,
    as_count,
    as_flag,
    as_id,
    as_message,
    as_number,
    as_object,
    as_objects,
    as_signals,
    as_tools,
    shown,
)
from rollflow.digests import digest
from rollflow.errors import BadInput
from rollflow.messages import Tool
from rollflow.records import Episode, Step

TRACE_VERSION = 1
LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "compaction_failed")


def read_rollout(name: str, metadata: Record, record: Record, trajectory: str | None) -> Reading:
    """A line of `results.jsonl`."""
    usage = as_object(record.get("token_usage"), "token_usage")
    outcome = judged(
        as_id(record.get("example_id"), "example_id"),
        UNNUMBERED,
        record.get("reward"),
        None,
        record.get("error"),
        signals=as_signals(record.get("metrics"), "metrics"),
        truncated=bool(as_flag(record.get("is_truncated"), "is_truncated")),
        prompt_tokens=as_count(usage.get("input_tokens"), "input_tokens"),
        completion_tokens=as_count(usage.get("output_tokens"), "output_tokens"),
    )

    def add_steps(episode: Episode) -> None:
        keep_reference(episode, record)
        tools = episode.intern_tools(_tools(record.get("tool_defs") or metadata.get("tools")))
        # `trajectory`, where it was saved, has each request as it was sent.
        for call in as_objects(record.get("trajectory"), "trajectory") or [record]:
            prompt, completion = _turns(call, "prompt", "user"), _turns(call, "completion", "assistant")
            add_turns(episode, prompt, completion, tools)
            cut_off = as_flag(call.get("is_truncated"), "is_truncated")
            if episode.steps and cut_off and call.get("stop_condition") != "prompt_too_long":
                episode.steps[-1].finish_reason = "length"

    env, arguments = str(metadata.get("env_id") or name), metadata.get("env_args")
    # Example ids are positions, and an environment's arguments may choose other examples.
    dataset = f"{env} {json.dumps(arguments, sort_keys=True)}" if arguments else env
    return Reading(outcome, add_steps, str(metadata.get("name") or env), dataset, metadata.get("model"))


def read_traces(name: str, record: Record, trajectory: str | None) -> Reading:
    """A line of `traces.jsonl`: an episode, with a trace for each agent."""
    traces = as_objects(record.get("traces"), "traces")
    agents = [as_object(trace.get("agent"), "agent") for trace in traces]
    names = tuple(str(agent.get("name", "agent")) for agent in agents)
    # Traces are in the order in which they ended, so a judge's may come before the policy's.
    order = sorted(range(len(traces)), key=lambda at: agents[at].get("trainable") is False)
    chosen = next((at for at in order if trajectory in (None, names[at])), None)
    trace = traces[order[0] if chosen is None else chosen] if traces else {}
    if (as_count(trace.get("version"), "version") or 0) > TRACE_VERSION:
        raise BadInput(f"the trace has version {trace['version']}, which is too new. Upgrade Rollflow.")

    calls = [call for call in as_objects(trace.get("calls"), "calls") if not call.get("error")]
    cut_off = bool(calls) and calls[-1].get("finish_reason") == "length"
    reward, scores = _rewards(trace)
    outcome = judged(
        _task_id(as_object(record.get("task") or trace.get("task"), "task")),
        UNNUMBERED,
        reward,
        None,
        _failure(record, trace),
        signals=as_signals(trace.get("metrics"), "metrics") | scores,
        truncated=cut_off or trace.get("stop_condition") in LIMITS,
        prompt_tokens=_tokens(calls, "prompt_tokens", "cached_input_tokens"),
        completion_tokens=_tokens(calls, "completion_tokens"),
    )
    env = as_object(record.get("env"), "env")
    dataset = str(env.get("id") or name)

    def add_steps(episode: Episode) -> None:
        keep_reference(episode, as_object(record.get("task") or trace.get("task"), "task").get("data"))
        _add_graph({} if chosen is None else trace, calls, episode)

    model = calls[0].get("model") if calls else None
    return Reading(outcome, add_steps, str(env.get("name") or dataset), dataset, model, names)


def _turns(record: Record, key: str, role: str) -> list[Record]:
    """Environments for base models hold plain text, bare or under the role `text`."""
    if isinstance(record.get(key), str):
        return [{"role": role, "content": record[key]}]
    turns = as_objects(record.get(key), key)
    return [{**turn, "role": role} if turn.get("role") == "text" else turn for turn in turns]


def _tools(raw: Any) -> list[Tool]:
    tools = as_objects(raw, "tools")
    return as_tools([{key: value for key, value in tool.items() if value is not None} for tool in tools])


def _task_id(task: Record) -> str:
    data = as_object(task.get("data"), "task.data")
    stated = data.get("id") or task.get("key") or task.get("hash") or data.get("idx")
    return digest(data)[:12] if stated is None and data else as_id(stated, "task.key")


def _failure(record: Record, trace: Record) -> Any:
    # `errors` alone does not tell: it keeps those of tries that were repeated with success.
    if as_flag(record.get("ok"), "ok") and as_flag(trace.get("ok", True), "ok"):
        return None
    errors = as_objects(record.get("errors") or trace.get("errors"), "errors")
    return (errors and errors[-1]) or "the episode did not complete"


def _rewards(trace: Record) -> tuple[float | None, dict[str, float]]:
    """The weighted sum, and each part's own score."""
    weighted, scores = [], {}
    for name, stored in as_object(trace.get("rewards"), "rewards").items():
        part = as_object(stored, f"rewards.{name}")
        if (score := as_number(part.get("score"), f"rewards.{name}.score")) is not None:
            scores[name] = score
            weighted.append(score * (as_number(part.get("weight", 1), f"rewards.{name}.weight") or 0))
    # Rounded, so that full marks at weights 0.7, 0.2 and 0.1 reach 1.
    return round(sum(weighted), 12) if trace else None, scores


def _tokens(calls: list[Record], *keys: str) -> int | None:
    usages = [as_object(call["usage"], "usage") for call in calls if call.get("usage")]
    return sum(as_count(usage.get(key), key) or 0 for usage in usages for key in keys) if usages else None


def _add_graph(trace: Record, calls: list[Record], episode: Episode) -> None:
    """Each sampled node is a step, and the path from its root is its history."""
    nodes = as_objects(trace.get("nodes"), "nodes")
    endings = {as_count(call.get("node"), "node"): call.get("finish_reason") for call in calls}
    # Before 0.4.0 the trace held the tools; now each root does.
    shared_tools = None if any(node.get("tools") for node in nodes) else trace.get("tools")
    paths: list[tuple[list[int], int | None]] = []
    for at, node in enumerate(nodes):
        parent = as_count(node.get("parent"), "parent")
        if parent is None:
            history, tools = [], episode.intern_tools(_tools(node.get("tools") or shared_tools))
        elif parent < at:
            history, tools = paths[parent]
        else:
            raise BadInput(f"node {at} has the parent {shown(parent)}, which is not an earlier node.")
        message = as_message(as_object(node.get("message"), "a node's message"))
        index = episode.intern(message)
        paths.append(([*history, index], tools))
        if node.get("sampled") and message["role"] == "assistant":
            episode.steps.append(Step(history, index, tools, str(endings.get(at) or "stop")))
