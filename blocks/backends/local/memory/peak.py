"""The most memory that one training process takes."""

from dataclasses import dataclass

from blocks.backends.local.memory.shape import Shape
from blocks.backends.local.tree.budget import CHUNK_LOGITS, OFFLOAD_SHARE, tree_pass_tokens

# A float32 weight, its gradient and AdamW's two moments.
_TRAINED_BYTES = 16
_NF4_BYTES = 0.53


@dataclass(frozen=True)
class Training:
    shape: Shape
    device: str
    capacity: int
    """Bytes of the device."""
    width: int
    """Bytes of a number."""
    longest_row: int
    lora_rank: int
    checkpointing: bool
    pass_tokens: int | None = None
    shards: int = 1
    is_quantized: bool = False

    @property
    def tokens(self) -> int:
        return max(self.longest_row, self.pass_tokens or tree_pass_tokens(self.device, self.longest_row))

    def frozen_weights(self) -> int:
        return (self.shape.tables + self.shape.layer_weights) * self.width

    def sampler_cache(self) -> int:
        """The least: for one row."""
        return self.shape.cache_per_token * self.longest_row * self.width

    def weights(self) -> float:
        """With the gradients and the optimiser's state."""
        shape = self.shape
        held = self.frozen_weights() + shape.lora_weights(self.lora_rank) * _TRAINED_BYTES
        if not self.lora_rank:
            held = self.frozen_weights() / self.width * _TRAINED_BYTES
        elif self.is_quantized:
            held -= shape.linear_weights * (self.width - _NF4_BYTES)
        if self.shards == 1:
            return held
        # The tables stay whole. So do a layer and the next, which arrives in a buffer of its own.
        layer = shape.layer_weights / len(shape.layers)
        whole = (shape.tables + 3 * layer) * self.width if self.lora_rank else shape.tables * 8 + layer * 12
        return held / self.shards + whole

    def activations(self) -> float:
        shape, scale = self.shape, self.tokens * self.width / 2
        kept = [sum(part.kept for part in layer) * scale for layer in shape.layers]
        scratch = max(part.scratch for layer in shape.layers for part in layer) * scale
        # The last states and their gradient last through the backward pass.
        states = self.tokens * shape.hidden * (self.width if self.lora_rank else 4)
        logits = min(CHUNK_LOGITS[self.device], self.tokens * shape.vocabulary) * 12
        if not self.checkpointing:
            return sum(kept) + 2 * states + max(scratch, logits)
        checkpoints = states * len(shape.layers)
        is_offloaded = self.device == "cuda" and checkpoints > OFFLOAD_SHARE * self.capacity
        return (states if is_offloaded else checkpoints) + 3 * states + max(max(kept) + scratch, logits + 2 * states)
