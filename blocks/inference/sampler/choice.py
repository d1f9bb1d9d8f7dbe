"""Picks the next token of each row."""

import math
from collections.abc import Sequence

import torch

from blocks.inference.sampler.requests import SampleRequest

_BUCKET = 256


def choose_tokens(
    logits: torch.Tensor, requests: Sequence[SampleRequest], draws: Sequence[float]
) -> list[tuple[int, float] | None]:
    """A token and its log-probability a row, or None where the logits are not finite. Overwrites `logits`.

    Inverts each row's distribution at its own uniform draw, so that no row depends on another.
    """
    scores = logits.float()
    if any(request.temperature not in (0, 1) for request in requests):
        scores -= scores.amax(dim=-1, keepdim=True)  # Or a tiny temperature would overflow.
        scores /= scores.new_tensor([request.temperature or 1.0 for request in requests])[:, None]
    weights = torch.softmax(scores, dim=-1)
    if cut := [row for row, one in enumerate(requests) if one.temperature and (one.top_p < 1 or one.top_k > 0)]:
        weights[cut] = _likeliest(weights[cut], [requests[row] for row in cut])
    tokens = _invert(weights, draws)
    if greedy := [row for row, request in enumerate(requests) if not request.temperature]:
        tokens[greedy] = scores[greedy].argmax(dim=-1)
    pairs = zip(tokens.tolist(), weights.gather(1, tokens[:, None]).flatten().tolist(), strict=True)
    return [(token, math.log(weight)) if weight > 0 else None for token, weight in pairs]


def _invert(weights: torch.Tensor, draws: Sequence[float]) -> torch.Tensor:
    """Finds a bucket of tokens, then a token in it: a running sum over the whole vocabulary is slow and drifts."""
    rows, vocabulary = weights.shape
    if vocabulary % _BUCKET:
        weights = torch.nn.functional.pad(weights, (0, -vocabulary % _BUCKET))
    buckets = weights.view(rows, -1, _BUCKET)
    shares = 1 - weights.new_tensor(draws, dtype=torch.float64)[:, None]
    bucket, shares = _locate(buckets.sum(dim=-1), shares)
    inside, _ = _locate(buckets[torch.arange(rows, device=weights.device), bucket], shares)
    return (bucket * _BUCKET + inside).clamp(max=vocabulary - 1)


def _locate(weights: torch.Tensor, shares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The entry at which a share in (0, 1] of each row's total is reached, and the share of that entry it takes."""
    edges = torch.nn.functional.pad(weights.double().cumsum(dim=-1), (1, 0))
    targets = shares * edges[:, -1:]
    above = torch.searchsorted(edges, targets).clamp(1, weights.shape[1])
    low, high = edges.gather(1, above - 1), edges.gather(1, above)
    return above.squeeze(1) - 1, (targets - low) / (high - low)


def _likeliest(weights: torch.Tensor, requests: Sequence[SampleRequest]) -> torch.Tensor:
    """Zeroes what `top_k` and then `top_p` leave out, in all rows at once."""
    vocabulary = weights.shape[1]
    counts = [min(max(request.top_k, 0), vocabulary) for request in requests]
    top_p = weights.new_tensor([request.top_p for request in requests])[:, None]
    top_k = weights.new_tensor(counts, dtype=torch.long)[:, None]
    # The nucleus is nearly always small, and on a CPU sorting the whole vocabulary costs more than the model's step.
    width = max(*counts, 64) if weights.is_cpu or all(counts) else vocabulary
    while True:
        ranked = weights.topk(min(width, vocabulary)).values
        totals = ranked.cumsum(dim=1)
        wanted = top_p * torch.where(top_k > 0, totals.gather(1, (top_k - 1).clamp(min=0)), 1)
        if width >= vocabulary or all(counts) or not (totals[:, -1:] < wanted).any():
            break
        width *= 16
    last = torch.where(top_p < 1, (totals[:, :-1] < wanted).sum(dim=1, keepdim=True), top_k - 1)
    return weights.masked_fill_(weights < ranked.gather(1, last), 0)
