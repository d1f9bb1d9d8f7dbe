"""Models that trees or the chunked head do not fit still train exactly, and say so once."""

import pytest
import torch

from blocks.backends.local.tree import tiles
from blocks.backends.local.tree.head import Head
from rollflow.errors import BadInput
from tests.support.families import save_family
from tests.support.trainer import assert_exact, count_tokens, make_trainer, save_model


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.5}),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
        ("gemma2", {"head_dim": 8, "attn_logit_softcapping": 1.0, "sliding_window": 8}),
        ("mistral", {"sliding_window": 16}),
        ("llama", {"attention_dropout": 0.5}),
    ],
)
def test_exact_as_trees(tmp_path, model_type, settings):
    assert_exact(make_trainer(save_model(tmp_path, model_type, **settings)))


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("bloom", {}, "separate rows"),
    ],
)
def test_exact_as_separate_rows(tmp_path, model_type, settings, reason):
    notices = []
    trainer = make_trainer(save_model(tmp_path, model_type, **settings), notices)
    assert_exact(trainer)
    assert_exact(trainer)
    assert len(notices) == 1 and reason in notices[0]


def test_a_recurrent_model_trains_in_full_and_refuses_lora(tmp_path):
    notices = []
    assert_exact(make_trainer(save_model(tmp_path, "mamba", state_size=2), notices, lora_rank=0))
    assert len(notices) == 1 and "separate rows" in notices[0]
    with pytest.raises(BadInput, match="lora_rank = 0"):
        make_trainer(tmp_path)


def test_no_notice_when_sharing_is_off(tmp_path):
    assert_exact(make_trainer(save_model(tmp_path, "bloom"), share_prefixes=False))


def test_the_self_check_finds_mixing_that_the_configuration_hides(tmp_path):
    notices = []
    trainer = make_trainer(save_model(tmp_path, "llama"), notices)
    layer = trainer.model.get_base_model().model.layers[1]
    layer.mlp.register_forward_hook(lambda _, __, output: output + 0.1 * output.cumsum(1))
    assert_exact(trainer)
    assert len(notices) == 1 and "differs" in notices[0]


@pytest.mark.parametrize("fault", ["raises", "wrong gradient", "not a number"])
def test_a_broken_kernel_is_not_used(tmp_path, monkeypatch, fault):
    real = tiles._flash_backward

    def broken(*args, **kwargs):
        if fault == "raises":
            raise RuntimeError("no compiler")
        return [part * (2 if fault == "wrong gradient" else torch.nan) for part in real(*args, **kwargs)]

    monkeypatch.setattr(tiles, "_flash_backward", broken)
    notices = []
    assert_exact(make_trainer(save_model(tmp_path, "llama"), notices))
    assert len(notices) == 1 and "self-check" in notices[0]


def test_an_unknown_change_to_the_logits_uses_the_models_own(tmp_path, monkeypatch):
    monkeypatch.setattr(Head, "of", lambda model: Head(model.lm_head, model.config.vocab_size))
    notices = []
    assert_exact(make_trainer(save_model(tmp_path, "cohere", logit_scale=0.3), notices))
    assert len(notices) == 1 and "every position" in notices[0]


def test_the_self_check_leaves_no_trace(tmp_path):
    trainer = make_trainer(save_model(tmp_path, "llama"))
    draws = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: draws.append(torch.rand(1)))
    state = torch.get_rng_state()
    count_tokens(trainer)
    assert draws and torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    assert trainer.model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("fault", [None, "gradient", "mask"])
def test_in_bfloat16_the_self_check_tells_rounding_from_a_fault(tmp_path, monkeypatch, fault):
    backward, mask = tiles._flash_backward, tiles.mask
    if fault == "gradient":
        monkeypatch.setattr(tiles, "_flash_backward", lambda *a, **k: [2 * part for part in backward(*a, **k)])
    elif fault == "mask":
        monkeypatch.setattr(tiles, "mask", lambda *given: mask(*given)[:-1])
    notices = []
    folder = save_family(tmp_path, "qwen3_moe", num_hidden_layers=12, initializer_range=0.08)
    make_trainer(folder, notices, dtype="bfloat16").forward([])
    assert len(notices) == bool(fault) and all("differs" in notice for notice in notices)
