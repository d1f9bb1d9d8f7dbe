"""The source text of a user's evaluator, which shows what it expects of its arguments."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from blocks.envs.plugins.live import source_of
from blocks.envs.plugins.places import owner_of
from blocks.envs.plugins.watch import live_files


def source_reached(evaluate: Callable[..., Any]) -> str:
    """With that of the user's own functions that it names, and the patterns and text that it names."""
    waiting: list[Any] = [evaluate]
    seen: dict[int, Any] = {}
    texts = []
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, str | re.Pattern):
            texts.append(repr(value))
        elif isinstance(value, functools.partial):
            waiting += [value.func, *value.keywords.values()]
        elif inspect.ismethod(value):
            names = getattr(getattr(value.__func__, "__code__", None), "co_names", ())
            waiting += [value.__func__, *(_member(value.__self__, name) for name in (*names, "__wrapped__"))]
        elif inspect.isfunction(value):
            with suppress(OSError):
                texts.append(source := source_of(value))
                waiting += _named_by(inspect.unwrap(value), source)
        elif value is evaluate:
            waiting.append(getattr(value, "__wrapped__", value.__call__))
    return "\n".join(texts)


def _member(owner: Any, name: str) -> Any:
    """Without running a property."""
    found = inspect.getattr_static(owner, name, None)
    return found.__func__ if isinstance(found, staticmethod | classmethod) else found


def _named_by(function: Any, source: str) -> list[Any]:
    values = [function.__globals__.get(word) for word in sorted(set(re.findall(r"\w+", source)))]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    return [v for v in values if not inspect.isfunction(v) or _is_users(v.__code__.co_filename)]


def _is_users(file: str) -> bool:
    return owner_of(file) == "user" or file in live_files
