"""What is trained on today's families acts wherever it is loaded."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from blocks.backends.local.trainer import LocalTrainer
from blocks.inference.sampler.adapters import Adapter
from blocks.models.adapters import attach
from blocks.models.layout import give_hub_names
from blocks.models.loading import load_base_model, load_merged_model
from blocks.models.targets import check_targets, targets_key
from blocks.models.weights import pin
from rollflow.config.schema import ModelConfig, TrainingConfig
from rollflow.errors import BadInput
from rollflow.records import Sample
from tests.support.families import FAMILIES, hub_class, save_family
from tests.support.files import write
from tests.support.tokenizers import small_tokenizer
from tests.support.trainer import save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = list(range(3, 23))
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}
DELTA_NET = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("families"), small_tokenizer()
    return {family: save_family(folder / family, family, tokenizer) for family in FAMILIES}


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([IDS]), use_cache=False).logits


def assert_acts_on_both_classes(base, adapter, expected):
    for kind in {hub_class(base.name), AutoModelForCausalLM}:
        model = kind.from_pretrained(base)
        assert not torch.allclose(logits(model), expected, atol=1e-2)
        torch.testing.assert_close(logits(PeftModel.from_pretrained(model, adapter)), expected, **CLOSE)


def trained(start, folder, tokens=(), **model):
    trainer = LocalTrainer(
        pin(str(start)), ModelConfig(**model), TrainingConfig(share_prefixes=False), 0, tokens=tokens
    )
    trainer.forward_backward([Sample(IDS, [0.0] + [0.1] * 19)])
    trainer.optim_step(1e-2)
    trainer.save_model(folder)
    return logits(trainer.model)


def save_with_peft(model, folder, idle="nothing", **settings):
    """By default, as release 1 did."""
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | settings))
    for name, parameter in model.named_parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * (parameter.requires_grad and idle not in name)
    model.save_pretrained(folder)
    return logits(model)


def adapted_modules(folder):
    return {name.rpartition(".lora_")[0] for name in load_file(Path(folder, "adapter_model.safetensors"))}


@pytest.mark.parametrize(
    ("family", "layers"),
    {
        "qwen3_5": ATTENTION | DELTA_NET | MLP,
        "qwen3_5_moe": ATTENTION | DELTA_NET | MLP,
        "qwen3_moe": ATTENTION,
        "gpt_oss": ATTENTION,
        "gemma3": ATTENTION | MLP,
    }.items(),
    ids=FAMILIES,
)
def test_after_sft_and_grpo_the_promoted_adapter_gives_the_trainers_logits(train, bases, monkeypatch, family, layers):
    saved, save = [], LocalTrainer.save_model
    monkeypatch.setattr(LocalTrainer, "save_model", lambda self, to: (saved.append(logits(self.model)), save(self, to)))
    write("uneven.py", "def score(task, episode):\n    return sum(episode.steps[0].completion_ids) % 7 / 7\n")
    ran = train(
        bases[family],
        *("training.method=grpo", "training.max_steps=1", "training.group_size=4", "data.train_batch_size=1"),
        *("sft.max_steps=1", "sft.learning_rate=1e-2", "env.0.evaluator=uneven:score"),
        *("rollout.max_tokens=3", "eval.max_tokens=1", "promote.min_delta=-9", "promote.max_regression=1"),
    )
    assert (ran.summary["sft"]["steps"], ran.summary["training"]["method"]) == (1, "grpo")
    assert not torch.allclose(saved[0], saved[-1], atol=1e-2)
    assert_acts_on_both_classes(bases[family], promoted := ran.summary["promotion"]["path"], saved[-1])
    assert {name.rpartition(".")[2] for name in adapted_modules(promoted)} == layers
    assert not [name for name in adapted_modules(promoted) if "vision" in name]


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_moe", "gemma3"])
def test_a_released_adapter_is_sampled_merged_and_trained_on(bases, tmp_path, family):
    base, old = bases[family], tmp_path / "old"
    expected = save_with_peft(AutoModelForCausalLM.from_pretrained(base), old)
    (adapter := Adapter(str(old))).load(model := load_base_model(pin(str(base))))
    torch.testing.assert_close(logits(adapter.applied_by_peft(model)), expected, **CLOSE)
    torch.testing.assert_close(logits(load_merged_model(pin(str(old)))), expected, **CLOSE)
    assert_acts_on_both_classes(base, tmp_path / "new", trained(old, tmp_path / "new"))
    give_hub_names(old, pin(str(old)))
    assert_acts_on_both_classes(base, old, expected)


def test_rows_of_tokens_act_on_both_classes(bases, tmp_path):
    expected = trained(bases["qwen3_5"], tmp_path, tokens=[4, 5])
    assert_acts_on_both_classes(bases["qwen3_5"], tmp_path, expected)
    torch.testing.assert_close(logits(load_merged_model(pin(str(tmp_path)))), expected, **CLOSE)


@pytest.mark.parametrize("targets", ["all-linear", r"model\.language_model\..*\.(q|up)_proj"])
def test_an_adapter_from_the_hubs_class_is_sampled_and_trained_on(bases, tmp_path, targets):
    base, theirs = bases["qwen3_5"], tmp_path / "theirs"
    expected = save_with_peft(hub_class("qwen3_5").from_pretrained(base), theirs, "visual", target_modules=targets)
    (adapter := Adapter(str(theirs))).load(model := load_base_model(pin(str(base))))
    assert "model.layers.0.mlp.up_proj" in adapter.factors
    torch.testing.assert_close(logits(attach(model, str(theirs))), expected, **CLOSE)
    assert_acts_on_both_classes(base, tmp_path / "new", trained(theirs, tmp_path / "new"))


def test_an_adapter_whose_tensors_would_be_ignored_is_refused(bases, tmp_path):
    save_with_peft(hub_class("qwen3_5").from_pretrained(bases["qwen3_5"]), tmp_path)
    with pytest.raises(BadInput, match=r"would be ignored, such as .*visual"):
        load_merged_model(pin(str(tmp_path)))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_routed_experts_are_adapted_when_asked(bases, tmp_path, family):
    expected = trained(bases[family], tmp_path, lora_targets=["q_proj", "experts"])
    assert {name.rpartition(".")[2] for name in adapted_modules(tmp_path)} == {"q_proj", "experts", "base_layer"}
    assert_acts_on_both_classes(bases[family], tmp_path, expected)
    torch.testing.assert_close(logits(load_merged_model(pin(str(tmp_path)))), expected, **CLOSE)
    check_targets(pin(str(tmp_path)), ModelConfig(lora_targets=["experts", "q_proj"]))
    with pytest.raises(BadInput, match="is an adapter with other targets"):
        check_targets(pin(str(tmp_path)), ModelConfig(lora_targets=["q_proj"]))


def test_a_shared_experts_name_does_not_reach_the_routed_ones_on_loading(tmp_path):
    sizes = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    trained(save_model(tmp_path / "base", "qwen2_moe", num_hidden_layers=4, **sizes), tmp_path / "first")
    trained(tmp_path / "first", tmp_path / "second")
    assert adapted_modules(tmp_path / "first") == adapted_modules(tmp_path / "second")
    assert {name.rpartition(".")[2] for name in adapted_modules(tmp_path / "second")} == ATTENTION | MLP


def test_a_target_that_matches_nothing_is_refused(train, bases):
    with pytest.raises(BadInput, match=r"'fc1' matches nothing in the text model. Choose from all-linear, down_proj"):
        train(bases["gemma3"], 'model.lora_targets=["q_proj", "fc1"]')


def test_a_released_run_is_reused_only_where_it_saved_the_same(cli, bases):
    def changed(**model):
        return {family for family, base in bases.items() if targets_key(pin(str(base)), ModelConfig(**model))}

    assert changed() == FAMILIES.keys() - {"gpt_oss"}
    assert changed(lora_rank=0) == {"qwen3_5", "qwen3_5_moe"}
    assert changed(lora_targets=["q_proj"]) == FAMILIES.keys()


@pytest.mark.parametrize(("family", "tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_whole_weights_keep_the_hubs_layout(train, cli, tmp_path, family, tied):
    base = save_family(tmp_path / family, family, small_tokenizer(), tie_word_embeddings=tied)
    write(base / "preprocessor_config.json", "{}")
    original = hub_class(family).from_pretrained(base)
    adapter = train(base, "training.max_steps=1", "eval.max_tokens=1").summary["promotion"]["path"]
    cli("models", "export", "m", "merged", "--merged")
    expected = {"merged": logits(load_merged_model(pin(adapter)))}
    expected["full"] = trained(Path("merged").absolute(), Path("full"), lora_rank=0)
    for folder, wanted in expected.items():
        assert json.loads(Path(folder, "config.json").read_text())["architectures"] == [type(original).__name__]
        assert Path(folder, "preprocessor_config.json").is_file()
        model, found = hub_class(family).from_pretrained(folder, output_loading_info=True)
        assert not any(found.values())
        torch.testing.assert_close(model.model.visual.state_dict(), original.model.visual.state_dict())
        for loaded in (model, AutoModelForCausalLM.from_pretrained(folder)):
            torch.testing.assert_close(logits(loaded), wanted, **CLOSE)
