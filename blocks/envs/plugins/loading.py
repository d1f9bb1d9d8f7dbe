"""Loads users' code by `module:attr` or entry point, and digests its source for cache keys."""

import ast
import builtins
import copy
import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any

from blocks.envs.plugins import afresh, places, watch
from rollflow.config.source_id import PLUGIN
from rollflow.digests import digest, file_digest
from rollflow.errors import BadInput, Missing, RollflowError, did_you_mean

# Rollflow's own top-level packages. A user's module of the same name is loaded under an alias.
_TAKEN_NAMES = ("flows", "tasks", "blocks")
_loading = threading.RLock()


@dataclass(frozen=True)
class LiveFiles:
    code: frozenset[str]
    """Where its functions were compiled, such as a notebook's cells. These need not exist."""
    data: frozenset[str]


@dataclass(frozen=True)
class Plugin:
    value: Any
    source_digest: str
    """Of `sources`. What else it depends on is for `blocks.envs.plugins` to find."""
    attr: str
    module: ModuleType
    sources: frozenset[Path]
    """The module, and the user's own modules that its import statements name."""
    folder: Path
    """Where it was found."""
    live: LiveFiles | None = None
    """For one that was passed as an object. Its `source_digest` then covers all the code and values that it uses."""


held: dict[str, Plugin] = {}
"""By reference: the objects that this run was given."""


def is_plugin_reference(text: str) -> bool:
    return PLUGIN.fullmatch(text) is not None


def load_plugin(reference: str, folders: Sequence[Path]) -> Plugin:
    """Looks for the module in each of `folders`, then among installed packages."""
    name, attr = reference.rsplit(":", 1)
    with _loading, blaming(reference), watch.loading():
        if reference in held:
            return held[reference]
        if name == "__main__" and afresh.callers_modules:
            raise BadInput(f"{reference} names no file. Pass {attr} itself, in place of this text.")
        afresh.set_aside(*_search_path(name, folders))
        module, root = _import(*_search_path(name, folders))
    value: Any = module
    for part in attr.split("."):
        if not hasattr(value, part):
            raise BadInput(f"{reference}: {module.__file__} has no {part!r}.{did_you_mean(part, dir(value))}")
        value = getattr(value, part)
    root, sources = _named_sources(module, root)
    digests = sorted(map(file_digest, sources)) or [module.__name__]
    return Plugin(value, digest(attr, digests), attr, module, frozenset(sources), root)


def local_sources(reference: str, folders: Sequence[Path]) -> set[Path]:
    """A plug-in's file and the user's own modules that it imports; nothing, if it is an installed package's."""
    name, folders = _search_path(reference.rsplit(":", 1)[0], folders)
    for folder in (Path(os.path.normpath(folder)) for folder in folders):
        if _module_file(folder, name):
            return _reachable(_files_along(folder, name), folder, None)
    return set()


def load_named(name: str, kind: str, built_in: Iterable[str], folders: Sequence[Path], typo: type[Exception]) -> Plugin:
    """The agent or evaluator that is not built in. A name that is close to a known one raises `typo`."""
    group = f"rollflow.{kind}s"
    if plugin := load_plugin(name, folders) if is_plugin_reference(name) else load_entry_point(group, name):
        return plugin
    known = [*built_in, *entry_point_names(group)]
    refusal = typo if did_you_mean(name, known) else Missing
    raise refusal(
        f"There is no {kind} named {name!r}.{did_you_mean(name, known)} Use {', '.join(known)} or "
        "module:attr, or install the package that provides it."
    )


def entry_points(group: str) -> importlib.metadata.EntryPoints:
    folders = tuple((folder, folder.stat().st_mtime_ns) for folder in map(Path, sys.path) if folder.is_dir())
    return _installed_points(folders).select(group=group)


@functools.lru_cache(maxsize=1)
def _installed_points(_folders: object) -> Any:
    """Reading every package takes a twentieth of a second, so it is done again only when one may have come."""
    return importlib.metadata.entry_points()


def entry_point_names(group: str) -> list[str]:
    return sorted(entry_points(group).names)


def load_entry_point(group: str, name: str) -> Plugin | None:
    for point in entry_points(group).select(name=name):
        return load_plugin(f"{point.module}:{point.attr}", ())
    return None


def call_with_args(function: Callable[..., Any], args: Mapping[str, Any], what: str) -> Any:
    """Calls `function(**args)`. An argument that it does not take is the user's mistake, and is named."""
    signature = inspect.signature(function)
    try:
        signature.bind(**args)
    except TypeError as error:
        names = [name for name, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD]
        hint = "".join(did_you_mean(key, names) for key in args if key not in names)
        raise BadInput(f"{what}: {error}.{hint} Its arguments are: {', '.join(names) or 'none'}.") from None
    with blaming(what):
        return function(**args)


def configured(value: Any, args: Mapping[str, Any], what: str) -> Any:
    """A class is constructed with `args`; an instance gets them through `configure()`."""
    if inspect.isclass(value):
        return call_with_args(value, args, what)
    if not args:
        return value
    if inspect.isroutine(value):
        return _with_keywords(value, args, what)
    configure = getattr(value, "configure", None)
    if configure is None:
        raise BadInput(f"{what} is an instance without configure(), so it takes no args. Name its class.")
    # Environments that share the instance must not see each other's arguments.
    value = copy.copy(value)
    parameters = list(inspect.signature(value.configure).parameters.values())
    takes_one_dict = len(parameters) == 1 and parameters[0].kind is not parameters[0].VAR_KEYWORD
    if takes_one_dict and parameters[0].name not in args:
        with blaming(what):
            left_over = value.configure(dict(args))
        if isinstance(left_over, Mapping) and left_over:
            raise BadInput(f"{what} does not use these args: {', '.join(left_over)}. Remove them.")
    else:
        call_with_args(value.configure, args, what)
    return value


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Reports an exception in users' code as one line that says where it was raised."""
    try:
        yield
    except RollflowError:
        raise
    except ModuleNotFoundError as error:
        raise Missing(f"{what} needs the module {error.name!r}. Install it with pip.") from None
    except (Exception, SystemExit) as error:
        raise BadInput(f"{what} failed: {describe(error)}") from None


