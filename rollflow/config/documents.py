"""Reads one TOML or YAML file into plain values, and knows the line of each key."""

import codecs
import itertools
import json
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollflow.errors import BadInput

SUFFIXES = (".toml", ".yaml", ".yml")
DICT = "<dict>"
"""The file name of a run that is given as a dict. Its text is JSON, and is never on disk."""
MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000

Key = tuple[str | int, ...]


@dataclass(frozen=True)
class Document:
    path: Path
    data: dict[str, Any]
    lines: dict[Key, int]

    def place(self, key: Key) -> str:
        """`file:line` of the key, or of the nearest table around it."""
        line = next((self.lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.lines), None)
        return f"{self.path}:{line}" if line else str(self.path)


@dataclass
class Library:
    """Reads a run's files, and remembers them. On a worker it starts with those that were sent."""

    texts: dict[Path, str] = field(default_factory=dict)
    moved: dict[str, str] = field(default_factory=dict)
    """Where the sender's absolute paths are here."""
    absolute: dict[str, str] = field(default_factory=dict)
    """The absolute paths that were asked for, each with its `~` expanded."""
    bundle: str | None = field(default=None, repr=False)
    """What it was sent as."""

    def path(self, text: str) -> Path:
        path = Path(self.moved.get(text, text)).expanduser()
        if path.is_absolute():
            self.absolute[text] = str(path)
        return path

    def read(self, path: Path) -> Document:
        if path.name == DICT:
            return Document(path, json.loads(self.text(path)), {})
        if path.suffix.lower() not in SUFFIXES:
            raise BadInput(f"{path} is not a run file. Its name must end in .toml, .yaml or .yml.")
        parse = _parse_toml if path.suffix.lower() == ".toml" else _parse_yaml
        try:
            data, lines = parse(self.text(path), path)
        except RecursionError:
            raise too_deep(str(path)) from None
        if not isinstance(data, dict):
            raise BadInput(f"{path} must hold a table of keys, such as `model: {{name: ...}}`.")
        return Document(path, data, lines)

    def text(self, path: Path) -> str:
        if (known := Path(os.path.normpath(path.absolute()))) not in self.texts:
            self.texts[known] = _read_text(path)
        return self.texts[known]


def parse_value(text: str) -> Any:
    """The value of `key=value`: TOML, JSON or YAML flow syntax, else the text itself."""
    try:
        return _parse_value(text)
    except (_TooDeep, RecursionError):
        raise too_deep(f"The override whose value starts with {text[:20]}") from None


