"""However a batch is laid out, the result is that of the model's own forward pass on each row."""

import pytest

from blocks.backends.trainer import PolicyLoss
from tests.support.trainer import assert_exact, branching_samples, count_tokens, make_trainer, save_model

PPO = PolicyLoss(clip_low=0.1, clip_high=0.3, kl_beta=0.05)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    shapes = {"llama": {}, "qwen3": {"head_dim": 16}, "gpt2": {}}
    return {name: save_model(tmp_path_factory.mktemp(name), name, **shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_checkpointing": True},
        {"max_pass_tokens": 45},
        {"lora_rank": 0},
        {"lora_rank": 0, "gradient_checkpointing": True, "max_pass_tokens": 1},
        {"share_prefixes": False},
    ],
    ids=str,
)
def test_loss_and_gradient_are_those_of_separate_rows(models, name, settings):
    trainer = make_trainer(models[name], **settings)
    assert_exact(trainer)
    assert_exact(trainer, PPO)


def test_importance_sampling(models):
    assert_exact(make_trainer(models["llama"]), PolicyLoss("importance_sampling"))


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("rows", [1, 3])
def test_micro_batches_change_nothing(models, share, rows):
    trainer = make_trainer(models["llama"], share_prefixes=share, micro_batch_size=rows)
    assert_exact(trainer, PPO)
    passes = count_tokens(trainer)
    trainer.forward(branching_samples())
    assert len(passes) >= 11 / rows


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_logits_in_many_chunks(models, monkeypatch, lora_rank):
    monkeypatch.setattr("blocks.backends.local.tree.head.CHUNK_LOGITS", {"cpu": 500})
    assert_exact(make_trainer(models["gpt2"], lora_rank=lora_rank), PPO)


def test_each_prefix_is_computed_once_and_logits_only_where_trained(models):
    trainer, samples = make_trainer(models["llama"]), branching_samples()
    passes, scored = count_tokens(trainer), []
    trainer.model.get_output_embeddings().register_forward_hook(lambda _, states, __: scored.append(len(states[0])))
    trainer.forward_backward(samples)
    contexts = {(tuple(s.ids[:at]), s.temperature) for s in samples for at, weight in enumerate(s.weights) if weight}
    assert passes == [len({ids[:end] for ids, _ in contexts for end in range(1, len(ids) + 1)})]
    assert sum(scored) == len(contexts)


@pytest.mark.parametrize("share", [True, False])
def test_passes_keep_to_the_token_budget(models, share):
    trainer = make_trainer(models["llama"], max_pass_tokens=45, share_prefixes=share)
    passes = count_tokens(trainer)
    trainer.forward_backward(branching_samples())
    assert len(passes) > 1 and max(passes) <= 45
