"""Takes a model's folder through the store. It keeps its path, because checkpoints name their base by that."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from blocks.files import locked, replacing, rollflow_home
from blocks.models.checksums import files_digest, model_files
from blocks.storage import Entry, Store
from blocks.storage.file_digests import link_or_copy
from rollflow.digests import digest
from rollflow.errors import Missing

_MARK = ".rollflow-copy"


def send(folder: Path, into: Store) -> Entry:
    def write(copy: Path) -> dict[str, Any]:
        for file in model_files(folder):
            link_or_copy(file.resolve(), copy / "model" / file.name)  # It may have a manifest of its own.
        return {}

    key = digest("model", files_digest(folder))
    with into.lock(f"project-{key}", lambda: None):
        return into.get("project", key) or into.put("project", key, write)


def receive(folder: Path, reference: str, fetch: Callable[[str], Entry]) -> None:
    """Only an earlier copy is ever replaced. A folder that the worker has of its own, such as a mount, is used."""
    content = Path(reference).name
    with locked(rollflow_home() / "store" / "locks" / digest(str(folder))):
        if folder.exists() and (not (folder / _MARK).is_file() or (folder / _MARK).read_text() == content):
            return
        entry = fetch(reference)
        try:
            with replacing(folder) as copy:
                for name in entry.digests:
                    link_or_copy(entry.path / name, copy / Path(name).name)
                (copy / _MARK).write_text(content)
        except OSError as error:
            raise Missing(
                f"This worker cannot put the model at {folder}: {error.strerror}. Let it write there, mount the "
                "folder at that path, or name a Hugging Face id or a promoted model."
            ) from None
