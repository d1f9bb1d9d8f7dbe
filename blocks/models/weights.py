"""Pins a model's name to exact weights and to the way its prompts are rendered."""

import json
import re
import threading
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from blocks.files import read_versioned, write_json
from blocks.models.checksums import RECORD, check_whole, checksums_of, checksums_when_trained, files_digest
from blocks.models.generation import read_generation_config, stop_ids_of
from blocks.models.hub import files_folder, snapshot
from blocks.models.remote import REMOTE_RECORD, Remote
from blocks.models.versions import version_here
from blocks.storage.file_digests import noted
from rollflow.config.schema import ModelConfig
from rollflow.digests import digest
from rollflow.errors import BadInput, Missing, first_line
from rollflow.rendering import READING_VERSION, RENDERING_VERSION, Renderer, load_renderer

FORMAT = 1
RENDERING_KEYS = ("renderer", "template_args", "reasoning_format", "tool_format")
# transformers imports lazily and patches torch while it loads weights; neither is safe across threads.
LOADING = threading.RLock()
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Weights:
    label: str
    """What the user calls it."""
    base: str
    """A Hugging Face id, an absolute folder, or a hosted service's name for the model."""
    revision: str | None
    content: str
    """A digest of all the weights, the adapter's included."""
    adapter: str | None = None
    tokenizer: tuple[str, str | None] | None = None
    """Name and revision, if the tokenizer is not the base's."""
    family: str = ""
    """The name of the model that this one descends from, which picks the renderer."""
    chat_template: str | None = None
    rendering: dict[str, Any] = field(default_factory=dict)
    dtype: str = "auto"
    remote: Remote | None = None
    """Where the weights are, if a service holds them."""
    checkpoint: str | None = None
    """What the registry and the lineage call these weights, if Rollflow trained them or their base."""
    altered: str | None = None
    """A folder, the checkpoint's own or its base model's, whose files have changed since training."""
    is_snapshot: bool = False
    """Weights of one training step, whose results no cache keeps."""

    @property
    def training_identity(self) -> str:
        """Equal for models that are given the same tokens and give the same logits."""
        return digest(self.content, self.chat_template, self.rendering, self.dtype, RENDERING_VERSION)

    @cached_property
    def identity(self) -> str:
        """Equal for models that sample alike. A service's rollouts were paid for, and keep release 1's keys."""
        if self.remote or self.is_snapshot:
            return self.training_identity
        # Noted, so that a cached run loads no tokenizer.
        name = f"reading-{digest(READING_VERSION, self.training_identity)}"
        reading = noted(name, lambda: self.load_renderer().reading)
        return digest(self.training_identity, reading) if reading else self.training_identity

    @property
    def warning(self) -> str | None:
        changed = f"The files in {self.altered} have changed since {self.label} was trained."
        return self.altered and f"{changed} It is run as it now is, and its earlier results are not reused."

    def load_tokenizer(self) -> Any:
        folder = files_folder(*(self.tokenizer or (self.base, self.revision)), tokenizer_only=True)
        with LOADING:
            from transformers import AutoTokenizer, logging

            logging.set_verbosity_error()
            try:
                tokenizer = AutoTokenizer.from_pretrained(folder)
            except (OSError, ValueError) as error:
                raise BadInput(
                    f"The tokenizer of {self.label} does not load: {first_line(error)} Set model.tokenizer_model."
                ) from None
        if self.chat_template:
            tokenizer.chat_template = self.chat_template
        return tokenizer

    def load_renderer(self) -> Renderer:
        tokenizer, declared = self.load_tokenizer(), stop_ids_of(generation_config(self))
        with LOADING:
            return load_renderer(tokenizer, ModelConfig(**self.rendering), self.family, declared)

    def continued_by(self, trained: "Weights") -> "Weights":
        """`trained`, run as these weights are: at their precision, and with this run's table for the service."""
        remote = trained.remote and self.remote and replace(trained.remote, table=self.remote.table)
        return replace(trained, dtype=self.dtype, remote=remote)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        remote = data.get("remote") and Remote(**data["remote"])
        return cls(**{**data, "tokenizer": data["tokenizer"] and tuple(data["tokenizer"]), "remote": remote})


