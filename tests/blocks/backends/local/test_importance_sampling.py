"""Where the sampler's probabilities differ from the trainer's."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rollflow.config.schema import TrainingConfig
from rollflow.records import Sample
from tasks.train.algorithms import algorithm_of
from tasks.train.rl.history import History
from tests.blocks.backends.local.test_against_trl import ON_CPU, copy_weights, parts
from tests.support.trainer import distance, make_trainer, take_gradient

LOSS = algorithm_of(TrainingConfig(method="grpo", kl_beta=0.1)).loss(on_policy=True)


def sampled_with(gaps, trainer):
    rng, samples = random.Random(0), []
    for advantage in (1.5, -0.5, 0.3, -1.3):
        sample = Sample(rng.choices(range(20, 90), k=13), [0] * 5 + [1 / 32] * 8, [advantage] * 8, 0.7)
        (now,) = trainer.forward([sample]).logprobs
        logprobs, reference = [value - rng.choice(gaps) for value in now], [value + 0.3 for value in now]
        samples.append(replace(sample, logprobs=logprobs, reference_logprobs=reference))
    return samples


def test_the_correction_is_trls(tiny_model, tmp_path):
    samples = sampled_with([-2, -0.3, 0, 0.02, 0.5, 1.33], ours := make_trainer(tiny_model))
    correction = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 2.0}
    settings = {"temperature": 0.7, "beta": 0.1, "loss_type": "dapo", "use_bias_correction_kl": False}
    theirs = GRPOTrainer(
        args=GRPOConfig(tmp_path, num_generations=4, **correction, **settings, **ON_CPU),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * 2}),
        **parts(tiny_model),
    )
    copy_weights(ours, theirs)
    theirs.use_vllm, theirs.current_gradient_accumulation_steps = True, 1
    ids = torch.tensor([sample.ids for sample in samples])
    batch = {
        "prompt_ids": ids[:, :5],
        "prompt_mask": torch.ones_like(ids[:, :5]),
        "completion_ids": ids[:, 5:],
        "completion_mask": torch.ones_like(ids[:, 5:]),
        "advantages": torch.tensor([sample.advantages[0] for sample in samples]),
        "sampling_per_token_logps": torch.tensor([sample.logprobs for sample in samples]),
        "ref_per_token_logps": torch.tensor([sample.reference_logprobs for sample in samples]),
        "num_items_in_batch": torch.tensor(32),
    }
    expected = theirs.compute_loss(theirs.model.train(), batch)
    expected.backward()
    assert ours.forward_backward(samples, LOSS).loss == pytest.approx(expected.item(), rel=1e-4)
    assert distance(take_gradient(ours.model), take_gradient(theirs.model)) < 1e-4


def test_float32_rounding_leaves_every_bit_of_the_gradient(tiny_model):
    samples = sampled_with([-1e-3, 1e-5, 1e-3], trainer := make_trainer(tiny_model))
    trainer.forward_backward(samples, replace(LOSS, importance_cap=None))
    uncorrected = take_gradient(trainer.model)
    trainer.forward_backward(samples, LOSS)
    assert torch.equal(take_gradient(trainer.model), uncorrected)


@pytest.mark.parametrize(("mean", "staleness", "is_told"), [(0.3, 0, True), (0.05, 0, False), (0.3, 1, False)])
def test_a_large_gap_is_a_notice_unless_the_rollouts_were_stale(mean, staleness, is_told):
    point = {"step": 1, "loss": 0.0, "logprob_gap": 2.0, "mean_logprob_gap": mean, "staleness": staleness}
    assert ("0.30 from the trainer's" in "".join(History(Path(), [point]).notices())) == is_told
