"""In a process that outlives its runs, such as a notebook's, each run imports `module:attr` from the files anew."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from blocks.envs.plugins import watch
from blocks.envs.plugins.places import owner_of

ALIAS = "_rollflow_plugin_"
callers_modules: dict[str, ModuleType] = {}
"""As they were when the run began. Empty under the command line."""
_searched: set[tuple[str, tuple[Path, ...]]] = set()


@contextmanager
def importing_afresh() -> Iterator[None]:
    """Afterwards the caller has its own modules back, and its files are not watched."""
    importlib.invalidate_caches()
    callers_modules.update(sys.modules)
    try:
        yield
    finally:
        watch.stop()
        for name, module in list(sys.modules.items()):
            if callers_modules.get(name) is not module and _is_searched(name, module):
                del sys.modules[name]
        sys.modules.update({name: module for name, module in callers_modules.items() if name not in sys.modules})
        callers_modules.clear()
        _searched.clear()


def set_aside(name: str, folders: Sequence[Path]) -> None:
    """The caller's copies of that module and of its neighbours, which may be older than their files."""
    if callers_modules:
        _searched.add((name.partition(".")[0], tuple(folders)))
        for known, module in callers_modules.items():
            if sys.modules.get(known) is module and _is_searched(known, module):
                del sys.modules[known]


def _is_searched(name: str, module: ModuleType) -> bool:
    top, spec = name.partition(".")[0], vars(module).get("__spec__") if isinstance(module, ModuleType) else None
    if spec is None or top == "__main__":
        return False
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    if "-packages/" in place or not place.startswith("/") or owner_of(place) != "user":
        return False
    return top.startswith(ALIAS) or any(
        top == wanted or place.startswith(tuple(f"{folder}/{top}" for folder in folders))
        for wanted, folders in _searched
    )
