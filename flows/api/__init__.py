"""`rollflow.train`, `rollflow.evaluate` and `rollflow.load_run`: the commands, called from Python."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

from flows.api.arguments import Arguments, without_folder
from flows.api.calling import call_in_background
from flows.api.run import Run, load_run
from flows.api.shown import shown_briefly
from flows.cli.arguments import StageName
from flows.cli.result import Result
from rollflow.errors import BadInput, Interrupted, Missing, StageFailed, did_you_mean

__all__ = ["Run", "evaluate", "load_run", "train"]

Stages = StageName | Collection[StageName]
_ERRORS = {error.exit_status: error for error in (BadInput, Missing, Interrupted)}


def train(
    run: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None, *, refresh: Stages = ()
) -> Run:
    """As `rollflow train`. `run` is a run file, or a dict with a run file's keys.

    `overrides` maps dotted keys to values, as in `{"training.learning_rate": 1e-4}`. In both, a function can stand
    for `module:attr`, and a list of dicts, a data frame or a Dataset for a file. `refresh` names stages to run even
    if they are cached.
    """
    return _run("train", run, overrides, {}, refresh)


def evaluate(
    run: str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any] | Any,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    base_url: str | None = None,
    provider: str | None = None,
    api_key_var: str | None = None,
    headers: Mapping[str, str] | None = None,
    num_examples: int | None = None,
    rollouts_per_example: int | None = None,
    concurrency: int | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    sampling_args: Mapping[str, Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
    split: str | None = None,
    evaluator: Any = None,
    agent: Any = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    sandbox: str | None = None,
    refresh: Stages = (),
) -> Run:
    """As `rollflow eval`. `run` is a run file, a dict, environment ids, or the tasks themselves.

    The keywords are the command's flags, and `tools` are functions that the model may call. `overrides` and
    `refresh` are as in `train`.
    """
    flags = {
        "eval.model": ("model", model),
        "eval.base_url": ("base_url", base_url),
        "eval.provider": ("provider", provider),
        "eval.api_key_var": ("api_key_var", api_key_var),
        "eval.headers": ("headers", headers),
        "eval.max_examples": ("num_examples", num_examples),
        "eval.attempts": ("rollouts_per_example", rollouts_per_example),
        "eval.concurrency": ("concurrency", concurrency),
        "eval.max_tokens": ("max_tokens", max_tokens),
        "eval.temperature": ("temperature", temperature),
        "eval.sampling_args": ("sampling_args", sampling_args),
        "run.dataset.args": ("env_args", env_args),
        "eval.split": ("split", split),
        "run.evaluator": ("evaluator", evaluator),
        "run.agent": ("agent", "tools" if agent is None and tools is not None else agent),
        "run.agent.args.tools": ("tools", tools),
        "run.sandbox.backend": ("sandbox", sandbox),
    }
    return _run("eval", run, overrides, {key: flag for key, flag in flags.items() if flag[1] is not None}, refresh)


def _run(kind: Literal["train", "eval"], run: Any, overrides: Any, flags: dict[str, Any], refresh: Stages) -> Run:
    stages = [refresh] if isinstance(refresh, str) or not isinstance(refresh, Collection) else list(refresh)
    for stage in stages:
        if stage not in (known := get_args(StageName)):
            hint = did_you_mean(str(stage), known)
            raise BadInput(f"refresh: {stage!r} is no stage.{hint} The stages are: {', '.join(known)}.")

    def command() -> Result:
        from flows.cli.run import run_request

        with Arguments() as arguments:
            return run_request(kind, arguments.request(kind, run, overrides, flags), stages, is_by_hand=True)

    result = call_in_background(command)
    if result.exit_status:
        error = _ERRORS.get(result.exit_status, StageFailed)(without_folder("\n".join(result.errors)))
        if run_id := result.data.get("run_id"):
            error.add_note(f"rollflow.load_run({run_id!r}) has what was finished.")
        raise shown_briefly(error)
    return Run(result.data["run_dir"])
