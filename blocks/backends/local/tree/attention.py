"""Attention over a forest, as a transformers attention function: a node sees itself and its ancestors."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from blocks.backends.local.tree import flex, tiles
from blocks.backends.local.tree.forest import Forest

TREE_ATTENTION = "rollflow_tree"
# Arguments by which a model adds to the attention scores.
_BIASES = ("position_bias", "alibi", "head_mask")


class Layout:
    """What one pass hands to every layer's attention."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self.masks: dict[int | None, Any] = {}
        """By sliding window, in the form that the device's kernel takes."""


def _attend(
    _module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree_layout is None:
        raise NotImplementedError("its layers do not pass the tree on to their attention")
    if attention_mask is not None or any(options.get(name) is not None for name in _BIASES):
        raise NotImplementedError("its attention biases the scores")
    kernel = tiles if query.is_cpu else flex
    if sliding_window not in tree_layout.masks:
        tree_layout.masks[sliding_window] = kernel.mask(tree_layout.forest, sliding_window, query.device)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast, rotary embeddings leave queries and keys wider than values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    output = kernel.attend(query, key, value, tree_layout.masks[sliding_window], scale, softcap, s_aux)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(TREE_ATTENTION, _attend)