def pin(name: str, revision: str | None = None, *, ask_hub: bool = False, lazily: bool = False) -> Weights:
    """A hub id keeps the revision that is on disk unless `ask_hub`, so that a rerun is a rerun.

    With `lazily`, its weights are left for the machine that loads them to download.
    """
    if not Path(name).is_absolute():
        folder = snapshot(name, revision, ask_hub, tokenizer_only=lazily)
        if lazily and (folder / "adapter_config.json").is_file():
            folder = snapshot(name, revision, ask_hub)
        return _pin_folder(folder, name, digest(name, folder.name), (name, folder.name))
    folder = Path(name)
    if (folder / RECORD).is_file():
        return checkpoint_on_disk(folder, name)
    check_whole(folder)
    return _pin_folder(folder, name, files_digest(folder), (name, None))


def pin_hosted(remote: Remote, tokenizer: str, *, ask_hub: bool = False) -> Weights:
    """A service's base model. Only its tokenizer comes to this machine."""
    weights = Weights(remote.base, remote.base, None, digest(remote.service, remote.base), remote=remote)
    return _with_tokenizer(weights, tokenizer, ask_hub)


def with_settings(weights: Weights, config: ModelConfig, *, ask_hub: bool = False) -> Weights:
    """Applies what `[model]` says about the tokenizer, the template and the precision."""
    rendering = weights.rendering | {k: getattr(config, k) for k in RENDERING_KEYS if k in config.model_fields_set}
    weights = replace(weights, rendering=rendering, dtype=config.dtype)
    if config.tokenizer_model:
        weights = _with_tokenizer(weights, config.tokenizer_model, ask_hub)
    if config.chat_template:
        try:
            template = Path(config.chat_template).read_text(encoding="utf-8-sig")
        except (FileNotFoundError, IsADirectoryError):
            raise Missing(f"model.chat_template: there is no file {config.chat_template}. Check the path.") from None
        except (OSError, UnicodeDecodeError) as error:
            raise BadInput(f"model.chat_template: {config.chat_template} is not a UTF-8 file: {error}.") from None
        weights = replace(weights, chat_template=template, rendering={"renderer": "template"} | rendering)
    return weights


def check_name(name: str) -> None:
    """What can be known with no network: that `name` could be a model."""
    if Path(name).is_absolute():
        if not any((Path(name) / file).is_file() for file in ("config.json", "adapter_config.json", REMOTE_RECORD)):
            raise Missing(f"There is no model in {name}: config.json is absent. Name a transformers folder.")
    elif not _HUB_ID.fullmatch(name):
        raise Missing(f"{name!r} is neither a folder nor a Hugging Face id. For a served model, give its base_url.")


def check_adapter_shape(start: Weights, config: ModelConfig) -> None:
    if (remote := start.remote) and remote.state:
        existing, remedy = {"r": remote.lora_rank, "lora_alpha": remote.lora_alpha}, "Remove the key"
    elif start.adapter and config.lora_rank:
        existing = json.loads((Path(start.adapter) / "adapter_config.json").read_text())
        remedy = "Remove the key, or start from merged weights (`rollflow models export --merged`)"
    else:
        return
    for key, found in (("lora_rank", existing.get("r")), ("lora_alpha", existing.get("lora_alpha"))):
        if key in config.model_fields_set and (given := getattr(config, key)) != found:
            raise BadInput(f"model.{key} is {given}, but {start.label} is an adapter with {found}. {remedy}.")


def folder_signature(name: str) -> Any:
    """Changes when a model's folder does, or its base model's."""
    if not Path(name).is_absolute():
        return None
    base = adapter_base(Path(name))
    return [files_digest(Path(name)), folder_signature(base[0]) if base and base[0] != name else None]


def write_checkpoint_record(folder: Path, start: Weights, original_template: Any) -> None:
    """Beside newly trained weights: what they came from, and how they were rendered in training."""
    hosted = Remote.read(folder).checkpoint if (folder / REMOTE_RECORD).is_file() else None
    is_adapter = bool(hosted) or (folder / "adapter_config.json").is_file()
    record = {
        "format": FORMAT,
        "base": start.base if is_adapter else None,
        "revision": start.revision if is_adapter else None,
        "content": digest(start.content, hosted or files_digest(folder, "*.safetensors")),
        "family": start.family,
        # The tokenizer beside the weights may carry a template that has the fallbacks built in.
        "chat_template": original_template,
        "rendering": start.rendering,
        "seal": checksums_of(folder, start.base if is_adapter and not hosted else None),
    }
    write_json(folder / RECORD, record)


