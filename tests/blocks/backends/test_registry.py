"""A backend from another package."""

import pytest

from blocks.backends.registry import find_backend
from rollflow.errors import BadInput, Missing
from tests.support.files import write, write_lines

RUN = 'backend = "copy"\nmodel.name = "{}"\nmodel.lora_rank = 0\ntraining.train_file = "chats.jsonl"'
PACKAGE = """
from blocks.backends.base import LoopBackend, Trained
from rollflow.config.table import Table


class CopyConfig(Table):
    loss: float = 1.0
    tag: str = ""


class Copy(LoopBackend):
    table = CopyConfig

    def train_sft(self, run, data):
        from transformers import AutoModelForCausalLM

        AutoModelForCausalLM.from_pretrained(run.start.base).save_pretrained(run.checkpoint)
        tokens = sum(sample.trained_tokens for sample in data.rows.samples(data.batches[0]))
        return Trained([{"step": 1, "loss": CopyConfig.of(run.config).loss, "trained_tokens": tokens}])
"""


def test_a_package_adds_a_backend_and_its_table_through_an_entry_point(cli, tiny_model, tmp_path, monkeypatch):
    write("copier.py", PACKAGE)
    write("copier-1.0.dist-info/METADATA", "Name: copier\nVersion: 1.0\n")
    write("copier-1.0.dist-info/entry_points.txt", "[rollflow.backends]\ncopy = copier:Copy\nbroken = absent:Broken\n")
    monkeypatch.syspath_prepend(tmp_path)
    write_lines("chats.jsonl", [{"prompt": "Hello", "completion": "ok"}])
    write("run.toml", RUN.format(tiny_model))

    for loss in (0.5, 0.25):
        summary = cli("train", "run.toml", f"copy_config.loss={loss}", "copy_config.tag=12", "--json").json
        assert (summary["training"]["final_loss"], summary["training"]["trained_tokens"]) == (loss, 3)
    write("copier.py", PACKAGE.replace(").loss,", ").loss * 3,"))
    edited = cli("train", "run.toml", "copy_config.loss=0.25", "copy_config.tag=12", "--json").json
    assert edited["training"]["final_loss"] == 0.75
    assert "Did you mean 'loss'" in cli("train", "run.toml", "copy_config.los=1", status=2).err
    assert "Did you mean 'copy'" in cli("train", "run.toml", "backend=cpy", status=2).err


def test_an_entry_point_that_gives_no_whole_backend_says_what_is_lacking(tmp_path, monkeypatch):
    points = "[rollflow.backends]\nhalf = halfway:LoopBackend\ngone = absent:Gone\n"
    monkeypatch.chdir(tmp_path)
    write("halfway.py", "from blocks.backends.base import LoopBackend")
    write("faulty-1.0.dist-info/METADATA", "Name: faulty\nVersion: 1.0\n")
    write("faulty-1.0.dist-info/entry_points.txt", points)
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(BadInput, match="lacks train_sft"):
        find_backend("half")
    with pytest.raises(Missing, match="No module 'absent' is installed"):
        find_backend("gone")
