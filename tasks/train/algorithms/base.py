"""Turns groups of scored episodes into samples, with a weight and an advantage for each token."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, repeat
from typing import ClassVar

from blocks.backends.trainer import PolicyLoss
from rollflow.config.schema import TrainingConfig
from rollflow.errors import StageFailed
from rollflow.records import Episode, Outcome, Sample
from rollflow.wording import counted

Advantage = float | Sequence[float]
"""Of an episode: one for all its tokens, or one for each token that the model sampled in it."""


@dataclass
class Group:
    """The attempts at one task."""

    env: str
    temperature: float
    attempts: list[tuple[Episode, Outcome]]
    crashed: Collection[int] = ()
    """The positions of those on whose reply an evaluator crashed."""

    @property
    def scored(self) -> list[tuple[Episode, float]]:
        """An outage says nothing about the model, so it is in no baseline. To crash the evaluator must never pay."""
        worst = min([0.0, *(outcome.reward for _, outcome in self.attempts if outcome.reward is not None)])
        rewards = (worst if at in self.crashed else outcome.reward for at, (_, outcome) in enumerate(self.attempts))
        return [(episode, r) for (episode, _), r in zip(self.attempts, rewards, strict=True) if r is not None]

    @property
    def rewards(self) -> list[float]:
        return [reward for _, reward in self.scored]


@dataclass
class Batch:
    groups: list[list[Sample]] = field(default_factory=list)
    uniform_groups: int = 0
    overlong_episodes: int = 0

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]

    @property
    def has_signal(self) -> bool:
        return any(any(sample.advantages or ()) for sample in self.samples)


class Algorithm(ABC):
    """A method of reinforcement learning. Most need only `advantages`."""

    needs_groups: ClassVar[bool] = True
    """Whether it compares attempts at one task, so that a group of one teaches nothing."""

    def __init__(self, training: TrainingConfig) -> None:
        self.training = training

    @abstractmethod
    def advantages(self, group: Group, step: Sequence[Group]) -> Sequence[Advantage]:
        """One for each of `group.scored`. `step` is all the groups of this optimiser step."""

    def loss(self, on_policy: bool) -> PolicyLoss:
        training = self.training
        high = training.eps_clip if training.eps_clip_high is None else training.eps_clip_high
        return PolicyLoss(training.loss, training.eps_clip, high, training.kl_beta, on_policy, importance_cap=2.0)

    def batch(self, groups: Sequence[Group]) -> Batch:
        training, batch, kept = self.training, Batch(), []
        for group in groups:
            advantages = self.advantages(group, groups)
            if not any(any(value) if isinstance(value, Sequence) else value for value in advantages):
                batch.uniform_groups += 1
                if training.filter_uniform_groups:
                    continue
            episodes = []
            for (episode, _), advantage in zip(group.scored, advantages, strict=True):
                samples = episode_samples(episode)
                if training.max_length and any(len(sample.ids) > training.max_length for sample in samples):
                    batch.overlong_episodes += 1
                elif samples:
                    episodes.append(_with_advantages(samples, advantage, group.temperature))
            if episodes:
                kept.append(episodes)
        batch.groups = _weighted(kept, training.loss_aggregation)
        return batch


def episode_samples(episode: Episode) -> list[Sample]:
    """The sampled ids after the ids that were shown. A step whose prompt continues the open sample joins it."""
    samples: list[Sample] = []
    for step in episode.steps:
        if step.prompt_ids is None or not step.completion_ids or step.logprobs is None:
            continue
        if not samples or step.prompt_ids[: len(samples[-1].ids)] != samples[-1].ids:
            samples.append(Sample([], [], logprobs=[]))
        sample = samples[-1]
        sample.weights += [0.0] * (len(step.prompt_ids) - len(sample.ids)) + [1.0] * len(step.completion_ids)
        sample.ids = step.prompt_ids + step.completion_ids
        sample.logprobs = [*(sample.logprobs or ()), *step.logprobs]
    return samples


def _with_advantages(episode: list[Sample], advantage: Advantage, temperature: float) -> list[Sample]:
    tokens = _trained_tokens(episode)
    if isinstance(advantage, Sequence) and len(advantage) != tokens:
        raise StageFailed(
            f"The method gave {counted(len(advantage), 'advantage')} "
            f"for an episode of {counted(tokens, 'sampled token')}."
        )
    values = iter(advantage) if isinstance(advantage, Sequence) else repeat(advantage)
    return [replace(s, advantages=list(islice(values, s.trained_tokens)), temperature=temperature) for s in episode]


def _weighted(kept: list[list[list[Sample]]], aggregation: str) -> list[list[Sample]]:
    """The unit is the episode, however many samples it was split into."""
    lengths = [_trained_tokens(episode) for group in kept for episode in group]
    all_tokens, count = sum(lengths), len(lengths)

    def weighted(episode: list[Sample]) -> list[Sample]:
        divisor = {
            "token-mean": all_tokens,
            "seq-mean-token-mean": count * _trained_tokens(episode),
            "seq-mean-token-sum": count,
        }[aggregation]
        return [replace(sample, weights=[weight / divisor for weight in sample.weights]) for sample in episode]

    return [[sample for episode in group for sample in weighted(episode)] for group in kept]


def _trained_tokens(episode: list[Sample]) -> int:
    return sum(sample.trained_tokens for sample in episode)