def describe(error: BaseException) -> str:
    """With the last line of the user's own code that it passed through, if there is one."""
    frames = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in frames if places.owner_of(frame.filename) == "user"] or frames
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames and type(error) is not SyntaxError else ""
    return f"{type(error).__name__}: {error}{place}"


def _with_keywords(function: Callable[..., Any], args: Mapping[str, Any], what: str) -> Any:
    try:
        inspect.signature(function).bind_partial(**args)
    except TypeError as error:
        raise BadInput(f"{what}: {error}. Remove it from args.") from None
    return functools.partial(function, **args)


def _search_path(name: str, folders: Sequence[Path]) -> tuple[str, Sequence[Path]]:
    """A module's name and the folders to look in, also where the path of its file is given."""
    if not name.endswith(".py"):
        return name, folders
    path = Path(name).expanduser()
    return path.stem, [(folder / path).parent for folder in folders]


def _import(name: str, folders: Sequence[Path]) -> tuple[ModuleType, Path | None]:
    top = name.partition(".")[0]
    for folder in folders:
        if _module_file(folder, name):
            if str(folder) not in sys.path:
                sys.path.append(str(folder))  # Last, so that it shadows nothing that is installed.
            places.add_project(folder)
            return _import_from(folder, name), folder
    if top in _TAKEN_NAMES or (spec := importlib.util.find_spec(top)) is None:
        tried = "".join(f"in {folder}, " for folder in dict.fromkeys(folders))
        if not tried:
            raise Missing(f"No module {name!r} is installed. Install its package, or mend the name.")
        raise Missing(f"There is no module {name!r} {tried}or installed. Put it beside the run file.")
    for path in [f"{folder}/" for folder in spec.submodule_search_locations or ()] or [str(spec.origin)]:
        if places.owner_of(path) == "library":
            places.add_installed_plugin(path)
    return importlib.import_module(name), None


def _import_from(folder: Path, name: str) -> ModuleType:
    """Imports the folder's module, under an alias where its name already means something else."""
    top, dot, rest = name.partition(".")
    own = importlib.machinery.PathFinder.find_spec(top, [str(folder)])
    assert own is not None
    usual = importlib.util.find_spec(top)
    shadowed = any(_module_file(folder, taken) for taken in _TAKEN_NAMES)
    if not shadowed and usual is not None and usual.origin == own.origin:
        return importlib.import_module(name)
    alias = f"{afresh.ALIAS}{digest(folder)[:8]}_{top}"
    if alias not in sys.modules:
        if own.origin is None:
            spec = importlib.machinery.ModuleSpec(alias, None, is_package=True)
            spec.submodule_search_locations = [str(folder / top)]
        else:
            spec = importlib.util.spec_from_file_location(alias, own.origin)
        assert spec is not None
        module = sys.modules[alias] = importlib.util.module_from_spec(spec)
        module.__dict__["__builtins__"] = {**vars(builtins), "__import__": _sibling_importer(folder)}
        try:
            if spec.loader is not None:
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[alias]
            raise
    return importlib.import_module(alias + dot + rest)


def _sibling_importer(folder: Path) -> Callable[..., ModuleType]:
    """An `__import__` under which `import tasks` means the user's tasks.py, as it would in a script."""

    def importer(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
        if level or not _module_file(folder, name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = _import_from(folder, name)
        if fromlist:
            return builtins.__import__(module.__name__, globals, locals, fromlist)
        return _import_from(folder, name.partition(".")[0])

    return importer


def _module_file(root: Path, name: str) -> Path | None:
    base = root.joinpath(*name.split("."))
    return next((p for p in (base / "__init__.py", base.with_name(f"{base.name}.py")) if p.is_file()), None)


def _files_along(root: Path, name: str) -> list[Path]:
    """Those of `a`, `a.b` and `a.b.c`, which an import of the last runs."""
    prefixes = accumulate(name.split("."), "{}.{}".format)
    return [file for prefix in prefixes if (file := _module_file(root, prefix))]


def _named_sources(module: ModuleType, root: Path | None) -> tuple[Path, set[Path]]:
    if (file := getattr(module, "__file__", None)) is None:
        return Path.cwd(), set()
    start, package = Path(file), None
    if root is None:
        # An installed plug-in: follow imports within its own package, not all of site-packages.
        package = module.__name__.partition(".")[0]
        root = start.parents[module.__name__.count(".") + (start.name == "__init__.py")]
    return root, _reachable([start], root, package)


def _reachable(waiting: list[Path], root: Path, package: str | None) -> set[Path]:
    seen = set()
    while waiting:
        if (path := waiting.pop()) not in seen:
            seen.add(path)
            waiting.extend(_imported_files(path, root, package))
    return seen


def _imported_files(path: Path, root: Path, package: str | None) -> Iterator[Path]:
    for level, name in imported_names(parse_source(path)):
        base = path.parents[level - 1] if level else root
        if base != root or package in (None, name.partition(".")[0]):
            yield from _files_along(base, name)


def imported_names(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Each with its number of leading dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, ".".join(filter(None, (node.module, alias.name)))) for alias in node.names)


def parse_source(path: Path) -> ast.Module:
    """Empty where it cannot be read."""
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])
