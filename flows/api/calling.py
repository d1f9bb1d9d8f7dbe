"""Runs a command in someone else's process: in a thread, away from their event loop, and leaving their settings be."""

import contextvars
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from blocks.prefect import set_prefect_defaults
from flows.api.shown import shown_briefly
from flows.cli.result import Result
from rollflow.errors import BadInput, RollflowError, StageFailed
from rollflow.secrets import redact, remember_environment

_POLL_SECONDS = 0.1
# A run exports its variables to the whole process.
_one_at_a_time = threading.Lock()
_is_inside = contextvars.ContextVar("is_inside", default=False)


def call_in_background(command: Callable[[], Result]) -> Result:
    """The first interrupt waits for the stages to stop. After a second, they stop in the background."""
    if _is_inside.get():
        raise BadInput("A run cannot start inside another's evaluator, agent or tool. Start it before or after.")
    stop, outcome = threading.Event(), Future[Result]()

    def work() -> None:
        try:
            with _one_at_a_time, _variables_kept(), _logging_kept(), _libraries_kept():
                result = _call(command, stop)
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], name="rollflow", daemon=True).start()
    try:
        _wait_for(outcome)
    except BaseException as error:
        stop.set()
        print("Stopping. Interrupt again to stop waiting for it.", file=sys.stderr, flush=True)
        with suppress(KeyboardInterrupt):
            _wait_for(outcome)
        error.add_note("Finished work is kept: the same call continues from here.")
        raise shown_briefly(error.with_traceback(None)) from None
    return outcome.result()


def _wait_for(outcome: Future[Result]) -> None:
    """In short waits, since the signal may reach another thread and not wake this one."""
    while not outcome.done():
        wait([outcome], _POLL_SECONDS)


def _call(command: Callable[[], Result], stop: threading.Event) -> Result:
    _is_inside.set(True)
    remember_environment()
    set_prefect_defaults()
    from flows.engine.runner import stop_signal

    stop_signal.set(stop)
    try:
        with _server_named_now():
            return command()
    except RollflowError as error:
        return Result.failed(type(error)(redact(str(error))))
    except OSError as error:
        return Result.failed(StageFailed(redact(f"{error}. Check the path, its permissions and the free space.")))
    except RecursionError:
        return Result.failed(BadInput("An input nests too deeply to be read. Flatten it."))
    except SystemExit as error:
        return Result.failed(StageFailed(f"Some code in the run called exit({error.code!r}). Make it return."))


def _server_named_now() -> AbstractContextManager[Any]:
    """Prefect reads its variables once, and a notebook may set this one after its first run."""
    if not (url := os.environ.get("PREFECT_API_URL")):
        return nullcontext()
    from prefect.settings import PREFECT_API_URL, temporary_settings

    return temporary_settings({PREFECT_API_URL: url})


@contextmanager
def _variables_kept() -> Iterator[None]:
    variables, path = dict(os.environ), list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = path
        for name in set(os.environ) - set(variables):
            del os.environ[name]
        os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})


@contextmanager
def _logging_kept() -> Iterator[None]:
    """Prefect configures logging as it is imported, which also closes every handler that logging has listed."""
    listed: Any = vars(logging)["_handlerList"]
    callers, raises = list(listed), logging.raiseExceptions
    prefect, httpx = map(logging.getLogger, ("prefect", "httpx"))
    known = (
        logging.root,
        *(each for each in list(logging.root.manager.loggerDict.values()) if isinstance(each, logging.Logger)),
    )
    loggers = [
        (each, each.level, list(each.handlers), each.propagate)
        for each in known
        if not each.name.startswith("prefect.")
    ]
    filters = {handler: list(handler.filters) for _, _, handlers, _ in loggers for handler in handlers}
    listed.clear()
    # At INFO, the caller's log would get a line for each of Prefect's states and requests.
    httpx.setLevel(httpx.level or logging.WARNING)
    prefect.propagate = False
    prefect.addHandler(logging.NullHandler())
    try:
        yield
    finally:
        listed[:0] = callers
        logging.raiseExceptions = raises
        for logger, level, handlers, propagate in loggers:
            logger.handlers, logger.propagate = handlers, propagate
            if logger is not prefect:  # Its level says what reaches its UI, and is set only once.
                logger.setLevel(level)
        for handler, own in filters.items():
            handler.filters = own


@contextmanager
def _libraries_kept() -> Iterator[None]:
    """Training seeds torch, and loading a model silences transformers."""
    torch, logs = sys.modules.get("torch"), sys.modules.get("transformers.utils.logging")
    random = torch.get_rng_state() if torch else None
    verbosity, has_bars = (logs.get_verbosity(), logs.is_progress_bar_enabled()) if logs else (logging.WARNING, True)
    try:
        yield
    finally:
        if torch:
            torch.set_rng_state(random)
        if logs := sys.modules.get("transformers.utils.logging"):
            logs.set_verbosity(verbosity)
            if has_bars and not os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):
                logs.enable_progress_bar()
