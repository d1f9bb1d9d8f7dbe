"""A digest of a callable and of all that it can reach, which edits elsewhere in its file leave alone."""

import ast
import copyreg
import dis
import hashlib
import importlib.util
import logging
import re
import sys
import threading
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from blocks.envs.plugins.loading import parse_source
from blocks.envs.plugins.places import owner_of

# With these, code reaches what it does not name.
_REFLECTION = frozenset(("globals", "eval", "exec", "modules", "import_module", "__import__", "__subclasses__"))
_READING = re.compile(r"(read|scan|load)_\w+|load|readlines?|listdir|iterdir|r?glob|run_path|import_module|Popen")
# Libraries open these without Python's knowledge.
_NATIVE_SUFFIXES = (".parquet", ".arrow", ".feather", ".safetensors", ".csv", ".tsv")
_BOOKKEEPING = frozenset(
    ("__dict__", "__weakref__", "__module__", "__firstlineno__", "__static_attributes__", "__slotnames__", "_abc_impl")
)
_STATELESS = (type(threading.Lock()), type(threading.RLock()), logging.Logger, types.MemberDescriptorType)


@dataclass(frozen=True)
class Behaviour:
    digest: str | None
    """None where some of it cannot be seen, as in a library's client or under `eval`."""
    may_read: bool
    """Whether its code names a way to read files or import the user's modules."""
    data_files: frozenset[str]
    """Names in it of files that libraries read natively."""


def behaviour_of(value: Any, sources: Iterable[str]) -> Behaviour:
    """`sources` are the files that were run to make it."""
    walk = Walk()
    try:
        walk.add(value)
    except RecursionError:
        walk.is_whole = False
    walk.say(sorted(effect for source in sources for effect in _effects(Path(source))))
    return Behaviour(walk.hash.hexdigest()[:32] if walk.is_whole else None, walk.may_read, frozenset(walk.data_files))


@dataclass
class Walk:
    hash: Any = field(default_factory=hashlib.sha256)
    most_values: int = 300_000
    is_whole: bool = True
    may_read: bool = False
    data_files: set[str] = field(default_factory=set)
    _seen: dict[int, tuple[int, Any]] = field(default_factory=dict)
    _count: int = 0

    def say(self, *words: Any) -> None:
        self.hash.update(ascii(words).encode())

    def add(self, value: Any) -> None:
        self._count += 1
        if self._count > self.most_values:
            self.is_whole = False
        elif type(value) in (type(None), bool, int, float, complex, str, bytes) or isinstance(value, PurePath):
            self.say(hex(value) if type(value) is int else value)
            if isinstance(value, str | PurePath) and str(value).endswith(_NATIVE_SUFFIXES):
                self.data_files.add(str(value))
        elif type(value) is tuple:
            self._add_all("tuple", value)
        elif id(value) in self._seen:
            self.say("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_all(type(value).__qualname__, self._parts(value))

    def _add_all(self, kind: str, parts: Iterable[Any]) -> None:
        self.say(kind)
        for part in parts:
            self.add(part)
        self.say("end")

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is list:
            return value
        if kind in (dict, types.MappingProxyType):
            return list(value.items())
        if kind in (set, frozenset):
            return sorted(value, key=ascii)
        if isinstance(value, types.ModuleType):
            return _namespace(vars(value)) if self._is_users_module(value) else [value.__name__]
        if isinstance(value, type):
            if not self._is_users_class(value):
                return [value.__module__, value.__qualname__, getattr(value, "version", None)]
            members = [(name, member) for name, member in vars(value).items() if name not in _BOOKKEEPING]
            return [value.__qualname__, value.__bases__, *members]
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CodeType:
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, *_signature(value)]
        return self._instance(value)

    def _instance(self, value: Any) -> Iterable[Any]:
        if isinstance(value, _STATELESS):
            return ()
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, typing.ForwardRef | typing.TypeVar):
            return [repr(value)]
        if hasattr(type(value), "cache_info"):
            self.is_whole = self.is_whole and not value.cache_info().currsize
            return [value.__wrapped__]
        module = sys.modules.get(type(value).__module__)
        try:
            # A library's object may be a model of many gigabytes, or hide its state.
            if owner_of(getattr(module, "__file__", None) or "<built-in>") != "library":
                reduced = _reduced(value)
                return [list(part) if isinstance(part, Iterator) else part for part in reduced]
        except Exception:
            pass
        self._opaque(value)
        return ()

    def _opaque(self, value: Any) -> None:
        self.is_whole = False

    def _is_users_module(self, module: types.ModuleType | None) -> bool:
        return _is_users(module)

    def _is_users_class(self, value: type) -> bool:
        return self._is_users_module(sys.modules.get(value.__module__))

    def _is_users_code(self, function: types.FunctionType) -> bool:
        return owner_of(function.__code__.co_filename) == "user"

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        code = function.__code__
        yield function.__qualname__
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:
                yield "unset"
        if not self._is_users_code(function):
            yield from (function.__module__, getattr(function, "__wrapped__", None))
            return
        yield from (code, function.__defaults__, function.__kwdefaults__, function.__doc__)
        yield from (function.__annotations__, function.__dict__)
        names = {name for inner in nested_code(code) for name in self._names(inner)}
        names.update(re.findall(r"\w+", " ".join(a for a in function.__annotations__.values() if isinstance(a, str))))
        yield from _namespace({name: function.__globals__[name] for name in sorted(names & set(function.__globals__))})

    def _names(self, code: types.CodeType) -> tuple[str, ...]:
        names = code.co_names
        imported = (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
        imports_own = not all(map(_is_library, imported))
        only_writes = any(mode in code.co_consts for mode in ("a", "w", "x", "ab", "wb"))
        reads = any(map(_READING.fullmatch, names)) or ("open" in names and ("read" in names or not only_writes))
        self.may_read = self.may_read or reads or imports_own
        self.is_whole = self.is_whole and not imports_own and _REFLECTION.isdisjoint(names)
        return names


def _reduced(value: Any) -> tuple[Any, ...]:
    reduce = copyreg.dispatch_table.get(type(value))  # pyright: ignore[reportAttributeAccessIssue]
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str) and _is_users(sys.modules.get(type(value).__module__)):
        raise TypeError("Its name says nothing of its state.")
    return (reduced,) if isinstance(reduced, str) else reduced


def _signature(code: types.CodeType) -> tuple[int, ...]:
    return code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _namespace(names: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in names.items() if not (name.startswith("__") and name.endswith("__"))]


def _is_users(module: types.ModuleType | None) -> bool:
    """A module that cannot be found may be anyone's."""
    if module is None:
        return True
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return place is not None and owner_of(place) == "user"


def _is_library(name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):
        return False
    return bool(spec and spec.origin and (not spec.has_location or owner_of(spec.origin) != "user"))


def _effects(source: Path) -> Iterator[str]:
    """A module's statements that may act on a library, such as `random.seed(0)`, where no value shows them."""
    for node in parse_source(source).body:
        match node:
            case ast.Import() | ast.ImportFrom() | ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                pass
            case ast.Assign(targets=[ast.Name()]) | ast.AnnAssign(target=ast.Name()) | ast.Expr(value=ast.Constant()):
                pass
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
                pass
            case _:
                yield ast.unparse(node)
