"""One copy of the base, and bases in four bits."""

import gc
import json
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from blocks.backends.local.distributed.sharded import ShardedTrainer
from blocks.backends.local.trainer import LocalTrainer
from blocks.models.adapters import attach
from blocks.models.loading import load_base_model, load_merged_model
from blocks.models.weights import pin
from rollflow.config.schema import ModelConfig, TrainingConfig
from rollflow.errors import BadInput
from tests.support.families import save_family
from tests.support.outside import load_as_the_card_says, logits, reply
from tests.support.tiny_model import save_tiny_model
from tests.support.trainer import branching_samples, make_trainer, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def frozen(model):
    return {parameter.data_ptr() for parameter in model.parameters() if not parameter.requires_grad}


def step(trainer):
    trainer.forward_backward(branching_samples())
    assert trainer.optim_step(1e-2) > 0


def test_trainer_reference_and_sampler_hold_one_copy_which_goes_with_the_last(tmp_path):
    trainer, reference = make_trainer(save_model(tmp_path, "llama")), make_trainer(tmp_path)
    sampled = load_base_model(pin(str(tmp_path)))
    assert frozen(trainer.model) == frozen(reference.model) == frozen(sampled)
    storage = weakref.ref(sampled.lm_head.weight.untyped_storage())
    del trainer, sampled
    gc.collect()
    assert frozen(load_base_model(pin(str(tmp_path)))) == frozen(reference.model)
    del reference
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    "lora", [{"bias": "all"}, {"init_lora_weights": "olora"}, {"target_modules": ["embed_tokens"]}]
)
def test_nothing_writes_to_the_shared_copy(tmp_path, lora):
    base, adapter = save_model(tmp_path / "base", "qwen2"), tmp_path / "adapter"
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**lora))
    for parameter in theirs.parameters():
        parameter.data += 0.05
    theirs.save_pretrained(adapter)
    shared = load_base_model(pin(str(base)))
    before = {name: tensor.clone() for name, tensor in shared.state_dict().items()}
    attach(load_base_model(pin(str(base))), str(adapter))
    load_merged_model(pin(str(adapter)))
    step(make_trainer(adapter, share_prefixes=False))
    step(make_trainer(base, lora_rank=0, share_prefixes=False))
    torch.testing.assert_close(shared.state_dict(), before, rtol=0, atol=0)


def test_a_folder_that_has_changed_is_read_again(tmp_path):
    old = load_base_model(pin(str(save_tiny_model(tmp_path))))
    assert not frozen(old) & frozen(load_base_model(pin(str(save_tiny_model(tmp_path, seed=1)))))


def test_mxfp4_experts_are_dequantised_and_can_be_trained_through(tmp_path, monkeypatch):
    # As on a GPU that has the kernels, where transformers would not fall back by itself.
    monkeypatch.setattr(Mxfp4HfQuantizer, "validate_environment", lambda *_, **__: None)
    tensors = load_file(save_family(tmp_path, "gpt_oss", intermediate_size=32) / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, _, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0xB2, dtype=torch.uint8)  # 1 and -1.5.
        tensors[f"{name}_scales"] = torch.full((experts, outputs, 1), 125, dtype=torch.uint8)  # A quarter.
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    experts = load_base_model(pin(str(tmp_path))).model.layers[1].mlp.experts
    assert experts.down_proj[3, :, 7].tolist() == [0.25, -0.375] * 16
    step(trainer := make_trainer(tmp_path, lora_rank=0, share_prefixes=False))
    trainer.save_model(tmp_path / "trained")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    torch.testing.assert_close(saved.state_dict(), trainer.model.state_dict())
    with pytest.raises(BadInput, match="is quantised already"):
        LocalTrainer(pin(str(tmp_path)), ModelConfig(quantization="nf4"), TrainingConfig(), 0)


def test_qlora_trains_on_four_bits_and_gates_what_it_ships(train, tmp_path, monkeypatch):
    held, save = [], LocalTrainer.save_model
    monkeypatch.setattr(LocalTrainer, "save_model", lambda self, to: (held.append(self.model), save(self, to)))
    ran = train(base := save_tiny_model(tmp_path / "base"), "model.quantization=nf4")
    weight = held[0].get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
    assert (weight.quant_state.quant_type, weight.nbytes) == ("nf4", 64 * 128 // 2)
    assert "separate rows" not in ran.said
    model, tokenizer = load_as_the_card_says(ran.summary["promotion"]["path"])
    assert tokenizer.decode(reply(model, tokenizer)) == "ok<|im_end|>"
    gated = ran.lines("episodes.jsonl")[9]["steps"][0]
    first = logits(model, tokenizer)[0, -1].log_softmax(-1).max()
    assert gated["logprobs"][0] == pytest.approx(first.item(), abs=1e-5)
    assert "train" in train(base).rerun


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.lora_rank=0", "it needs a LoRA"),
        ("training.distributed.strategy=fsdp", "FSDP does not shard"),
        ("training.method=grpo", "samples from the unquantised base"),
        ("backend=trl", "the trl backend does not have it"),
    ],
)
def test_qlora_is_refused_where_it_cannot_work(train, tiny_model, setting, words):
    with pytest.raises(BadInput, match=f"model.quantization: .*{words}"):
        train(tiny_model, "model.quantization=nf4", setting)


def test_qlora_without_bitsandbytes_stops_before_anything_is_spent(train, cli, tiny_model, monkeypatch):
    monkeypatch.setattr("blocks.backends.local.backend.find_spec", lambda _: None)
    failed = cli("train", "run.toml", f"model.name={tiny_model}", "model.quantization=nf4", status=3)
    assert "pip install 'rollflow[qlora]'" in failed.err


def test_only_the_first_fsdp_rank_reads_the_weights(tmp_path, monkeypatch):
    trainer = ShardedTrainer.__new__(ShardedTrainer)
    trainer._start = pin(str(save_model(tmp_path, "llama")))
    for rank, device in enumerate(("cpu", "meta")):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        assert {parameter.device.type for parameter in trainer._load(ModelConfig()).parameters()} == {device}
