"""An rllm run folder: `results.json` has the verdicts, and `episodes/` a file for each attempt."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from blocks.data.files.json_files import read_document
from blocks.data.results.base import Attempt, Results
from blocks.data.results.records import judged, keep_reference, load_episode
from blocks.data.rows.fields import (
    Record,
    as_count,
    as_id,
    as_message,
    as_object,
    as_objects,
    as_signals,
    as_tools,
    located,
    shown,
)
from rollflow.digests import digest, file_digest
from rollflow.errors import BadInput
from rollflow.records import Episode, Outcome, Step

REPLY_LIMIT = "max_response_length_exceeded"
LIMITS = (REPLY_LIMIT, "max_prompt_length_exceeded", "max_turns_exceeded")


@dataclass
class RllmResults(Results):
    path: Path

    def attempts(self, trajectory: str | None = None) -> Iterator[Attempt]:
        resolved = self.path.resolve()
        for position, (outcome, file, names) in enumerate(self._items):
            yield Attempt(
                outcome, partial(_load, outcome, file, trajectory), partial(digest, resolved, position), names
            )

    def digest(self) -> str:
        episodes = {number: file_digest(file) for number, file in self._files.items()}
        return digest(file_digest(self.path), episodes, self.run)

    @cached_property
    def _files(self) -> dict[int, Path]:
        files: dict[int, Path] = {}
        for file in sorted((self.path.parent / "episodes").glob("episode_*.json")):
            if named := re.match(r"episode_(\d+)[_.]", file.name):
                earlier = files.setdefault(int(named[1]), file)
                if earlier != file:
                    raise BadInput(f"{earlier} and {file.name} claim the same attempt. Remove the stale one.")
        return files

    @cached_property
    def _items(self) -> list[tuple[Outcome, Path | None, tuple[str, ...]]]:
        """Each attempt's outcome, episode file and trajectories. Only the id in that file identifies the task."""
        summary = read_document(self.path)
        with located(str(self.path)):
            per_task = as_count(summary.get("attempts"), "attempts") or 1
            stored = as_objects(summary["items"], "items")
        items, task_ids = [], {}
        for number, entry in enumerate(stored, 1):
            with located(f"{self.path}, item {number}"):
                index, outcome = _verdict(entry, per_task)
            file, names = self._files.get(index * per_task + outcome.attempt), ()
            if file:
                episode = read_document(file)
                with located(str(file)):
                    task_ids[outcome.task_id] = re.sub(r":\d+\Z", "", as_id(episode.get("id"), "id"))
                    names = tuple(map(_name, _trajectories(episode)))
                outcome.truncated = not outcome.error and episode.get("termination_reason") in LIMITS
            items.append((outcome, file, names))
        for outcome, _, _ in items:
            outcome.task_id = task_ids.get(outcome.task_id, outcome.task_id)
        return items


def open_rllm(path: Path) -> list[Results]:
    summary = read_document(path)
    if not isinstance(summary.get("items"), list):
        raise BadInput(f"{path} has no list of 'items', so it is not an rllm result. Name another file.")
    run = path.absolute().parent.name
    dataset = str(summary.get("dataset_name") or run)
    return [RllmResults(run, dataset, dataset, path, model=summary.get("model"))]


def _verdict(entry: Record, per_task: int) -> tuple[int, Outcome]:
    index, attempt = as_count(entry.get("idx"), "idx"), as_count(entry.get("attempt"), "attempt") or 0
    if index is None or attempt >= per_task:
        raise BadInput(f"an item needs an 'idx', and an 'attempt' below the run's 'attempts' ({per_task}).")
    signals = as_signals(entry.get("signals"), "signals")
    verdict = (entry.get("reward"), entry.get("is_correct"), entry.get("error"))
    return index, judged(f"#{index}", attempt, *verdict, signals=signals)


def _trajectories(episode: Record) -> list[Record]:
    return as_objects(episode.get("trajectories"), "trajectories")


def _name(trajectory: Record) -> str:
    return str(trajectory.get("name"))


def _load(outcome: Outcome, file: Path | None, name: str | None) -> Episode:
    return load_episode(str(file), outcome, partial(_add_steps, read_document(file) if file else {}, name))


def _add_steps(stored: Record, name: str | None, episode: Episode) -> None:
    keep_reference(episode, stored.get("task"))
    trajectory = next((found for found in _trajectories(stored) if name in (None, _name(found))), {})
    before: list[Record] = []
    indices: list[int] = []
    for step in as_objects(trajectory.get("steps"), "steps"):
        now = _conversation(step, trajectory)
        # Each step repeats the history of the one before. Comparing is far cheaper than reading again.
        indices = [
            indices[at] if at < len(before) and raw == before[at] else episode.intern(as_message(raw))
            for at, raw in enumerate(now)
        ]
        before = now
        holders = (step, as_object(step.get("metadata"), "metadata"), trajectory, stored)
        tools = episode.intern_tools(as_tools(next((it["tools"] for it in holders if it.get("tools")), None)))
        output = step.get("model_output")
        ending = output.get("finish_reason") if isinstance(output, dict) else None
        turns = (at for at, index in enumerate(indices) if episode.messages[index]["role"] == "assistant")
        last = max(turns, default=None)
        reply = None if last is None else indices[last]
        episode.steps.append(Step(indices[:last], reply, tools, str(ending or "stop")))
    if episode.steps and stored.get("termination_reason") == REPLY_LIMIT:
        episode.steps[-1].finish_reason = "length"


def _conversation(step: Record, trajectory: Record) -> list[Record]:
    """In rllm's compact files a step names the last node of a chain of messages."""
    stored = step.get("chat_completions")
    if not isinstance(stored, dict):
        return as_objects(stored, "chat_completions")
    chain = []
    try:
        nodes = trajectory["message_nodes"]
        leaf, length = stored["messages_ref"]
        while leaf is not None and len(chain) <= len(nodes):
            chain.append(nodes[leaf]["m"])
            leaf = nodes[leaf]["p"]
    except (KeyError, TypeError, ValueError, IndexError):
        length = None
    if len(chain) != length:
        raise BadInput(f"chat_completions is {shown(stored)}, which leads to no list of messages.")
    return as_objects(chain[::-1], "message_nodes")
