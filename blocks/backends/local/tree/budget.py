"""How much one pass holds. The dry run reads this too, so it imports no torch."""

PASS_TOKENS = {"cpu": 2048, "cuda": 16_384}
"""Unless `max_pass_tokens` is set."""
CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
OFFLOAD_SHARE = 0.125
"""A pass whose checkpointed activations would take more of the GPU than this keeps them in host memory."""


def tree_pass_tokens(device: str, longest_row: int) -> int:
    """A tree of long rows shares nothing unless a pass has room for more than one of them."""
    return max(PASS_TOKENS[device], longest_row * 3 // 2)
