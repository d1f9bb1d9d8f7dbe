"""With the real client, against a stand-in for the hub."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants

from tests.support.files import stored_text, write, write_lines
from tests.support.model_hub import TOKEN, ModelHub


@pytest.fixture
def hub(monkeypatch):
    hub = ModelHub()
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield hub
    hub.close()


def test_what_is_pushed_loads_as_the_promoted_model(cli, hub, home, tiny_model, monkeypatch):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    write_lines("chats.jsonl", [{"prompt": f"Chat {n}", "completion": "ok"} for n in range(8)])
    write_lines("t.jsonl", [{"question": f"Task {n}", "answer": "ok"} for n in range(12)])
    run = f"""
        model.name = "{tiny_model}"
        env = ["t.jsonl"]
        training = {{ train_file = "chats.jsonl", learning_rate = 1e-2, max_steps = 20 }}
        eval = {{ temperature = 0, max_tokens = 4 }}
    """
    promoted = cli("train", write("tiny.toml", run), "--json").json["promotion"]["path"]
    assert "Add --merged" in cli("models", "push", "tiny", "team/tiny", status=2).err
    assert "Write OWNER/REPO" in cli("models", "push", "tiny", "a/b/c", status=2).err

    hub.files = {"adapter_config.json": b"{}", "notes/model.safetensors": b"theirs"}
    pushed = cli("models", "push", "tiny", "team/tiny", "--merged", "--json")
    assert (pushed.json["private"], pushed.json["url"]) == (True, f"{hub.url}/team/tiny")
    assert hub.files.pop("notes/model.safetensors") and {"adapter_config.json", "lineage.json"}.isdisjoint(hub.files)
    assert ModelCard(hub.files["README.md"].decode()).data.library_name == "transformers"
    Path("pulled").mkdir()
    for name, content in hub.files.items():
        Path("pulled", name).write_bytes(content)
    models = AutoModelForCausalLM.from_pretrained("pulled"), AutoPeftModelForCausalLM.from_pretrained(promoted)
    torch.testing.assert_close(*(model(torch.tensor([[5, 6, 7]])).logits for model in models), atol=1e-4, rtol=1e-4)
    assert TOKEN.encode() not in stored_text(home, "pulled")

    assert "private already" in cli("models", "push", "tiny", "team/tiny", "--merged", "--public").out
    monkeypatch.setenv("HF_TOKEN", "hf_expired0000000000000000000000000000")
    assert "token that may write" in cli("models", "push", "tiny", "team/tiny", "--merged", status=3).err
    hub.close()
    assert "cannot be reached" in cli("models", "push", "tiny", "team/tiny", "--merged", status=1).err
