"""Calls evaluators that were written for verifiers, TRL, verl or rllm with the arguments that they expect."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

from blocks.envs.evaluators.reading import source_reached
from rollflow.errors import BadInput, RollflowError
from rollflow.messages import Message, text_of, thinking_of, to_openai
from rollflow.records import Episode, Task

VERSION = 1
_REPLIES = ("response", "reply", "output", "prediction", "pred", "solution_str", "model_output", "text", "action")
_REFERENCES = ("answer", "ground_truth", "solution", "reference", "target", "expected", "gold", "label")
_ROWS = ("task_info", "task_data", "metadata")
_OF_EPISODE = r"\.(?:answer|replies|steps|transcript|artifacts|ending|messages|trajectories)\b"
# What only the other tool can give.
_LIVE = ("parser", "state", "states", "judge", "judge_client", "rubric", "trainer_state", "sandbox")


@dataclass(frozen=True)
class Convention:
    """The default is Rollflow's own: `evaluate(task, episode)`."""

    names: tuple[str, ...] | None = None
    """Its parameters, where they are filled by name."""
    required: tuple[str, ...] = ()
    takes_any: bool = False
    given: tuple[str, ...] = ()
    """The run file's args, which no column replaces."""
    as_messages: bool = False
    with_reasoning: bool = False
    is_rllm: bool = False

    @property
    def key(self) -> list[Any]:
        """Nothing for Rollflow's own, so that its verdicts keep their keys."""
        return [] if self == Convention() else [VERSION, self.names, self.as_messages, self.with_reasoning]

    def bind(self, evaluate: Callable[..., Any], task: Task, episode: Episode) -> Callable[[], Any]:
        task = _RowTask.of(task)
        episode = _RllmEpisode.of(episode) if self.is_rllm else episode
        if self.names is None:
            return functools.partial(evaluate, task, episode)
        known = self._in_batches(task, episode) if self._is_batched else self._single(task, episode)
        wanted = {name: known[name] for name in (known if self.takes_any else self.names) if name in known}
        if absent := [name for name in self.required if name not in wanted]:
            raise RollflowError(
                f"it takes {absent[0]!r}, which task {task.id} does not have. "
                f"Rename the parameter to one of: {', '.join(sorted(known))}."
            )
        return functools.partial(evaluate, **{name: wanted[name] for name in wanted if name not in self.given})

    def verdict(self, returned: Any) -> Any:
        if self._is_batched and hasattr(returned, "__len__") and len(returned) == 1:
            (returned,) = returned
        if self.names is not None and isinstance(returned, Mapping) and "score" in returned:
            return {"reward": returned["score"], **returned}
        return returned

    @property
    def _is_batched(self) -> bool:
        return "completions" in (self.names or ())

    def _single(self, task: Task, episode: Episode) -> dict[str, Any]:
        reply = self._text(episode.answer, episode.replies[-1] if episode.replies else None)
        info = task.metadata.get("info") or task.metadata.get("extra_info") or task.metadata
        known = {name: task.answer for name in _REFERENCES if task.answer is not None} | _row(task)
        known |= dict.fromkeys(_ROWS, task) | {"info": info, "extra_info": info, "task": task, "episode": episode}
        known[_reply_name(self.names or ()) or "completion"] = reply
        known |= {"prompt": _question(task), "completion": reply, "trajectory": {"output": episode.answer}}
        if self.as_messages:
            known |= {"prompt": list(map(self._message, task.messages)), "completion": self._completion(episode)}
        return known

    def _in_batches(self, task: Task, episode: Episode) -> dict[str, Any]:
        known = self._single(task, episode)
        known |= {f"{name}s": known[name] for name in ("prompt", "completion", "info", "task")}
        if task.answer is not None:
            known = {f"{name}s": task.answer for name in _REFERENCES} | known
        if episode.steps and episode.steps[-1].completion_ids is not None:
            known["completion_ids"] = episode.steps[-1].completion_ids
        return {name: [value] for name, value in known.items()}

    def _completion(self, episode: Episode) -> list["_Message"]:
        """All that follows the prompt."""
        later = episode.transcript[len(episode.steps[0].history) :] if episode.steps else []
        said = later or episode.replies[-1:]
        return list(map(self._message, said)) or [_Message(role="assistant", content=episode.answer)]

    def _message(self, message: Message) -> "_Message":
        return _Message(to_openai(message), content=self._text(text_of(message), message))

    def _text(self, text: str, message: Message | None) -> str:
        thinking = thinking_of(message) if message and self.with_reasoning else ""
        return f"<think>\n{thinking}\n</think>\n{text}" if thinking else text


