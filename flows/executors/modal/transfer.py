"""What goes through the Volume, besides what stages mirror by themselves."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from blocks.data import registry as named_datasets
from blocks.files import rollflow_home, write_json
from blocks.models import versions
from blocks.models.checksums import model_files
from blocks.models.registry import PREFIX, Registry
from blocks.models.weights import Weights
from blocks.plan import Plan
from blocks.storage import Entry, Store
from blocks.storage.buckets import Bucket
from blocks.storage.entries import MANIFEST
from blocks.storage.file_digests import content_digest
from blocks.storage.shared import mirror_of, registry_folder
from flows.executors.needs import texts_in
from rollflow.errors import Outage

_DATASET_KEYS = {"id", "train", "val", "dataset", "train_file", "val_file"}
_FILES = "files"


def impose(entry: Entry) -> None:
    """Makes the mirror hold this very entry. Otherwise an older one there, with the same key, would win."""
    if (mirror := mirror_of(entry.path)) is None:
        return
    there = json.loads(mirror.read(MANIFEST) or b"{}")
    if (there.get("files"), there.get("facts")) != (entry.digests, entry.metadata):
        if there:
            mirror.at(MANIFEST).remove()
        Store(entry.path.parents[1]).get(entry.path.parent.name, entry.path.name)


def pack(
    plan: Plan, volume: Bucket, sent: list[Entry], folders: list[str], check: Callable[[], None]
) -> dict[str, Any]:
    """Sends the model folders and registered datasets that a request needs, each once, and gives what `unpack` reads.

    `sent` are its inputs, the pinned models first. Folders keep their paths, because checkpoints name their base by it.
    """
    models = list(map(Weights.from_json, sent[0].metadata.values()))
    named = [name for w in models for name in (w.base, w.adapter, w.tokenizer and w.tokenizer[0]) if name]
    places = {
        folder: folder
        for folder in map(Path, (*folders, *named))
        if folder.is_absolute() and not any(folder.is_relative_to(entry.path) for entry in sent)
    }
    registry, histories = Registry(), {}
    for name in {*plan.local_models(), *(weights.label for weights in models)}:
        if name.startswith(PREFIX):
            version = registry.find(name)
            histories[version.name] = registry.history(version.name)
            places[_stored(version.name).path(version.number)] = version.path
    files = {there / file.name: file for there, here in places.items() for file in model_files(here)}
    contents, held = {}, set(volume.at(_FILES).children())
    for there, file in (*files.items(), *_datasets(plan)):
        check()
        content = contents[str(there)] = content_digest(file)
        if content not in held:
            volume.at(_FILES).upload(content, file)
            held.add(content)
    return {"files": contents, "histories": histories}


def unpack(packed: dict[str, Any], volume: Bucket, laid_out: dict[str, str]) -> None:
    """In the container. `laid_out` has the digests of the files that earlier requests brought, and gets the new."""
    for path, content in packed["files"].items():
        if laid_out.get(path) != content and not volume.at(_FILES).download(content, Path(path)):
            raise Outage(f"The copy of {path} is gone from the Volume.")
        laid_out[path] = content
    for name, history in packed["histories"].items():
        pointer = {"format": versions.FORMAT, "current": history[-1]["version"], "history": history}
        write_json(_stored(name).folder / "current.json", pointer)


def _datasets(plan: Plan) -> Iterator[tuple[Path, Path]]:
    root = registry_folder("datasets")
    for key, setting in (item for each in plan.trials or [plan] for item in each.composed.settings.items()):
        for found in filter(None, map(named_datasets.find, texts_in(key[-1] in _DATASET_KEYS and setting.value))):
            for file in (root / found.name / f"{found.version}.json", *found.files.values()):
                yield rollflow_home() / "datasets" / file.relative_to(root), file


def _stored(name: str) -> versions.HomeVersions:
    """Where a container, which has no shared storage, looks for a promoted model."""
    return versions.HomeVersions(rollflow_home() / "models" / name)
