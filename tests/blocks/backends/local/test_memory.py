"""The dry run's memory estimate. benchmarks/memory.py compares its activations with measurements."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from blocks.backends.local.memory.shape import Shape
from flows.cli.main import run_command

RUN_FILE = Path(__file__).parents[4] / "run_configs/qwen3.5-35b.toml"


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "gpt_oss", "gemma3_text"])
def test_the_weights_are_counted_as_transformers_builds_them(tmp_path, model_type):
    (config := AutoConfig.for_model(model_type)).save_pretrained(tmp_path)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config.get_text_config()).num_parameters()
    shape = Shape.read(tmp_path / "config.json")
    assert shape.tables + shape.layer_weights == pytest.approx(built, rel=0.01)
    # Published files may leave out what equals their class's default.
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert Shape.read(tmp_path / "config.json") == shape


@pytest.fixture
def estimate(tmp_path, capsys):
    """transformers' defaults for this type are the 35B's sizes."""
    AutoConfig.for_model("qwen3_5_moe").save_pretrained(tmp_path / "model")

    def dry_run(*overrides):
        run_command(["train", str(RUN_FILE), f"model.name={tmp_path / 'model'}", *overrides, "--dry-run", "--json"])
        return json.loads(capsys.readouterr().out)["memory"]

    return dry_run


def test_the_35b_fits_sharded_and_each_remedy_for_ddp_is_enough(estimate):
    assert estimate()["fits"]
    whole = estimate("training.distributed.strategy=ddp")
    assert not whole["fits"] and whole["parts_gib"]["weights"] == pytest.approx(64.6, abs=0.5)
    (remedy,) = whole["remedies"]
    assert 'strategy = "fsdp"' in remedy
    length = int(remedy.rstrip(".").rpartition(" ")[2])
    for tokens, fits in ((length, True), (length + 1024, False)):
        lengths = [f"training.{key}={tokens}" for key in ("max_length", "max_pass_tokens")]
        assert estimate("training.distributed.strategy=ddp", *lengths)["fits"] == fits


def test_a_sampler_that_cannot_hold_the_model_is_named(estimate):
    found = estimate("model.vllm.placement=shared", "model.vllm.tensor_parallel_size=1")
    assert not found["fits"] and "tensor_parallel_size" in found["remedies"][-1]


def test_a_damaged_config_leaves_the_memory_unknown(estimate, tmp_path):
    (tmp_path / "model/config.json").write_text("{")
    assert "could not be read" in estimate()["unknown"]
