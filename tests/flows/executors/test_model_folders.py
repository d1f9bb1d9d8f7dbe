import shutil
from pathlib import Path

from blocks.storage import Store
from flows.engine.planning import plan_for
from flows.executors.bundle import Bundle
from rollflow.config.compose import Request
from tests.support.files import doubling_tasks, write, write_lines


def test_model_folders_travel_and_only_copies_are_replaced(new_machine, tmp_path, monkeypatch):
    base, adapter, bundles = tmp_path / "models/base", tmp_path / "models/adapter", []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROLLFLOW_STORE", str(tmp_path / "shared"))
    write(base / "config.json", "{}")
    write(adapter / "adapter_config.json", f'{{"base_model_name_or_path": "{base}"}}')
    write_lines("t.jsonl", doubling_tasks(3))
    write("run.toml", 'env = ["t.jsonl"]\neval.model = "models/adapter"')
    for content in ("old", "new"):
        write(base / "model.safetensors", content)
        bundles.append(Bundle.pack(plan_for(Request("eval", "run.toml")).composed, Store(), {}).to_text())
    monkeypatch.setattr("flows.executors.bundle.lay_out_below", lambda root: None)
    new_machine()
    shutil.rmtree(base.parent)

    def weights_after(text):
        Bundle.from_text(text).unpack()
        assert Path("models/adapter/adapter_config.json").is_file()
        return (base / "model.safetensors").read_text()

    assert list(map(weights_after, bundles)) == ["old", "new"]
    shutil.rmtree(base)
    write(base / "model.safetensors", "mounted")
    assert weights_after(bundles[0]) == "mounted"
