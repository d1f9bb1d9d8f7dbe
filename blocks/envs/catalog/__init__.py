"""Opens an environment by its id, and lists the catalog."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from blocks.data import registry
from blocks.envs.catalog import alphabet_sort, gym, voice_commands
from blocks.envs.catalog.arithmetic import OPERATIONS, open_arithmetic
from blocks.envs.catalog.files import open_path, open_registered
from blocks.envs.catalog.hub import BENCHMARKS, open_benchmark, open_repo
from blocks.envs.catalog.objects import source_from_object
from blocks.envs.harbor.source import installed_harbor, open_harbor_registry
from blocks.envs.plugins.loading import Plugin, entry_point_names, entry_points, load_entry_point, load_plugin
from blocks.envs.source import Source
from blocks.envs.verifiers import source as verifiers
from blocks.envs.verifiers.installed import all_installed, install_command, local_folder
from rollflow.config.source_id import SourceId
from rollflow.errors import BadInput, Missing, did_you_mean

__all__ = ["Source", "catalog", "open_source", "source_from_object"]

ENTRY_POINTS = "rollflow.environments"
_GENERATED = (*OPERATIONS, alphabet_sort.NAME, voice_commands.NAME)


def open_source(id: SourceId, args: Mapping[str, Any], folders: Sequence[Path], env_dir: Path | None = None) -> Source:
    """Uses no network. Local data is sampled, to check its columns and choose its evaluator.

    `env_dir` is a folder of verifiers environments, whose copy of one comes before any other.
    """
    match id.kind:
        case "path":
            return verifiers.open_folder(Path(id.name), args) or open_path(Path(id.name), args)
        case "hf":
            return open_repo(id.name, id.version, args)
        case "reasoning-gym":
            return gym.open_gym(id.name, args)
        case "plugin":
            return _open_plugin(load_plugin(id.name, folders), id, args)
        case "name":
            found = (
                (verifiers.open_named(id, args, folder) if (folder := local_folder(id, [env_dir])) else None)
                or (None if id.owner else _open_registered(id, args) or _open_built_in(id, args))
                or _open_entry_point(id, args)
                or open_harbor_registry(id, args)
                or verifiers.open_named(id, args)
            )
            if found is None:
                raise _not_found(id, folders)
            return _noting_hidden(found, id)


def catalog() -> list[dict[str, Any]]:
    entries = [
        *((name, operation.description, "last number") for name, operation in OPERATIONS.items()),
        (alphabet_sort.NAME, alphabet_sort.DESCRIPTION, "credit per turn"),
        (voice_commands.NAME, voice_commands.DESCRIPTION, "same call"),
        *((name, benchmark.description, benchmark.evaluator) for name, benchmark in BENCHMARKS.items()),
        ("reasoning-gym:TASK", gym.DESCRIPTION, "its own"),
        *((name, "From an installed package.", "its own") for name in entry_point_names(ENTRY_POINTS)),
        *(
            (f"{env.id}@{env.version}", f"Installed, with verifiers {env.verifiers}. {env.description}", "its own")
            for env in all_installed()
        ),
        *((found["id"], f"Installed: {found['tasks']} Harbor tasks.", "its own") for found in installed_harbor()),
    ]
    return [dict(zip(("name", "description", "evaluator"), entry, strict=True)) for entry in entries]


def _open_registered(id: SourceId, args: Mapping[str, Any]) -> Source | None:
    newest, built_in = registry.find(id.name), id.name in (*_GENERATED, *BENCHMARKS)
    if newest is None or (built_in and newest.kind == "rows"):
        return None
    if (found := registry.find(id.text)) is None:
        raise Missing(f"{id.name} has no version {id.version}. Its newest is {id.name}@{newest.version}.")
    source = open_registered(found, args)
    if built_in:
        source.remarks.append(f"{id.name} is the registered dataset of that name, not the catalog's.")
    return source


def _open_built_in(id: SourceId, args: Mapping[str, Any]) -> Source | None:
    name = id.name.lower().replace("_", "-")
    if name in BENCHMARKS:
        return open_benchmark(name, BENCHMARKS[name], id.version, args)
    if name not in _GENERATED:
        return None
    if id.version:
        raise BadInput(f"{name} is built in and has no versions. Remove @{id.version}.")
    if name == voice_commands.NAME:
        return voice_commands.open_voice_commands(args)
    return open_arithmetic(name, args) if name in OPERATIONS else alphabet_sort.open_alphabet_sort(args)


def _open_entry_point(id: SourceId, args: Mapping[str, Any]) -> Source | None:
    for point in entry_points(ENTRY_POINTS):
        if point.name.replace("_", "-") != id.name.replace("_", "-"):
            continue
        if point.dist and id.version not in (None, "latest", point.dist.version):
            raise Missing(
                f"{id.text} is asked for, and {point.dist.version} is installed. "
                f"Run: pip install {point.dist.name}=={id.version}"
            )
        if plugin := load_entry_point(ENTRY_POINTS, point.name):
            return _open_plugin(plugin, id, args)
    return None


def _open_plugin(plugin: Plugin, id: SourceId, args: Mapping[str, Any]) -> Source:
    return replace(source_from_object(plugin.value, id.name, plugin.source_digest, args), plugin=plugin)


def _noting_hidden(source: Source, id: SourceId) -> Source:
    if not source.dataset.startswith("verifiers:") and (hidden := all_installed(id.name)):
        source.remarks.append(
            f"{id.name} is not the verifiers environment of that name. For that one, write "
            f"{hidden[0].owner or 'verifiers'}/{hidden[0].name}."
        )
    return source


def _not_found(id: SourceId, folders: Sequence[Path]) -> Missing:
    command = install_command(local_folder(id, [folder / "environments" for folder in folders]) or id.text)
    if id.owner:
        return Missing(
            f"The environment {id.text} is not installed. If it is a Hugging Face dataset, write hf:{id.text}. "
            f"Otherwise run: {command}"
        )
    known = [*(entry["name"].rpartition("/")[2] for entry in catalog()), *registry.registered_names()]
    return Missing(
        f"There is no environment or dataset named {id.text!r}.{did_you_mean(id.name, known)} "
        "`rollflow env list` shows the catalog, and `rollflow dataset register NAME FILE` adds a dataset. "
        f"If it is a verifiers environment or a Harbor dataset, run: {command}"
    )
