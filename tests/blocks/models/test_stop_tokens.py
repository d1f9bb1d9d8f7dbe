import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from blocks.inference.pool import PolicyPool
from blocks.inference.sampler.requests import SampleRequest
from blocks.inference.vllm.launch import VllmUse
from blocks.models.registry import Registry
from blocks.models.weights import pin
from rollflow.config.schema import ModelConfig
from rollflow.errors import StageFailed
from rollflow.records import Episode
from rollflow.rendering import Renderer
from tests.support.direct import run_directly
from tests.support.files import write, write_lines
from tests.support.outside import load_as_the_card_says, reply
from tests.support.templates import stock_tokenizer
from tests.support.tiny_model import save_adapter, save_tiny_model
from tests.support.tokenizers import small_tokenizer

RESERVED = [f"<|reserved_{n}|>" for n in range(12)]


def base_model(folder, unseen=(), **settings):
    """Its template ends a turn with another token than the end of text. Pre-training never saw those in `unseen`."""
    tokenizer = small_tokenizer(special=[*RESERVED, "<|im_start|>", "<|im_end|>"], eos="<|endoftext|>")
    weights = load_file(file := save_tiny_model(folder, tokenizer=tokenizer, **settings) / "model.safetensors")
    for name in ("lm_head.weight", "model.embed_tokens.weight") if unseen else ():
        if name in weights:
            weights[name][tokenizer.convert_tokens_to_ids(unseen)] = weights[name][0].roll(1)
    save_file({name: weight.clone() for name, weight in weights.items()}, file, {"format": "pt"})
    return folder


