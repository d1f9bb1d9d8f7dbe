"""Turns Python's values into a request: data becomes temporary files, and functions become references."""

import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from blocks.data.tasks.rows import jsonable
from blocks.envs.catalog.objects import listed_rows
from blocks.envs.plugins import afresh, live
from blocks.files import locked, remove, rollflow_home, write_json_lines
from rollflow.config.compose import Command, Request
from rollflow.config.documents import DICT, MAX_DEPTH, Library, too_deep
from rollflow.digests import digest, file_digest
from rollflow.errors import BadInput
from rollflow.protocols import Environment
from rollflow.records import Task

_TASKS = re.compile(r"^(env|eval)\.(.+\.)?(id|env_id|val)$|dataset\.(train|val)$|^eval\.dataset$")
_ROWS = re.compile(r"(^|\.)(train_file|val_file)(\.path)?$")
_CODE = re.compile(r"(^|\.)((evaluator|agent)(\.\d+)?(\.name)?|agent\.args\.(tools|feedback)|entrypoint)$")


class Arguments(ExitStack):
    """A request is good until this closes."""

    def __enter__(self) -> Self:
        self._folder = rollflow_home() / "given"
        self.callback(_remove_unless_in_use, self._folder)
        self.enter_context(locked(self._folder.with_suffix(".lock"), shared=True))
        self.enter_context(afresh.importing_afresh())
        self.enter_context(live.holding())
        self._stems = Counter[str]()
        self._files: dict[int, tuple[Any, str]] = {}
        return self

    def request(self, command: Command, run: Any, overrides: Any, flags: Mapping[str, tuple[str, Any]]) -> Request:
        if not isinstance(overrides, Mapping | None):
            raise BadInput('overrides must be a dict, such as {"training.learning_rate": 1e-4}.')
        library = None
        if isinstance(run, str | os.PathLike):
            target = os.fspath(run)
        else:
            if not isinstance(run, Mapping) or _has_splits(run):
                if command == "train":
                    raise BadInput(f"train takes a run file or a dict of its keys, not {type(run).__name__}.")
                run = {"env": list(run) if _is_list_of(run, str | os.PathLike) else [{"id": run}]}
            target, library = DICT, Library({Path(DICT).absolute(): json.dumps(self._plain(run, ""))})
        flags = {key: (name, self._plain(value, key)) for key, (name, value) in flags.items()}
        plain = ((str(key), self._plain(value, str(key))) for key, value in (overrides or {}).items())
        return Request(command, target, tuple(text for pair in plain for text in _overrides(*pair)), flags, library)

    def _plain(self, value: Any, key: str, depth: int = 0) -> Any:
        """As a run file could hold it. `key` is dotted, without positions in lists."""
        if depth > MAX_DEPTH:
            raise too_deep(key[:80])
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if value is None or isinstance(value, str | int | float):
            return value
        if key.startswith("sweep.") and isinstance(value, list | tuple | range):
            return [self._plain(item, key.removeprefix("sweep."), depth + 1) for item in value]
        is_free = re.search(r"args\.|_config\.", key) is not None
        if not is_free and _TASKS.search(key):
            return self._tasks(value, key)
        if not is_free and _ROWS.search(key) and not (_is_weighted(value) or _is_mix(value)):
            return self._file(value, key)
        if isinstance(value, Mapping):
            return {str(k): self._plain(v, f"{key}.{k}".lstrip("."), depth + 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            if key == "env":
                value = [env if isinstance(env, Mapping) and not _has_splits(env) else {"id": env} for env in value]
            return [self._plain(item, key, depth + 1) for item in value]
        if _CODE.search(key):
            return live.reference_to(value)
        if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
            return self._plain(value.tolist(), key, depth + 1)
        raise BadInput(f"{key} cannot be a {type(value).__name__}. Give text, a number, a list or a dict.")

    def _tasks(self, value: Any, key: str) -> str:
        if callable(value) or isinstance(value, Environment):
            return live.reference_to(value)
        splits = value.values() if isinstance(value, Mapping) else [value]
        if any(isinstance(rows, list | tuple) and any(isinstance(row, Task) for row in rows) for rows in splits):
            return live.reference_to(value, "data")
        return self._file(value, key)

    def _file(self, data: Any, key: str) -> str:
        """Equal data gets an equal path, so that two runs' settings differ only where their data does."""
        if id(data) in self._files:
            return self._files[id(data)][1]
        stem = found[2] if (found := _ROWS.search(key)) else "data"
        self._stems[stem] += 1
        (draft := self._folder / uuid.uuid4().hex).mkdir(parents=True)
        path = draft / f"{stem}-{self._stems[stem]}".removesuffix("-1")
        if not isinstance(data, Mapping):
            _write(path := path.with_suffix(".jsonl"), data, key)
        elif _ROWS.search(key) or not data or not all(map(_holds_rows, data.values())):
            remedy = "Give a list of dicts, a data frame, or one split of a DatasetDict"
            raise BadInput(f"{key} is a dict, where rows belong. {remedy}.")
        else:
            path.mkdir()
            for number, (split, rows) in enumerate(data.items()):
                _write(path / f"{number}.jsonl", rows, f"{key}.{split}")
            listed = (f'{_as_text(str(split))} = "{number}.jsonl"' for number, split in enumerate(data))
            (path / "dataset.toml").write_text("\n".join(["[splits]", *listed]), encoding="utf-8")
        content = digest(path.name, [file_digest(file) for file in sorted(draft.rglob("*.*"))])
        if not (path := self._folder / content / path.name).exists():
            with suppress(OSError):  # Another process may just have done it.
                draft.rename(path.parent)
        self._files[id(data)] = data, str(path)
        return str(path)


def _remove_unless_in_use(folder: Path) -> None:
    """The last run to end removes all. A run's own folder keeps its tasks."""

    def give_up() -> None:
        raise TimeoutError

    with suppress(TimeoutError), locked(folder.with_suffix(".lock"), give_up):
        remove(folder)


def without_folder(message: str) -> str:
    """The files are gone by the time that it is read."""
    return re.sub(rf"{re.escape(str(rollflow_home()))}/given/\w+/", "", message)


def _write(path: Path, data: Any, key: str) -> None:
    if not _is_frame(data) and (not isinstance(data, Iterable) or isinstance(data, str | bytes | Mapping)):
        raise BadInput(f"{key} cannot be a {type(data).__name__}. Give a list of dicts, a data frame or a Dataset.")
    if not (rows := listed_rows(data, key)):
        raise BadInput(f"{key} has no rows. Give at least one.")
    write_json_lines(path, map(jsonable, rows))


def _is_frame(value: Any) -> bool:
    return type(value).__name__ == "DataFrame"


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, kind) for item in value)


