"""Random models with the widths of published ones, and a few of their layers."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


@dataclass(frozen=True)
class Size:
    width: int | None
    """None keeps the published widths."""
    layers: int
    turns: int
    token_scale: int
    repeats: int


SIZES = {"full": Size(None, 8, 24, 6, 1), "small": Size(256, 4, 24, 1, 3), "tiny": Size(32, 2, 2, 1, 1)}

_KEYS = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_5_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_OSS_EXPERTS = {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880}

# The model type, the values of _KEYS, more settings, and the kind of layer that comes before each full attention.
FAMILIES: dict[str, tuple[str, tuple[int, ...], dict[str, Any], list[str]]] = {
    "qwen3": ("qwen3", (151_936, 4096, 32, 8, 128), {"intermediate_size": 12_288}, []),  # 8B
    "qwen3-moe": ("qwen3_moe", (151_936, 2048, 32, 4, 128), _QWEN3_EXPERTS, []),  # 30B-A3B
    "qwen3.5": (  # 9B
        "qwen3_5_text",
        (248_320, 4096, 16, 4, 256),
        _DELTA_NET | {"intermediate_size": 12_288},
        ["linear_attention"] * 3,
    ),
    "qwen3.5-moe": (  # 35B-A3B
        "qwen3_5_moe_text",
        (248_320, 2048, 16, 2, 256),
        _DELTA_NET | _QWEN3_5_EXPERTS | {"shared_expert_intermediate_size": 512},
        ["linear_attention"] * 3,
    ),
    "gpt-oss": ("gpt_oss", (201_088, 2880, 64, 8, 64), _OSS_EXPERTS | {"sliding_window": 128}, ["sliding_attention"]),
    "gemma3": (  # 12B
        "gemma3_text",
        (262_208, 3840, 16, 8, 256),
        {"intermediate_size": 15_360, "sliding_window": 1024},
        ["sliding_attention"] * 5,
    ),
}


def config_of(family: str, size: Size) -> Any:
    model_type, shape, more, before_full = FAMILIES[family]
    settings = dict(zip(_KEYS, shape, strict=True)) | more
    if size.width:
        settings = _narrowed(settings, size.width)
    if before_full:
        period = [*before_full[: size.layers - 1], "full_attention"]
        settings["layer_types"] = (period * size.layers)[: size.layers]
    settings |= {"num_hidden_layers": size.layers, "bos_token_id": None, "eos_token_id": 2, "pad_token_id": None}
    return AutoConfig.for_model(model_type, **settings)


def random_model(family: str, size: Size, device: str, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config_of(family, size), dtype=dtype)
    for name, parameter in model.named_parameters():
        # As initialised, a state forgets within a few tokens and a sink weighs little: faults would not show.
        if name.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-6, 0, len(parameter)))
        elif name.endswith("sinks"):
            parameter.data.normal_(1, 1)
    if not model.config.tie_word_embeddings:  # Drowned by the layers' outputs, it would leave the model chaotic.
        model.get_input_embeddings().weight.data.normal_(std=model.config.hidden_size / 8192)
    return model.eval().requires_grad_(False)


def _narrowed(settings: dict[str, Any], width: int) -> dict[str, Any]:
    """With four heads, eight experts, and the published ratios of the other widths."""
    fixed = {"vocab_size": 16 * width, "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": width // 2}
    fixed |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    fixed |= {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2}

    def narrowed(name: str, value: int) -> int:
        if name.endswith("head_dim"):
            return max(16, width // 4)
        return fixed.get(name) or value * width // settings["hidden_size"] // 8 * 8

    return {name: narrowed(name, value) for name, value in settings.items()}