def declare(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def said(folder):
    model, tokenizer = load_as_the_card_says(folder)
    return tokenizer.decode(reply(model, tokenizer))


def as_release_1_stored(ran):
    manifest = Path(ran.summary["training"]["checkpoint"]).with_name("manifest.json")
    stored = json.loads(manifest.read_text())
    del stored["facts"]["trainable_tokens"]
    manifest.write_text(json.dumps(stored))


@pytest.mark.parametrize("rank", [8, 0])
def test_a_promoted_base_model_stops_at_the_end_of_its_turn(train, cli, tmp_path, rank):
    base = base_model(tmp_path / "base")
    # transformers would refuse to save this once it is changed, and would apply the penalty even when greedy.
    declare(base, eos_token_id=AutoTokenizer.from_pretrained(base).eos_token_id, top_p=0.6, repetition_penalty=9.0)
    ran = train(base, f"model.lora_rank={rank}")
    assert ("peft takes an adapter's stop tokens from its base" in ran.said) == bool(rank)
    assert "untrained" not in ran.said
    cli("models", "export", "m", "merged", "--merged")
    assert said(ran.summary["promotion"]["path"]) == said("merged") == "ok<|im_end|>"
    assert AutoModelForCausalLM.from_pretrained("merged").generation_config.repetition_penalty == 1
    as_release_1_stored(ran)
    assert "train" not in train(base, f"model.lora_rank={rank}").rerun


@pytest.mark.parametrize("tied", [False, True])
def test_a_lora_learns_a_stop_token_that_was_never_trained(train, cli, tmp_path, tied):
    base = base_model(tmp_path / "base", [*RESERVED, "<|im_start|>", "<|im_end|>"], tie_word_embeddings=tied)
    ran = train(base)
    assert "cannot learn to write: <|im_end|>. Their rows" in ran.said
    assert ran.summary["promotion"]["candidate"] == 1
    cli("models", "export", "m", "merged", "--merged")
    assert said(ran.summary["promotion"]["path"]) == said("merged") == "ok<|im_end|>"
    assert json.loads(Path("merged/config.json").read_text())["tie_word_embeddings"] == tied
    assert train(base).rerun == set()
    as_release_1_stored(ran)
    assert "train" in train(base).rerun


def test_an_adapter_that_cannot_reach_its_stop_token_says_why(train, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", base_model(tmp_path / "base", [*RESERVED, "<|im_end|>"]), seed=0)
    assert "<|im_end|>. Start from the base model" in train(adapter, "training.max_steps=1").said


def test_reinforcement_learning_says_that_it_cannot_teach_an_untrained_stop_token(train, tmp_path):
    write_lines("new.jsonl", [{"question": f"New {n}", "answer": "ok"} for n in range(2)])
    write("own.py", "def grade(task, episode):\n    return sum(map(ord, episode.answer))")
    base = base_model(tmp_path / "base", [*RESERVED, "<|im_end|>"])
    rl = ("training.method=grpo", "training.train_file=null", "training.max_steps=1", "training.group_size=2")
    env = ("env.t.id=new.jsonl", "env.t.evaluator=own:grade", "run.evaluator_timeout=0", "rollout.max_tokens=3")
    assert "<|im_end|>. Replies will seldom end" in train(base, *rl, *env).said


def test_an_adapter_that_vllm_cannot_load_is_sampled_without_it(train, tmp_path):
    ran = train(base := base_model(tmp_path / "base", [*RESERVED, "<|im_end|>"]))
    step = Episode.from_json(ran.lines("episodes.jsonl")[-1]).steps[0]
    request = SampleRequest(step.prompt_ids, 3, frozenset(), 0, adapter=ran.summary["promotion"]["path"])
    with closing(PolicyPool(use=VllmUse(ModelConfig(sampler="vllm")))) as pool:
        assert pool.local(pin(str(base))).sampler.submit(request).result().ids == step.completion_ids


def test_sampling_ends_at_every_stop_token_that_generate_heeds(train, tmp_path):
    def sampled():
        ran = run_directly("eval", "run.toml", f"eval.model={folder}")
        return ran.lines("episodes.jsonl")[3]["steps"][0]["completion_ids"]

    folder = save_tiny_model(tmp_path / "model")
    tokenizer, unstopped = AutoTokenizer.from_pretrained(folder), sampled()
    declare(folder, eos_token_id=[tokenizer.eos_token_id, unstopped[2]])
    assert sampled() == reply(AutoModelForCausalLM.from_pretrained(folder), tokenizer) == unstopped[:3]


def test_an_architectures_default_stop_token_is_not_taken_for_the_models(tmp_path):
    weights = pin(str(declare(save_tiny_model(tmp_path), eos_token_id=2)))
    renderer, tokenizer = weights.load_renderer(), weights.load_tokenizer()
    assert renderer.stop_ids == [tokenizer.eos_token_id]
    assert "no special token" in renderer.notices[0]


@pytest.mark.parametrize(
    ("template", "declared", "keeps_its_key"),
    [
        ("smollm2", ["<|im_end|>"], True),
        ("gemma3", ["</s>", "<end_of_turn>"], True),
        ("smollm2", ["<|im_end|>", "<|endoftext|>"], False),
        ("qwen3_coder", ["<|im_end|>"], False),
    ],
)
def test_only_models_whose_replies_are_now_read_otherwise_get_new_keys(tmp_path, template, declared, keeps_its_key):
    tokenizer = stock_tokenizer(template)
    save_tiny_model(tmp_path, tokenizer=tokenizer)
    weights = pin(str(declare(tmp_path, eos_token_id=tokenizer.convert_tokens_to_ids(declared))))
    assert (weights.identity == weights.training_identity) == keeps_its_key


def test_an_export_of_a_version_without_stop_tokens_gets_them_and_is_the_same_model(cli, tmp_path):
    checkpoint = save_adapter(tmp_path / "adapter", base_model(tmp_path / "base"), seed=0)
    version = Registry().promote("m", checkpoint, {}, "", None)
    (version.path / "generation_config.json").unlink()
    shutil.copyfile(checkpoint / "rollflow.json", version.path / "rollflow.json")
    cli("models", "export", "m", "out")
    stops = json.loads(Path("out/generation_config.json").read_text())["eos_token_id"]
    assert AutoTokenizer.from_pretrained("out").convert_ids_to_tokens(stops) == ["<|im_end|>", "<|endoftext|>"]
    exported = pin(str(tmp_path / "out"))
    assert (exported.altered, exported.identity) == (None, version.weights_on_disk().identity)


def test_a_folder_that_would_be_prompted_otherwise_is_not_written(train, tiny_model, home, monkeypatch):
    monkeypatch.setattr(Renderer, "export_template", lambda _: None)  # It loses the fallback for tools.
    with pytest.raises(StageFailed, match="turn a test prompt into other tokens"):
        train(tiny_model, "training.max_steps=1")
    assert not list(home.rglob("adapter_model.safetensors"))
