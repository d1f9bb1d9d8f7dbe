"""The Hub's layout of a model of which only the text part is loaded, as with Qwen3.5.

The causal-LM class has `model.layers`, where the Hub's class and vLLM have `model.language_model.layers`.
peft translates neither into the other, so an adapter's tensors are saved under both names.
"""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from blocks.files import replacing, write_json
from blocks.models.hub import files_folder
from blocks.models.weights import LOADING, Weights

OWN, HUB = "model.", "model.language_model."
PEFT = "base_model.model."
_NAMING = (
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("rank_pattern", "alpha_pattern", "trainable_token_indices"),
)


def stored_config(weights: Weights) -> dict[str, Any]:
    """The base's config.json, without importing transformers. Loading reports one that is damaged."""
    with suppress(OSError, ValueError):
        folder = files_folder(weights.base, weights.revision, tokenizer_only=True)
        return json.loads((folder / "config.json").read_bytes())
    return {}


def loads_text_part(weights: Weights) -> bool:
    if "text_config" not in (stored := stored_config(weights)):
        return False
    with LOADING:
        from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        try:
            kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[stored["model_type"]]]
        except KeyError:
            return False
        loaded = kind.config_class.model_type
        removed = [
            getattr(change, "prefix_to_remove", "") for change in get_checkpoint_conversion_mapping(loaded) or ()
        ]
    return loaded != stored["model_type"] and "language_model" in removed


def for_either_class(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of an adapter's settings that name modules. peft matches the ends of names, so the starts are cut off."""

    def cut(name: str) -> str:
        return re.sub(r"^(model\\?\.)?(language_model\\?\.)?", "", name)

    def portable(value: Any) -> Any:
        if isinstance(value, str):  # A regular expression for whole names.
            return re.sub(r"(\\?\.)?language_model", r"(?:\g<0>)?", value)
        if isinstance(value, dict):
            return {cut(name): setting for name, setting in value.items()}
        return [cut(name) if isinstance(name, str) else name for name in value]

    return {key: portable(settings[key]) for key in _NAMING if settings.get(key)}


def lacks_hub_names(adapter: str | Path, start: Weights) -> bool:
    """If so, vLLM and peft on the Hub's class ignore the adapter. Release 1 saved such."""
    from safetensors import safe_open

    if not (path := Path(adapter, "adapter_model.safetensors")).is_file():
        return False
    with safe_open(path, "numpy") as stored:
        names = stored.keys()
    is_renamed = any(name.startswith(PEFT + HUB) for name in names)
    return not is_renamed and any(name.startswith(PEFT + OWN) for name in names) and loads_text_part(start)


def give_hub_names(adapter: Path, start: Weights) -> None:
    """Beside those that it has, and in place."""
    if not lacks_hub_names(adapter, start):
        return
    from safetensors.torch import load_file, save_file

    tensors = load_file(path := adapter / "adapter_model.safetensors")
    settings = json.loads((adapter / "adapter_config.json").read_bytes())
    # Cloned, since safetensors stores nothing under two names.
    tensors |= {name.replace(PEFT + OWN, PEFT + HUB, 1): tensor.clone() for name, tensor in tensors.items()}
    with replacing(path) as new:
        save_file(tensors, new, {"format": "pt"})
    write_json(adapter / "adapter_config.json", settings | for_either_class(settings))


def save_whole(model: Any, start: Weights, folder: Path, weights: dict[str, Any] | None = None) -> None:
    """With what the base has around its text model, without which its class and vLLM would not load the folder."""
    model.save_pretrained(folder, state_dict=weights)
    base = files_folder(start.base, start.revision)
    for file in base.glob("*processor_config.json"):
        shutil.copyfile(file, folder / file.name)
    if loads_text_part(start) and _add_other_parts(base, folder):
        text = json.loads((folder / "config.json").read_bytes())
        del text["architectures"]
        shared = {key: text[key] for key in ("dtype", "tie_word_embeddings", "quantization_config") if key in text}
        whole = {key: value for key, value in stored_config(start).items() if key != "quantization_config"}
        write_json(folder / "config.json", whole | shared | {"text_config": text})


def _add_other_parts(base: Path, folder: Path) -> bool:
    """Copies the tensors outside the text model, such as a vision tower's, to a shard. False if there are none."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    others, shards = {}, {}
    for file in base.glob("model*.safetensors"):
        with safe_open(file, "pt") as stored:
            names = stored.keys()
            others |= {name: stored.get_tensor(name) for name in names if not name.startswith((HUB, "lm_head."))}
    if not others:
        return False
    save_file(others, folder / "model-other.safetensors", {"format": "pt"})
    with suppress(FileNotFoundError):  # transformers reads no index beside a file of this name.
        (folder / "model.safetensors").rename(folder / "model-text.safetensors")
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "numpy") as stored:
            shards |= dict.fromkeys(stored.keys(), file.name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shards})
    return True
