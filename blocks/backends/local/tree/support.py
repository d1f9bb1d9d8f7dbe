"""What a model's configuration says about whether trees give the same result as separate rows."""

import math
from collections.abc import Collection
from typing import Any

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "mlp", "moe"}
_STATEFUL_LAYERS = {"linear_attention", "conv", "mamba", "hybrid"}


def obstacle(model: Any, has_mixers: bool) -> str | None:
    """Why the model cannot take trees at all."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - _PLAIN_LAYERS - (_STATEFUL_LAYERS if has_mixers else set()):
        return f"it has {' and '.join(sorted(others))} layers"
    if getattr(config, "alibi", False):
        return "it uses ALiBi"
    if not model._can_set_attn_implementation():
        return "transformers cannot replace its attention"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the pass"
    return None


def longest_exact_row(config: Any, followed: Collection[int | None] | None = None) -> float:
    """The length up to which trees attend as the model does. A short self-check cannot see these limits.

    A sliding window is no limit once it is among those `followed`: some models put theirs only in their own mask.
    """
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    windows = {"attention_chunk_size": "chunked_attention"}
    if followed is not None and getattr(config, "sliding_window", None) not in followed:
        windows["sliding_window"] = "sliding_attention"
    limits = [getattr(config, key, None) for key, kind in windows.items() if not kinds or kind in kinds]
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        # These rescale every position of a pass by its longest row.
        if parameters.get("rope_type") == "longrope":
            limits.append(parameters.get("original_max_position_embeddings"))
        elif parameters.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(filter(None, limits), default=math.inf)
