"""Reads LoRA folders, and gives each user of the model a copy that cannot change the base."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from blocks.models.adapters import PLAIN_INITS, adapter_tensors, attach, idle_factors, vocabulary_with
from blocks.models.loading import sharing_copy

Pair = tuple[torch.Tensor, torch.Tensor]
"""A LoRA's `down` (inputs x rank) and the scaled `up` (rank x outputs)."""

# Any other setting that is switched on, also one that peft adds later, sends the adapter through peft itself.
_PLAIN_SETTINGS = frozenset(
    {"peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"}
    | {"r", "lora_alpha", "use_rslora", "lora_dropout", "init_lora_weights", "fan_in_fan_out", "bias"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"megatron_core", "qalora_group_size"}
)
_serials = itertools.count(1)


class Adapter:
    """One reading of a folder. A folder that is forgotten and asked for again is a new adapter."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.serial = next(_serials)
        self.forgotten = False
        self.factors: dict[str, Pair] | None = None
        """By module name. None unless it is a plain LoRA of linear layers."""
        self.vocabulary = 0
        self._peft_model: Any = None

    def load(self, model: Any) -> None:
        if self.vocabulary:
            return
        folder = Path(self.folder)
        # Checked here because peft would take a missing folder for a name on the Hub.
        has_weights = any((folder / f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin"))
        if not has_weights or not (folder / "adapter_config.json").is_file():
            raise FileNotFoundError(f"{folder} is not an adapter: it needs adapter_config.json and adapter_model.*.")
        settings = json.loads((folder / "adapter_config.json").read_text())
        tensors = adapter_tensors(model, self.folder)
        for name in idle_factors(model, tensors):
            tensors.pop(name, None)
        modules = [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]
        linear = linear_weights(model)
        if _is_plain(settings) and len(tensors) == 2 * len(modules) and all(name in linear for name in modules):
            self.factors = {name: self._pair(name, tensors, settings, linear[name]) for name in modules}
        elif unknown := set(modules) - {name for name, _ in model.named_modules()} - _wrappers(modules):
            raise ValueError(f"The adapter {folder} is for another model: this one has no {min(unknown)}.")
        self.vocabulary = vocabulary_with(self.folder, len(model.get_input_embeddings().weight))

    def applied_by_peft(self, model: Any) -> Any:
        if self._peft_model is None:
            from peft.tuners.trainable_tokens import TrainableTokensLayer

            self._peft_model = attach(sharing_copy(model), self.folder).eval()
            for module in self._peft_model.modules():
                if isinstance(module, TrainableTokensLayer):
                    module.merge()  # Into a copy of the table, which peft would otherwise make at every step.
        return self._peft_model

    def _pair(self, name: str, tensors: dict[str, Any], settings: dict[str, Any], weight: torch.Tensor) -> Pair:
        down, up = tensors[f"{name}.lora_A.weight"].T, tensors[f"{name}.lora_B.weight"].T
        rank, (outputs, inputs) = settings["r"], weight.shape
        if (down.shape, up.shape) != ((inputs, rank), (rank, outputs)):
            raise ValueError(f"The adapter {self.folder} is for another model: its {name} has another shape.")
        scale = settings["lora_alpha"] / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        # Copied, because the file is mapped and its owner may replace it.
        return down.to(weight, copy=True), (up.float() * scale).to(weight).contiguous()


def _is_plain(settings: dict[str, Any]) -> bool:
    return (
        settings.get("peft_type") == "LORA"
        and settings.get("init_lora_weights", True) in PLAIN_INITS
        and all(key in _PLAIN_SETTINGS or not value for key, value in settings.items())
    )


def _wrappers(modules: list[str]) -> set[str]:
    """peft nests a wrapper for each adapted parameter of a module, as in a mixture of experts."""
    return {name for name in modules if name.endswith(".base_layer")}


def linear_weights(model: Any) -> dict[str, torch.Tensor]:
    """Each as (outputs, inputs). Subclasses, such as quantised layers, compute something else and are left out."""
    return {
        name: module.weight.T if type(module) is Conv1D else module.weight
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D)
    }
