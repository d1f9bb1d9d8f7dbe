"""Entry points: a run file is compiled into a graph of stages and run under Prefect."""

import os
import sys
from pathlib import Path


def _unshadow_own_packages() -> None:
    """`python -m` puts the working folder first, where a user's tasks.py would hide Rollflow's."""
    if sys.argv[:1] != ["-m"] or not sys.path:
        return
    first = Path(sys.path[0]).resolve()
    is_ours = first == Path(__file__).resolve().parents[1]
    if not is_ours and any((first / name).exists() for name in ("tasks.py", "tasks", "blocks.py", "blocks")):
        sys.path.append(sys.path.pop(0))


def _spin_briefly() -> None:
    """Before torch loads. Its waiting threads otherwise hold the cores that a second run needs, and both crawl."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


_unshadow_own_packages()
_spin_briefly()
