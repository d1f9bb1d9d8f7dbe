"""The sizes of a decoder's parts, from its config."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

_NEEDED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


@dataclass(frozen=True)
class Part:
    """A layer's attention or its feed-forward network."""

    linear: list[tuple[int, int]]
    """Inputs and outputs of each linear layer."""
    kept: int
    """Bytes for each token, in bfloat16, that its backward pass needs."""
    scratch: int
    """And those that the backward pass takes for a moment."""
    experts: int = 0
    """The weights of routed experts."""


@dataclass(frozen=True)
class Shape:
    hidden: int
    vocabulary: int
    tables: int
    """The weights of the embedding and the head."""
    layers: list[tuple[Part, Part]]
    cache_per_token: int
    """Keys and values that a sampler holds."""

    @classmethod
    def read(cls, config_file: Path) -> Self:
        whole = json.loads(config_file.read_bytes())
        config: Any = SimpleNamespace(**whole | (whole.get("text_config") or {}))
        # A file may leave out its class's defaults. Asking transformers for them takes seconds.
        if not all(hasattr(config, key) for key in (*_NEEDED, "tie_word_embeddings")):
            from transformers import AutoConfig

            config = AutoConfig.from_pretrained(config_file.parent).get_text_config()
        return cls.of(config)

    @classmethod
    def of(cls, config: Any) -> Self:
        def get(*keys: str) -> Any:
            return next(filter(None, (getattr(config, key, None) for key in keys)), 0)

        hidden, heads = config.hidden_size, config.num_attention_heads
        head = get("head_dim") or hidden // heads
        queries, keys = heads * head, (get("num_key_value_heads") or heads) * head
        state_keys = get("linear_num_key_heads") * get("linear_key_head_dim")
        state_values = get("linear_num_value_heads") * get("linear_value_head_dim")
        gated = queries * 2 if state_keys else queries  # Hybrids gate their attention's output.
        projections = [(hidden, gated), (hidden, keys), (hidden, keys), (queries, hidden)]
        attention = Part(projections, 8 * hidden + 4 * gated + 8 * (queries + keys), 4 * (queries + keys))
        mixed = 2 * state_keys + state_values
        projections = [(hidden, mixed), (hidden, state_values), (state_values, hidden)]
        # With transformers' reference kernel, which works in float32. flash-linear-attention's keeps less.
        recurrent = Part(projections, 8 * hidden + 8 * mixed + 88 * state_values, 4 * mixed)

        experts, chosen = get("num_experts", "num_local_experts", "n_routed_experts"), get("num_experts_per_tok")
        routed = get("moe_intermediate_size", "intermediate_size") if experts else 0
        dense = get("shared_expert_intermediate_size") if experts else get("intermediate_size") or 4 * hidden
        feed_forward = Part(
            [(hidden, dense), (hidden, dense), (dense, hidden)] if dense else [],
            8 * hidden + 8 * dense + chosen * (2 * hidden + 6 * routed),
            4 * dense + chosen * 6 * hidden,
            3 * experts * hidden * routed,
        )
        kinds = get("layer_types") or ["full_attention"] * config.num_hidden_layers
        mixers = [recurrent if state_keys and kind == "linear_attention" else attention for kind in kinds]
        tables = config.vocab_size * hidden * (1 if get("tie_word_embeddings") else 2)
        cached = 2 * keys * sum(mixer is attention for mixer in mixers)
        return cls(hidden, config.vocab_size, tables, [(mixer, feed_forward) for mixer in mixers], cached)

    @property
    def linear_weights(self) -> int:
        return sum(inputs * outputs for layer in self.layers for part in layer for inputs, outputs in part.linear)

    @property
    def layer_weights(self) -> int:
        return self.linear_weights + sum(part.experts for layer in self.layers for part in layer)

    def lora_weights(self, rank: int) -> int:
        return rank * sum(sum(sides) for layer in self.layers for part in layer for sides in part.linear)