def _parse_value(text: str) -> Any:
    if text in ("null", "true", "false", "True", "False"):
        return None if text == "null" else text.lower() == "true"
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+)(e[-+]?\d+)?", text):
        return float(text)
    try:
        value = tomllib.loads(f"value = {text}")["value"]
        if "\n" not in text and "#" not in text and isinstance(value, int | float | str | list | dict):
            return value
    except tomllib.TOMLDecodeError:
        pass
    if text.startswith(("[", "{")) and text.endswith(("]", "}")):
        try:
            return _parse_yaml(text, Path("value"))[0]
        except _TooDeep:
            raise
        except BadInput:
            pass
    return text


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise BadInput(f"The run file {path} does not exist. Check the path.") from None
    except OSError as error:
        raise BadInput(f"The run file {path} cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise BadInput(f"{path} is larger than 1 MiB, the limit for a run file. Move data to a dataset file.")
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


class _TooDeep(BadInput):
    pass


def too_deep(place: str) -> BadInput:
    return _TooDeep(f"{place}: values nest more than {MAX_DEPTH} deep, the limit for a run file. Flatten them.")


def _check_limits(key: Key, values_built: int, place: str) -> None:
    """Called as each value is built, so that an alias bomb is refused before it is expanded."""
    if len(key) > MAX_DEPTH:
        raise too_deep(place)
    if values_built > MAX_VALUES:
        raise BadInput(
            f"{place}: the file holds more than {MAX_VALUES:,} values once aliases are expanded, "
            "the limit for a run file. Remove the repetition."
        )


def _parse_toml(text: str, path: Path) -> tuple[Any, dict[Key, int]]:
    import tomlkit
    from tomlkit.exceptions import ParseError, TOMLKitError

    try:
        data = tomlkit.parse(text).unwrap()
    except TOMLKitError as error:
        line = error.line if isinstance(error, ParseError) else _first_bad_line(text)
        cause = re.sub(r" at line \d+ col \d+", "", str(error)).rstrip(".")
        hint = _likely_cause(text, int(line)) or "Text needs straight quotes, and each key may appear once."
        raise BadInput(f"{path}:{line}: this is not valid TOML: {cause}. {hint}") from None
    built = itertools.count(1)

    def plain(value: Any, key: Key) -> Any:
        _check_limits(key, next(built), str(path))
        if isinstance(value, dict):
            return {name: plain(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [plain(item, (*key, index)) for index, item in enumerate(value)]
        return value if isinstance(value, str | int | float) else value.isoformat()

    return plain(data, ()), _toml_lines(text)


def _likely_cause(text: str, line: int) -> str | None:
    """What pasting from a page or a chat leaves behind, on that line or the one before."""
    nearby = "\n".join(text.split("\n")[max(0, line - 2) : line])
    remedies = {
        "```": "Remove the ``` lines.",
        "\xa0": "Replace the non-breaking space there with a plain one.",
        "“": "Use straight quotes.",
        "\n\t": "Indent with spaces, not tabs.",
    }
    return next((remedy for mark, remedy in remedies.items() if mark in nearby), None)


def _first_bad_line(text: str) -> str:
    """tomlkit reports some repeated keys with no position; the standard parser gives one."""
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if found := re.search(r"line (\d+)", str(error)):
            return found[1]
    return str(text.count("\n") + 1)


_TOML_PART = r"""[\w-]+|"[^"]*"|'[^']*'"""
_TOML_KEY = rf"(?:{_TOML_PART})(?:\s*\.\s*(?:{_TOML_PART}))*"
_TOML_LINE = re.compile(rf"\s*(?:(\[\[?)\s*({_TOML_KEY})\s*\]\]?\s*(?:#.*)?$|({_TOML_KEY})\s*=)")


def _toml_lines(text: str) -> dict[Key, int]:
    """tomlkit keeps no positions, so headers and keys are found again in text known to be valid."""
    lines: dict[Key, int] = {}
    last_index: dict[Key, int] = {}
    table: Key = ()
    in_string = False
    for number, line in enumerate(text.split("\n"), 1):
        if not in_string and (match := _TOML_LINE.match(line)):
            names = [part.strip("\"'") for part in re.findall(_TOML_PART, match[2] or match[3])]
            key: Key = () if match[1] else table
            for position, name in enumerate(names, 1):
                key = (*key, name)
                lines.setdefault(key, number)
                if match[1] == "[[" and position == len(names):
                    last_index[key] = last_index.get(key, -1) + 1
                if key in last_index:
                    key = (*key, last_index[key])
                    lines.setdefault(key, number)
            table = key if match[1] else table
        in_string ^= (line.count('"""') + line.count("'''")) % 2 == 1
    return lines


def _parse_yaml(text: str, path: Path) -> tuple[Any, dict[Key, int]]:
    import yaml

    lines: dict[Key, int] = {}
    built = itertools.count(1)

    def build(node: Any, key: Key) -> Any:
        place = f"{path}:{node.start_mark.line + 1}"
        _check_limits(key, next(built), place)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise BadInput(f"{place}: the tag {node.tag} is not read. Write a plain value.")
        if isinstance(node, yaml.ScalarNode):
            return _yaml_scalar(node.value) if not node.style else node.value
        if isinstance(node, yaml.SequenceNode):
            lines.update({(*key, index): item.start_mark.line + 1 for index, item in enumerate(node.value)})
            return [build(item, (*key, index)) for index, item in enumerate(node.value)]
        merged, own = {}, {}
        for name_node, value_node in node.value:
            name, line = name_node.value, name_node.start_mark.line + 1
            if not isinstance(name, str):
                raise BadInput(f"{path}:{line}: a key must be plain text.")
            if name_node.tag.endswith(":merge"):
                bases = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                if not all(isinstance(base, yaml.MappingNode) for base in bases):
                    raise BadInput(f"{path}:{line}: `<<` merges tables only.")
                for base in bases:
                    merged = build(base, key) | merged
            elif name in own:
                first = lines[(*key, name)]
                raise BadInput(f"{path}:{line}: duplicate key {name!r}, first on line {first}. Remove one.")
            else:
                lines[(*key, name)] = line
                own[name] = build(value_node, (*key, name))
        return merged | own

    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = _likely_cause(text, line) or "Correct that line."
        raise BadInput(f"{path}:{line}: this is not valid YAML: {error.problem}. {hint}") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not valid YAML: {error}. Save it as UTF-8 text.") from None
    return ({} if root is None else build(root, ())), lines


def _yaml_scalar(text: str) -> Any:
    """YAML 1.2's types. PyYAML follows 1.1, where 1e-3 is text, `no` is false and 010 is 8."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?\d{1,100}(_\d{3})*", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    return text
