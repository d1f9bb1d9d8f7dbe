"""Checks of single values. Each ValueError completes the sentence "<key> ..."."""

import math
import re
from typing import Any
from urllib.parse import urlsplit

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


def check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError("must start with a letter or digit, and hold only those, '_', '.' and '-' (100 at most)")
    return name


def as_name(text: str) -> str:
    """The nearest thing to `text` that `check_name` accepts."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-._")[:90] or "unnamed"


def check_count(count: int) -> int:
    if count < 1 and count != -1:
        raise ValueError("must be at least 1, or -1 for all")
    return count


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL such as http://127.0.0.1:8000/v1")
    if parts.username or parts.password:
        raise ValueError("must hold no credentials; put the key in a variable and name it in api_key_var")
    return url.rstrip("/")


def check_store(store: str) -> str:
    parts = urlsplit(store)
    if parts.password or parts.query:
        raise ValueError("must hold no credentials; keep them in the environment or in a store block")
    if not store.startswith(("/", "block:")) and not (parts.scheme and "://" in store):
        raise ValueError("must be an absolute folder, a URL such as s3://bucket/rollflow, or block:NAME")
    return store


def check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("must be the name of an environment variable, not the key itself")
    return name


def check_train_files(value: Any) -> Any:
    """Before pydantic, which would complain once for each form that the value may take."""
    if value is None or (isinstance(value, str) and value):
        return value
    files = [{"path": file} if isinstance(file, str) else file for file in value] if isinstance(value, list) else []
    tables = [file for file in files if isinstance(file, dict) and file.keys() <= {"path", "weight"}]
    if not files or tables != files or not all(isinstance(file.get("path"), str) and file["path"] for file in tables):
        raise ValueError('must be a file, or a list such as [{ path = "a.jsonl", weight = 3 }, ...]')
    weights: list[Any] = [file["weight"] for file in tables if file.get("weight") is not None]
    if len(weights) not in (0, len(files)):
        raise ValueError("must give a weight to every file or to none")
    if weights and not (all(type(w) in (int, float) and 0 <= w < math.inf for w in weights) and any(weights)):
        raise ValueError("must have weights that are numbers from 0 up, one of them above 0")
    return value


def parse_indices(text: str) -> list[range]:
    """Reads "2,5-8" as inclusive ranges."""
    ranges = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError('must list positions and rising ranges, such as "2,5-8"')
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges
