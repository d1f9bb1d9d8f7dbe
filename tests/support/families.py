"""Tiny random models of today's families, saved in the layout that each has on the Hub."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

WINDOW = 8
_TEXT = {
    "vocab_size": 97,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 131_072,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_DENSE = {"intermediate_size": 48}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
    | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}

FAMILIES = {
    "qwen3_5": (_DENSE | _DELTA_NET, {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": (_EXPERTS | _DELTA_NET | {"shared_expert_intermediate_size": 16}, {"vision_config": _QWEN_TOWER}),
    "qwen3_moe": (_DENSE | _EXPERTS, None),
    "gpt_oss": (_DENSE | _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}, None),
    "gemma3": (_DENSE | _WINDOWED, {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4}),
}
"""By model type: the text model's settings, and those of what the Hub's class has around it."""


def hub_class(family):
    return AutoModelForImageTextToText if FAMILIES[family][1] else AutoModelForCausalLM


def save_family(folder, family, tokenizer=None, **settings):
    own, around = FAMILIES[family]
    if tokenizer:
        ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
        settings = {"vocab_size": len(tokenizer), **ids, **settings}
        tokenizer.save_pretrained(folder)
    text = _TEXT | own | settings
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **({"text_config": text, **around} if around else text))
    model = hub_class(family).from_config(config)
    for name, parameter in model.named_parameters():
        # As initialised, the state forgets within a token or two and a sink weighs little: faults would not show.
        if name.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-6, 0, len(parameter)))
        elif name.endswith("sinks"):
            parameter.data.normal_(1, 1)
    model.save_pretrained(folder)
    return folder
