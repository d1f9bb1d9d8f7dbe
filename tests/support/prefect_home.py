"""Prefect takes longer to migrate a new database than to start, so an empty one is kept for each of its releases."""

import shutil
import sqlite3
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from blocks.files import replacing

_MIGRATED = Path.home() / ".cache" / "rollflow-tests" / f"prefect-{version('prefect')}.db"


def with_migrated_database(home):
    with suppress(FileNotFoundError):
        shutil.copyfile(_MIGRATED, home / "prefect.db")
    return home


def keep_migrated_database(home):
    """While its server has recorded nothing."""
    if not _MIGRATED.exists():
        with (
            replacing(_MIGRATED) as kept,
            closing(sqlite3.connect(home / "prefect.db")) as source,
            closing(sqlite3.connect(kept)) as target,
        ):
            source.backup(target)
