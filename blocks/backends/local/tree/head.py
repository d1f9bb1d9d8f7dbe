"""From hidden states to log-probabilities, at trained positions only and a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from blocks.backends.local.tree.budget import CHUNK_LOGITS
from blocks.backends.losses import TokenLoss


@dataclass(frozen=True)
class Head:
    """The output layer, and what the model's own forward does to its result."""

    project: Callable[[Tensor], Tensor]
    width: int
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config.get_text_config()
        multipliers = (getattr(config, key, None) for key in ("logit_scale", "output_multiplier", "lm_head_multiplier"))
        scale = next((multiplier for multiplier in multipliers if multiplier is not None), 1.0)
        scale /= getattr(config, "logits_scaling", None) or 1.0
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(model.get_output_embeddings(), config.vocab_size, scale, cap)

    def logits(self, states: Tensor) -> Tensor:
        logits = self.project(states).float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


@dataclass(frozen=True)
class Targets:
    """Tokens to predict. Each has the index of the state that predicts it, and a temperature."""

    states: Tensor
    ids: Tensor
    temperatures: Tensor


@dataclass(frozen=True)
class Scores:
    loss: Tensor
    logprobs: Tensor
    entropies: Tensor | None
    gradient: Tensor | None
    """Of the loss with respect to the states, if they need one."""


def score(head: Head, states: Tensor, targets: Targets, loss: TokenLoss, with_entropy: bool) -> Scores:
    """Each chunk is differentiated as soon as it is scored, so logits are neither kept nor recomputed."""
    # Targets with the same state and temperature share one distribution.
    temperatures, temperature_of = targets.temperatures.unique(return_inverse=True)
    keys, distribution_of = (targets.states * len(temperatures) + temperature_of).unique(return_inverse=True)
    sources, temperatures = keys // len(temperatures), temperatures[keys % len(temperatures)]

    total = torch.zeros((), device=states.device)
    logprobs = torch.empty(len(targets.ids), device=states.device)
    entropies = torch.empty_like(logprobs) if with_entropy else None
    gradient = torch.zeros_like(states) if states.requires_grad else None
    size = max(1, CHUNK_LOGITS[states.device.type] // head.width)
    for start in range(0, len(keys), size):
        chunk = slice(start, start + size)
        chosen = ((distribution_of >= start) & (distribution_of < start + size)).nonzero().squeeze(1)
        inputs = states.detach()[sources[chunk]].requires_grad_(gradient is not None)
        rows = distribution_of[chosen] - start
        found, entropy = _LogProbabilities.apply(  # pyright: ignore[reportGeneralTypeIssues]
            head.logits(inputs), temperatures[chunk], rows, targets.ids[chosen], with_entropy
        )
        part = loss(chosen, found)
        if gradient is not None:
            with torch.autocast(states.device.type, enabled=False):
                part.backward()
            assert inputs.grad is not None
            gradient.index_add_(0, sources[chunk], inputs.grad)
        total += part.detach()
        logprobs[chosen] = found.detach()
        if entropies is not None:
            entropies[chosen] = entropy[rows]
    return Scores(total, logprobs, entropies, gradient)


class _LogProbabilities(torch.autograd.Function):
    """log_softmax and gather, reusing one buffer where autograd would allocate five of the logits' size."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, temperatures: Tensor, rows: Tensor, ids: Tensor, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        inverse = 1 / temperatures[:, None]
        shifted = (logits - logits.amax(1, keepdim=True)).mul_(inverse)
        picked = shifted[rows, ids]
        masses = shifted.exp() if with_entropy else shifted.exp_()
        sums = masses.sum(1)
        entropy = sums.log() - shifted.mul_(masses).nansum(1) / sums if with_entropy else sums.new_empty(0)
        ctx.held = masses, sums, inverse, rows, ids
        ctx.mark_non_differentiable(entropy)
        return picked - sums.log()[rows], entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        masses, sums, inverse, rows, ids = ctx.held
        del ctx.held  # The buffer is overwritten, so a second backward must fail.
        picked = gradients[0] * inverse[rows, 0]
        masses.mul_((-torch.zeros_like(sums).index_add_(0, rows, picked) / sums)[:, None])
        return masses.index_put_((rows, ids), picked, accumulate=True), None, None, None, None
