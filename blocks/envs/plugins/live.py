"""Plug-ins that are passed as objects, as from a notebook. No file says what they are, so their values must."""

import dis
import inspect
import os
import pickle
import re
import sys
import types
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blocks.envs.plugins import loading, places, watch
from blocks.envs.plugins.behaviour import Walk, nested_code
from blocks.envs.plugins.loading import Plugin
from rollflow.secrets import without_credentials

_MOST_BYTES = 256 << 20
_HEAP_TYPE = 1 << 9
_REFLECTION = frozenset(("get_ipython", "__globals__", "f_globals"))
# Made from a model's fields, and full of addresses.
_COMPILED = re.compile(
    r"__pydantic_(core_schema|validator|serializer|parent_namespace|setattr_handlers)__|__signature__"
)

notices: list[str] = []
"""About the objects whose results cannot be cached."""


@contextmanager
def holding() -> Iterator[None]:
    """Around a run that is given objects."""
    try:
        yield
    finally:
        loading.held.clear()
        notices.clear()


def reference_to(value: Any, name: str = "") -> str:
    """A `module:attr` that loads it, for as long as it is held."""
    if known := next((reference for reference, plugin in loading.held.items() if plugin.value is value), None):
        return known
    named = getattr(value, "func", value)  # A partial's.
    name = name or re.sub(r"\W", "", str(getattr(named, "__name__", type(named).__name__)))
    name = name if re.match("[A-Za-z_]", name) else f"_{name}"
    taken = {plugin.attr for plugin in loading.held.values()}
    name = next(n for n in (name, *(f"{name}_{k}" for k in range(2, len(taken) + 2))) if n not in taken)
    walk = _LiveWalk(most_values=5_000_000, package=str(getattr(named, "__module__", "")).partition(".")[0])
    try:
        walk.add(value)
    except Exception:
        walk.is_whole = False
    if not walk.is_whole:
        cause = f"{walk.unseen!r}, whose state cannot be read" if walk.unseen else "code or state that cannot be read"
        notices.append(
            f"The results of {name} are not cached, since it uses {cause}. "
            f"To cache them, put it in a file and name it as file.py:{name}."
        )
    module = types.ModuleType("__main__")
    module.__file__ = None
    places.add_project(Path.cwd())
    watch.live_files.update(walk.code_files)
    identity = walk.hash.hexdigest()[:32] if walk.is_whole else uuid.uuid4().hex
    files = loading.LiveFiles(frozenset(map(os.path.abspath, walk.code_files)), frozenset(walk.data_files))
    loading.held[reference := f"__main__:{name}"] = Plugin(
        value, identity, name, module, frozenset(), Path.cwd(), files
    )
    return reference


def source_of(function: types.FunctionType) -> str:
    """A live one may have no text, and a lambda's is its whole statement. Their code gives the words that matter."""
    code = inspect.unwrap(function).__code__
    if code.co_filename not in watch.live_files:
        return inspect.getsource(function)
    with suppress(OSError):
        if code.co_name != "<lambda>":
            return inspect.getsource(function)
    marks = {"LOAD_ATTR": ".{}", "LOAD_METHOD": ".{}", "LOAD_CONST": " {!r}"}
    steps = (step for inner in nested_code(code) for step in dis.get_instructions(inner))
    loads = (step for step in steps if "LOAD_" in step.opname and not inspect.iscode(step.argval))
    # Python 3.13 loads two names in one step.
    return "".join(
        marks.get(s.opname, " {}").format(s.argval[-1] if s.opname.count("LOAD") > 1 else s.argval) for s in loads
    )


@dataclass
class _LiveWalk(Walk):
    package: str = ""
    """The object's own, which counts as the user's even if it is installed."""
    code_files: set[str] = field(default_factory=set)
    unseen: str | None = None
    """The name of the first value that could not be read."""
    _bytes: int = 0

    def add(self, value: Any) -> None:
        was_whole = self.is_whole
        super().add(value)
        is_named = type(value) is tuple and len(value) == 2 and type(value[0]) is str
        if was_whole and not self.is_whole and is_named and not self.unseen:
            self.unseen = value[0]

    def write(self, data: Any) -> None:
        """As the pickler's file."""
        self._bytes += memoryview(data).nbytes
        if self._bytes > _MOST_BYTES:
            raise OverflowError
        self.hash.update(data)

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, types.CodeType):
            return [*super()._parts(value), value.co_exceptiontable, value.co_freevars, value.co_cellvars]
        if isinstance(value, types.BuiltinFunctionType):
            return [value.__module__, *super()._parts(value)]
        if isinstance(value, type) and self._is_users_class(value):
            parts = super()._parts(value)
            return [type(value), *(p for p in parts if not (type(p) is tuple and p and _COMPILED.match(str(p[0]))))]
        return super()._parts(value)

    def _is_users_module(self, module: types.ModuleType | None) -> bool:
        if module is None or super()._is_users_module(module):
            return True
        is_unimported = vars(module).get("__spec__") is None and "." not in module.__name__
        return module.__name__ == "__main__" or (is_unimported and "__file__" not in vars(module))

    def _is_users_class(self, value: type) -> bool:
        """One that `exec` or a factory has made names a module that does not have it."""
        found = sys.modules.get(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        return super()._is_users_class(value) or (found is not value and bool(value.__flags__ & _HEAP_TYPE))

    def _is_users_code(self, function: types.FunctionType) -> bool:
        file, package = function.__code__.co_filename, str(function.__globals__.get("__name__")).partition(".")[0]
        is_installed = places.owner_of(file) == "library" and package == self.package
        if is_users := is_installed or super()._is_users_code(function) or bool(re.match("<(?!frozen)", file)):
            self.code_files.add(file)
        return is_users

    def _names(self, code: types.CodeType) -> tuple[str, ...]:
        """Without attributes: `task.answer` has nothing to do with a notebook's variable `answer`."""
        names, texts = super()._names(code), [text for text in code.co_consts if isinstance(text, str)]
        self.is_whole = self.is_whole and _REFLECTION.isdisjoint(names)
        if {"environ", "getenv"} & {*names}:
            self.say(
                without_credentials(
                    {name: os.environ[name] for name in texts if name.isidentifier() and name in os.environ}
                )
            )
        loaded = (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        return (*loaded, *re.findall(r"@(\w+)", " ".join(texts)))  # As in pandas' queries.

    def _opaque(self, value: Any) -> None:
        """An array, a frame or a tokenizer is known by its pickle."""
        walk = self

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> str | None:
                if not isinstance(part, type | types.FunctionType | types.ModuleType):
                    return None
                walk.add(part)
                return "walked"

        pickler = Pickler(self, protocol=4)
        pickler.fast = True  # Otherwise equal values differ by which of their strings are shared.
        try:
            if self.is_whole:
                pickler.dump(value)
        except Exception:
            self.is_whole = False
