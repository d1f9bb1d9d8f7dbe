"""One optimiser step on a batch, and the figures that describe it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from blocks.backends.trainer import PolicyLoss, Session
from rollflow.config.schema import TrainingConfig
from rollflow.records import Sample
from tasks.train.algorithms.base import Batch, Group


def update(
    session: Session, batch: Batch, training: TrainingConfig, learning_rate: float, loss: PolicyLoss
) -> dict[str, float]:
    size = training.asynchronous.fwd_bwd_group_size or len(batch.groups)
    total, entropies = 0.0, []
    tokens: list[tuple[Sample, list[float]]] = []
    for start in range(0, len(batch.groups), size):
        samples = [sample for group in batch.groups[start : start + size] for sample in group]
        if loss.kl_beta:
            references = session.reference.forward(samples).logprobs
            samples = [replace(s, reference_logprobs=r) for s, r in zip(samples, references, strict=True)]
        result = session.trainer.forward_backward(samples, loss)
        total += result.loss
        if result.entropy is not None:
            entropies.append(result.entropy * sum(map(len, result.logprobs)))
        tokens += zip(samples, result.logprobs, strict=True)
    count = sum(len(logprobs) for _, logprobs in tokens)
    figures = {"loss": total, "learning_rate": learning_rate, "trained_tokens": count}
    figures |= ({"entropy": sum(entropies) / count} if entropies else {}) | _divergences(tokens, loss)
    norm = session.trainer.optim_step(learning_rate)
    return figures if norm is None else figures | {"grad_norm": norm}


def _divergences(tokens: Sequence[tuple[Sample, list[float]]], loss: PolicyLoss) -> dict[str, float]:
    """`kl` is from the reference if there is a penalty, else from the weights that sampled."""
    gaps, kls, clipped = [], [], 0
    for sample, now in tokens:
        assert sample.logprobs is not None and sample.advantages is not None
        columns = (now, sample.logprobs, sample.reference_logprobs or sample.logprobs, sample.advantages)
        for logprob, sampled, anchor, advantage in zip(*columns, strict=True):
            gaps.append(abs(logprob - sampled))
            ratio, drift = math.exp(min(logprob - sampled, 50)), min(anchor - logprob, 50)
            kls.append(math.expm1(drift) - drift)
            is_over = ratio > 1 + loss.clip_high if advantage > 0 else ratio < 1 - loss.clip_low
            clipped += loss.kind == "ppo" and not loss.on_policy and advantage != 0 and is_over
    figures = {"kl": statistics.fmean(kls), "clipped": clipped / len(gaps)}
    return figures | {"logprob_gap": max(gaps), "mean_logprob_gap": statistics.fmean(gaps)}


def describe_rollouts(groups: Sequence[Group], prefix: str = "") -> dict[str, float]:
    """`reward`, and `reward/ENV` for each environment."""
    figures = {}
    for env in (None, *dict.fromkeys(group.env for group in groups)):
        if rewards := [reward for group in groups if env in (None, group.env) for reward in group.rewards]:
            figures[f"{prefix}reward{f'/{env}' if env else ''}"] = statistics.fmean(rewards)
    outcomes = [outcome for group in groups for _, outcome in group.attempts]
    if crashes := sum(len(group.crashed) for group in groups):
        figures[f"{prefix}crashes"] = crashes
    return figures | {
        f"{prefix}length": statistics.fmean(outcome.completion_tokens or 0 for outcome in outcomes),
        f"{prefix}truncated": statistics.fmean(outcome.truncated for outcome in outcomes),
        f"{prefix}errors": sum(outcome.error is not None for outcome in outcomes),
    }
