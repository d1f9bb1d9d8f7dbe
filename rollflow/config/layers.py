"""Turns a file or one command-line value into settings under native keys, and lays them over earlier ones."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rollflow.config.dialects import ENV_KEYS, Dialect, env_scope, to_native
from rollflow.config.documents import MAX_DEPTH, Document, Key, Library, too_deep
from rollflow.config.settings import Setting, Settings, Tier, dotted, leaves
from rollflow.config.values import as_name
from rollflow.config.verifiers_files import V1, dialect_of
from rollflow.errors import BadInput
from rollflow.nesting import nests_deeper

MAX_ENVIRONMENTS = 256


@dataclass
class Stack:
    settings: Settings = field(default_factory=Settings)
    ignored: dict[str, list[str]] = field(default_factory=dict)
    """The keys that mean nothing here, by reason."""
    name_suffixes: dict[int, str] = field(default_factory=dict)
    """What tells the environments of a sweep apart."""
    dialect: Dialect = field(default_factory=Dialect)
    """The run file's, in which its overrides are read too."""
    layers: int = 0

    def add_file(self, path: Path, library: Library) -> None:
        documents = list(_lineage(path, (), set(), library))
        self.dialect = dialect_of(documents)
        for document in documents:
            self._add_document(document)

    def add_value(self, key: Key, value: Any, source: str, tier: Tier) -> None:
        if len(key) > MAX_DEPTH or nests_deeper(value, MAX_DEPTH):
            raise too_deep(source[:80])
        self.layers += 1
        origin = Setting(None, source, tier, Path.cwd(), layer=self.layers)
        if key == ("env",) and isinstance(value, list):
            self._replace_envs([({"id": v} if isinstance(v, str) else v, ()) for v in value], lambda _: origin)
            return
        for leaf, item in leaves(value, key):
            self.put(leaf, replace(origin, value=item, written_as=leaf))

    def _add_document(self, document: Document) -> None:
        self.layers += 1
        folder = document.path.absolute().parent

        def origin(written: Key, tier: Tier = Tier.FILE) -> Setting:
            return Setting(None, document.place(written), tier, folder, written, self.layers)

        data = {name: value for name, value in document.data.items() if name != "extends"}
        tables, suffixes = (None, {}) if self.dialect is V1 else _take_env_tables(data, document)
        if tables is not None:
            self._replace_envs(tables, lambda written: origin(written, Tier.ENV_TABLE))
            self.name_suffixes = suffixes
        for key, value in leaves(data):
            self.put(key, replace(origin(key), value=value))

    def _replace_envs(self, tables: list[tuple[Any, Key]], origin: Callable[[Key], Setting]) -> None:
        self.settings.drop(("env",))
        self.name_suffixes = {}
        for index, (table, written) in enumerate(tables):
            if not isinstance(table, dict) or not table:
                raise BadInput(f"{origin(written).source}: each environment must be a table with an `id`.")
            for key, value in leaves(table):
                setting = replace(origin((*written, *key)), value=value)
                self.put(("env", index, *key), replace(setting, written_as=("env", index, *key)))

    def put(self, written: Key, setting: Setting) -> None:
        if written[0] == "sweep":  # A key may be quoted or not, so its dots do not nest.
            label = ".".join(str(part).strip("\"'") for part in written[1:])
            if label or setting.value != {}:
                self._put_native(("sweep", label) if label else written[:1], setting.value, setting)
            return
        if reason := self.dialect.why_ignored(written):
            self.ignored.setdefault(reason, []).append(dotted(written))
            return
        if setting.value == {} and self.dialect.is_table(written):
            return
        try:
            read = list(self.dialect.read(written, setting.value))
        except ValueError as error:
            raise BadInput(f"{setting.source}: {dotted(written)} {error}.") from None
        for key, value in read:
            self._put_native(*to_native(key, value), setting)

    def _put_native(self, key: Key, value: Any, setting: Setting) -> None:
        if key == ("endpoints_path",) or key[2:] == ("endpoints_path",):
            key = ("endpoints_path",)
        for leaf, item in self._evaluator_leaves(key, value, setting):
            if self._yields_to(self.settings.get(leaf), setting, item):
                continue
            if item is None and "args" not in leaf and "sampling_args" not in leaf:
                self.settings.drop(leaf)
            else:
                self.settings.put(leaf, replace(setting, value=item))

    def _evaluator_leaves(self, key: Key, value: Any, setting: Setting) -> Iterator[tuple[Key, Any]]:
        """Evaluators are held as a numbered list, so that an override reaches into one."""
        scope = env_scope(key)
        rest = key[len(scope) :]
        if rest[:2] == ("agent", "evaluator"):
            rest = rest[1:]
        prefix = (*scope, "evaluator")
        if not scope or rest[:1] != ("evaluator",) or value is None:
            yield key, value
        elif len(rest) == 1:
            self.settings.drop(prefix)
            for index, item in enumerate(value if isinstance(value, list) else [value]):
                yield from leaves({"name": item} if isinstance(item, str) else item, (*prefix, index))
        elif str(rest[1]).isdigit():
            yield (*prefix, int(rest[1]), *rest[2:]), value
        else:
            if rest[1] == "name" and self.settings.value(*prefix, 0, "name") not in (None, value):
                for old, earlier in self.settings.under(prefix).items():
                    if earlier.layer != setting.layer and earlier.tier != Tier.OVERRIDE:
                        del self.settings[old]
            yield (*prefix, 0, *rest[1:]), value

    @staticmethod
    def _yields_to(earlier: Setting | None, setting: Setting, value: Any) -> bool:
        """Settles two spellings of one key."""
        if earlier is None or earlier.written_as == setting.written_as or setting.tier == Tier.OVERRIDE:
            return False
        if "data" in (earlier.written_as[0], setting.written_as[0]):
            return setting.written_as[0] == "data"
        if earlier.layer == setting.layer and earlier.value != value:
            raise BadInput(
                f"{setting.source}: {dotted(setting.written_as)} and {dotted(earlier.written_as)} "
                f"({earlier.source}) are the same setting, with different values. Keep one."
            )
        return False