def _holds_rows(value: Any) -> bool:
    """Not a column's values, as in {"question": [...]}."""
    return _is_list_of(value, Mapping | Task) or not isinstance(
        value, list | tuple | str | Mapping | int | float | None
    )


def _has_splits(value: Mapping[Any, Any]) -> bool:
    """No run file has such a key at its top."""
    return any(_holds_rows(value.get(split)) for split in ("train", "test", "validation"))


def _is_weighted(value: Any) -> bool:
    return isinstance(value, Mapping) and "path" in value and {*value} <= {"path", "weight"}


def _is_mix(value: Any) -> bool:
    """Several training files or frames, and not the rows of one. A row is a dict, or a list of messages."""
    return _is_list_of(value, object) and all(
        _is_weighted(v) or not isinstance(v, Mapping | list | None) for v in value
    )


def _overrides(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value and all(re.fullmatch(r"[\w-]+", name) for name in value):
        for name, item in value.items():
            yield from _overrides(f"{key}.{name}", item)
    else:
        yield f"{key}={_as_text(value)}"


def _as_text(value: Any) -> str:
    """JSON, which an override reads as it is meant once no character could start a comment or be refused."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[#\x7f-\x9f\u2028\u2029\ufeff]", lambda found: f"\\u{ord(found[0]):04x}", text)