def update_checksums(folder: Path, original: Weights) -> None:
    """For a copy of a whole checkpoint, once Rollflow has added to its files. It stays the same weights."""
    record, base = read_versioned(folder / RECORD, FORMAT), original.base if original.adapter else None
    then = checksums_when_trained(Path(original.adapter or folder), record, base)
    write_json(folder / RECORD, record | {"seal": {**then, "files": checksums_of(folder, None)["files"]}})


def checkpoint_on_disk(folder: Path, label: str) -> Weights:
    """As `read_checkpoint`, but files that have changed since training make other weights."""
    weights = read_checkpoint(folder, label)
    base = weights.base if weights.adapter else None
    for part in (folder, *([Path(base)] if base and Path(base).is_absolute() else [])):
        check_whole(part)
    then = checksums_when_trained(folder, read_versioned(folder / RECORD, FORMAT), base)
    now = checksums_of(folder, base)
    is_base_altered = then["base"] and now["base"] and then["base"] != now["base"]
    altered = str(folder) if then["files"] != now["files"] else base if is_base_altered else None
    return replace(weights, content=digest(weights.content, now), altered=altered) if altered else weights


def read_checkpoint(folder: Path, label: str) -> Weights:
    """Takes the record's word for what the folder holds."""
    record = read_versioned(folder / RECORD, FORMAT)
    remote = Remote.read(folder) if (folder / REMOTE_RECORD).is_file() else None
    return Weights(
        label,
        base=version_here(record["base"]) if record["base"] else str(folder),
        revision=record["revision"],
        content=record["content"],
        adapter=str(folder) if record["base"] and not remote else None,
        tokenizer=(str(folder), None),
        family=record["family"],
        chat_template=record["chat_template"],
        rendering=record["rendering"],
        remote=remote,
        checkpoint=record["content"],
    )


def generation_config(weights: Weights) -> dict[str, Any]:
    """An adapter's own settings go over its base's, and the stop tokens of both count."""
    own = read_generation_config(Path(weights.adapter)) if weights.adapter else {}
    if own and weights.checkpoint:
        return own
    has_no_weights_here = weights.remote or not weights.content
    source = (has_no_weights_here and weights.tokenizer) or (weights.base, weights.revision)
    base = read_generation_config(files_folder(*source, tokenizer_only=True))
    return base | own | {"eos_token_id": stop_ids_of(own) + stop_ids_of(base)}


def _with_tokenizer(weights: Weights, name: str, ask_hub: bool) -> Weights:
    is_folder = Path(name).is_absolute()
    folder = Path(name) if is_folder else snapshot(name, None, ask_hub, tokenizer_only=True)
    content = digest(weights.content, files_digest(folder, "tokenizer*", "*.jinja"))
    return replace(weights, tokenizer=(name, None if is_folder else folder.name), family=name, content=content)


def _pin_folder(folder: Path, label: str, content: str, own: tuple[str, str | None]) -> Weights:
    if (base_name := adapter_base(folder)) is None:
        return Weights(label, *own, content, family=label)
    check_name(base_name[0])
    base = pin(*base_name)
    tokenizer = own if (folder / "tokenizer_config.json").is_file() else base.tokenizer
    return replace(base, label=label, adapter=str(folder), content=digest(base.content, content), tokenizer=tokenizer)


def adapter_base(folder: Path) -> tuple[str, str | None] | None:
    path = folder / "adapter_config.json"
    if not path.is_file():
        return None
    try:
        config = json.loads(path.read_text())
        base = str(config["base_model_name_or_path"])
    except (ValueError, KeyError):
        raise BadInput(f"{path} names no base_model_name_or_path. Add it.") from None
    return (str(Path(base).resolve()) if Path(base).is_dir() else base), config.get("revision")
