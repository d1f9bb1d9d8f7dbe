"""The Python API, and what plug-ins may import. Everything else in these packages is internal."""

import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollflow.errors import BadInput, Missing, Outage, RollflowError, StageFailed
from rollflow.messages import Message, text_of, thinking_of
from rollflow.protocols import Agent, AgentContext, AgentSandbox, Environment, Evaluator
from rollflow.records import Episode, Score, Step, Task

if TYPE_CHECKING:
    from flows.api import Run, evaluate, load_run, train

__all__ = [
    "Agent",
    "AgentContext",
    "AgentSandbox",
    "BadInput",
    "Environment",
    "Episode",
    "Evaluator",
    "Message",
    "Missing",
    "Outage",
    "RollflowError",
    "Run",
    "Score",
    "StageFailed",
    "Step",
    "Task",
    "evaluate",
    "load_run",
    "text_of",
    "thinking_of",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rollflow' has no attribute {name!r}")
    root = Path(__file__).parents[1]
    sys.path.insert(0, str(root))  # A notebook's folder comes first, and may hold a tasks.py.
    try:
        packages = [importlib.import_module(package) for package in ("flows", "tasks", "blocks")]
    finally:
        sys.path.remove(str(root))
    for package in packages:
        if Path(package.__file__ or "").resolve() != (root / package.__name__ / "__init__.py").resolve():
            raise BadInput(f"{package!r} has the name of one of Rollflow's packages. Rename it, and restart Python.")
    variables = set(os.environ)
    api = importlib.import_module("flows.api")
    for added in set(os.environ) - variables:  # Polars sets its own as it loads.
        del os.environ[added]
    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