def convention_of(evaluate: Callable[..., Any], what: str) -> Convention:
    """Told by its parameters' names and annotations, and by what its source does with them."""
    refusal = BadInput(f"{what} needs a method evaluate(task, episode), or must be such a function.")
    try:
        signature = inspect.signature(evaluate)
    except (TypeError, ValueError):
        raise refusal from None
    given = tuple(getattr(evaluate, "keywords", ()))
    parameters = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names, source = tuple(p.name for p in parameters), source_reached(evaluate)
    if not _is_by_name(parameters, source):
        try:
            signature.bind(None, None)
        except TypeError:
            raise refusal from None
        return Convention(is_rllm=bool(parameters) and _is_rllm(parameters[0], source))
    required = tuple(p.name for p in parameters if p.default is p.empty)
    if live := [name for name in required if name in _LIVE]:
        raise BadInput(
            f"{what} takes {live[0]!r}, which Rollflow cannot give it. Write it as f(task, episode) or "
            "f(completion, answer), or run the verifiers environment that it belongs to."
        )
    if not _reply_name(names) and not {"episode", "trajectory"} & {*names}:
        raise BadInput(
            f"{what} takes ({', '.join(names)}), and none of these is known to be the model's reply. "
            "Write it as f(task, episode) or f(completion, answer)."
        )
    return Convention(
        names,
        required,
        takes_any=any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()),
        given=given,
        as_messages=_takes_messages(parameters, source),
        with_reasoning="think>" in source,
        is_rllm="episode" in names,
    )


def _reply_name(names: tuple[str, ...]) -> str | None:
    """Only one parameter is the reply: in f(completion, output), `output` is a column."""
    if {"completion", "completions"} & {*names}:
        return "completion"
    return next((name for name in names if name in _REPLIES), None)


def _is_by_name(parameters: list[inspect.Parameter], source: str) -> bool:
    names = [p.name for p in parameters]
    if not names or any(_is_episode(second, source) for second in parameters[1:2]):
        return False
    if {"completion", "completions", "solution_str"} & {p.name for p in parameters if p.default is p.empty}:
        return True
    if names[0] == "task":
        return bool({*names[1:2]} & {*_REPLIES}) and not re.search(rf"(?<!task){_OF_EPISODE}", source)
    if names[0] in ("prompt", "question", *_ROWS):
        return bool({*names[1:2]} & {"trajectory", *_REPLIES, *_REFERENCES})
    return names[0] in ("episode", "completion", "completions", *_REPLIES, *_REFERENCES, *_LIVE)


def _is_episode(parameter: inspect.Parameter, source: str) -> bool:
    is_named = parameter.name == "episode" or "Episode" in str(parameter.annotation)
    return is_named or re.search(rf"\b{parameter.name}{_OF_EPISODE}", source) is not None


def _takes_messages(parameters: list[inspect.Parameter], source: str) -> bool:
    """verifiers and TRL give a completion as text or as messages, as the dataset has it."""
    annotation = next((str(p.annotation) for p in parameters if p.name in ("completion", "completions")), "")
    if re.search(r"dict|Message|Mapping", annotation, re.IGNORECASE):
        return True
    if re.fullmatch(r"<class 'str'>|str|(typing\.)?\w+\[str\]", annotation):
        return False
    is_list = "list" in annotation.lower() and "completions" not in [p.name for p in parameters]
    return is_list or re.search(r"""["'](content|role|tool_calls)["']|\.(content|role)\b""", source) is not None


def _is_rllm(task: inspect.Parameter, source: str) -> bool:
    name = rf"\b(?:{task.name}|task)"
    indexes = rf"{name}(?:\[|\.(?:get|items|keys)\()|isinstance\({name}, [^)]*(?:dict|Mapping)"
    is_dict = "dict" in str(task.annotation).lower() or task.name in _ROWS
    return is_dict or re.search(rf"{indexes}|\.trajectories\b|\bEvalOutput\b", source) is not None


def _question(task: Task) -> str:
    return next((text_of(message) for message in reversed(task.messages) if message["role"] == "user"), "")


def _row(task: Task) -> dict[str, Any]:
    return {"question": _question(task)} | task.metadata | ({} if task.answer is None else {"answer": task.answer})


class _Message(dict[str, Any]):
    """verifiers' messages have been both dicts and objects."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("role", "content", "tool_calls", "tool_call_id", "reasoning_content"):
            raise AttributeError(name)
        return self.get(name)


class _RowTask(Task, dict[str, Any]):
    """A task that is also its row, which is what rllm gives to an evaluator that asks for a dict."""

    @classmethod
    def of(cls, task: Task) -> "_RowTask":
        both = cls(**{field.name: getattr(task, field.name) for field in fields(Task)})
        both.update(dict.fromkeys(("problem", "instruction", "prompt"), _question(task)), id=task.id)
        both.update(({} if task.answer is None else {"ground_truth": task.answer}) | _row(task))
        return both


_RowTask.__name__ = "Task"  # What a user's AttributeError calls it.


class _RllmEpisode(Episode):
    @classmethod
    def of(cls, episode: Episode) -> "_RllmEpisode":
        copy = cls(**{field.name: getattr(episode, field.name) for field in fields(Episode) if field.init})
        copy.artifacts = episode.artifacts or {"answer": episode.answer}
        return copy

    @property
    def trajectories(self) -> list[SimpleNamespace]:
        """One, with a step for each reply."""
        steps = [
            SimpleNamespace(
                model_response=text_of(reply),
                output=text_of(reply),
                thought=thinking_of(reply),
                chat_completions=[to_openai(self.messages[at]) for at in (*step.history, step.reply)],
            )
            for step in self.steps
            if step.reply is not None and (reply := self.messages[step.reply])
        ]
        return [SimpleNamespace(steps=steps, output=self.answer)]