def _lineage(path: Path, children: tuple[Path, ...], seen: set[Path], library: Library) -> Iterator[Document]:
    """Bases first. A base that two files share is applied once, before both."""
    identity = path.resolve()
    if identity in seen:
        return
    document = library.read(path)
    bases = document.data.get("extends") or []
    place = document.place(("extends",))
    for name in bases if isinstance(bases, list) else [bases]:
        if not isinstance(name, str):
            raise BadInput(f"{place}: extends must be a path or a list of paths.")
        base = path.parent / library.path(name)
        chain = (*children, path)
        if base.resolve() in [child.resolve() for child in chain]:
            cycle = " → ".join(file.name for file in (*chain, base))
            raise BadInput(f"{place}: extends forms a cycle: {cycle}. Remove one of the links.")
        if not base.is_file():
            raise BadInput(f"{place}: extends names {base}, which does not exist. It is relative to this file.")
        yield from _lineage(base, chain, seen, library)
    seen.add(identity)
    yield document


def _take_env_tables(data: dict[str, Any], document: Document) -> tuple[list[tuple[Any, Key]] | None, dict[int, str]]:
    """Removes `[[env]]`, `[[eval]]` and `[[ablation]]` from `data`; gives each table and where it stood."""
    if isinstance(data.get("env"), dict):
        raise BadInput(
            f"{document.place(('env',))}: env is a list of tables: write [[env]]. "
            "Environment variables go under [run.env], and a verifiers.v1 taskset under [env.taskset]."
        )
    names = [name for name in ("env", "eval", "ablation") if isinstance(data.get(name), list)]
    tables: list[tuple[Any, Key]] = []
    suffixes = {}
    for name in names:
        for index, table in enumerate(data.pop(name)):
            place = document.place((name, index))
            table = {"id": table} if isinstance(table, str) else table
            for variant, suffix in _sweep(table, place) if name == "ablation" else [(table, "")]:
                suffixes[len(tables)] = suffix
                tables.append((variant, (name, index)))
            if len(tables) > MAX_ENVIRONMENTS:
                raise BadInput(f"{place}: a run may have {MAX_ENVIRONMENTS} environments. Split the file.")
    return (tables if names else None), suffixes


def _sweep(table: Any, place: str) -> Iterator[tuple[dict[str, Any], str]]:
    def respelt(part: Any) -> dict[Key, Any]:
        return {(ENV_KEYS.get(str(key[0]), key[0]), *key[1:]): value for key, value in leaves(part)}

    axes = respelt(table.get("sweep")) if isinstance(table, dict) else {}
    if not axes or not all(isinstance(values, list) and values for values in axes.values()):
        raise BadInput(f"{place}: an [[ablation]] needs an [ablation.sweep] table of lists that are not empty.")
    if math.prod(map(len, axes.values())) > MAX_ENVIRONMENTS:
        raise BadInput(f"{place}: this sweep gives more than {MAX_ENVIRONMENTS} environments. Shorten a list.")
    fixed = respelt({name: value for name, value in table.items() if name != "sweep"})
    for values in itertools.product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        variant = Settings()
        for key, value in (fixed | chosen).items():
            variant.put(key, Setting(value, place, Tier.ENV_TABLE, Path()))
        labels = (f"{key[-1]}-{value}" for key, value in chosen.items() if key != ("id",))
        yield variant.tree(), "".join(f"-{as_name(label)}" for label in labels)
