"""Several processes as users meet them: whole runs, refusals, a second machine, and every way of ending."""

import contextlib
import os
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from blocks.backends.local.distributed import cluster, joining
from blocks.backends.local.distributed.cluster import Cluster, processes_on
from blocks.backends.local.session import LocalSession
from blocks.backends.trainer import PolicyLoss
from blocks.models.weights import pin
from rollflow.config.distributed_table import DistributedConfig
from rollflow.config.schema import RunFile
from rollflow.errors import BadInput, Interrupted, Outage
from rollflow.records import Sample
from tests.support.files import ROOT, read_lines, write, write_lines
from tests.support.trainer import (
    assert_same_step,
    branching_samples,
    make_trainer,
    ranks_of,
    save_model,
    wait_until,
)

JOIN = "from flows.cli.main import main; main('join')"
CHATS = [
    {"messages": [{"role": "user", "content": f"Chat {n}"}, {"role": "assistant", "content": "ok" * (n % 3 + 1)}]}
    for n in range(13)
]


@pytest.fixture
def run_file(cli, tiny_model, monkeypatch):
    monkeypatch.delenv("ROLLFLOW_JOIN_TOKEN", raising=False)
    write_lines("chats.jsonl", CHATS)
    training = 'train_file = "chats.jsonl", val_file = "chats.jsonl", learning_rate = 1e-3, epochs = 2'
    return write("run.toml", f'model.name = "{tiny_model}"\ndata.train_batch_size = 6\ntraining = {{ {training} }}')


@pytest.fixture
def address(monkeypatch):
    monkeypatch.setenv("ROLLFLOW_JOIN_TOKEN", "0123456789abcdef-test")
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def other_machine(address, tmp_path):
    """`rollflow join`, with a temporary folder of its own."""
    (tmp_path / "other").mkdir()
    variables = os.environ | {"TMPDIR": str(tmp_path / "other")}
    process = psutil.Popen([sys.executable, "-c", JOIN, address], env=variables, cwd=ROOT)
    yield process
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
    process.wait()


def backend_on(folder, check=lambda: None, **distributed):
    config = RunFile(training={"distributed": distributed})
    job = SimpleNamespace(check=check, display=SimpleNamespace(notice=print))
    plan = SimpleNamespace(model=config.model)
    return LocalSession(SimpleNamespace(plan=plan, config=config, start=pin(str(folder)), job=job, trainable_tokens=()))


def have_ended(processes):
    with contextlib.suppress(psutil.NoSuchProcess):
        return all(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE for process in processes)


@pytest.mark.cluster
def test_a_run_with_two_processes_gives_the_weights_of_one(cli, run_file):
    two = cli("train", run_file, "--json", "training.distributed.processes=2")
    assert "2 processes train with DDP" in two.err
    assert not ranks_of(psutil.Process())
    found = load_file(Path(two.json["training"]["checkpoint"], "adapter_model.safetensors"))
    curve = read_lines(two.json["training"]["curve"])

    one = cli("train", run_file, "--json", "--refresh", "train")
    assert "processes train" not in one.err and "train" in one.rerun
    assert curve == [pytest.approx(point, rel=1e-4) for point in read_lines(one.json["training"]["curve"])]
    expected = load_file(Path(one.json["training"]["checkpoint"], "adapter_model.safetensors"))
    assert all(weight.abs().max() > 1e-3 for weight in expected.values())
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("table", "other", "status", "words"),
    [
        ("processes=2", "backend=tinker", 2, "tinker places its own work"),
        ('processes=1, strategy="fsdp"', "seed=0", 2, "none to shard with"),
        ("machines=2", "seed=0", 2, "needs an address"),
        ('address="127.0.0.1:29400"', "seed=0", 2, "Set machines"),
        ('machines=2, address="127.0.0.1"', "seed=0", 2, "a host and a port"),
        ('machines=2, address="127.0.0.1:29400"', "backend=modal", 2, "no other machine can join on modal"),
        ('machines=2, address="127.0.0.1:29400"', "seed=0", 3, "ROLLFLOW_JOIN_TOKEN is not set"),
        ('machines=2, address="127.0.0.1:29400"', "stages.train.work_pool=gpu", 0, ""),
        ('processes=64, strategy="fsdp"', "seed=0", 0, ""),
        ("", "seed=0", 0, ""),
    ],
)
def test_planning(cli, run_file, table, other, status, words):
    assert words in cli("train", run_file, "--dry-run", f"training.distributed={{{table}}}", other, status=status).err


def test_each_gpu_gets_a_process_and_none_gets_two():
    assert [processes_on("m", gpus, DistributedConfig()) for gpus in (0, 1, 8)] == [1, 1, 8]
    assert [processes_on("m", gpus, DistributedConfig(processes=2)) for gpus in (0, 2, 8)] == [2, 2, 2]
    with pytest.raises(BadInput, match="m has 1 GPU"):
        processes_on("m", 1, DistributedConfig(processes=2))


@pytest.mark.cluster
def test_a_second_machine_trains_and_its_bad_input_reaches_the_user(other_machine, address, tmp_path):
    make_trainer(save_model(tmp_path / "base", "llama")).save_model(adapter := tmp_path / "adapter")
    one, two = backend_on(adapter), backend_on(adapter, machines=2, address=address, strategy="fsdp")
    with contextlib.closing(two):
        untrained = one.trainer.forward(branching_samples()).loss
        assert_same_step(two.trainer, one.trainer, [branching_samples()], PolicyLoss(kl_beta=0.1), 1e-2)
        assert two.reference.forward(branching_samples()).loss == pytest.approx(untrained, rel=1e-5)
        assert two.trainer.forward(branching_samples()).loss != pytest.approx(untrained, rel=1e-3)
        sent = {path.name for path in (tmp_path / "other").glob("rollflow-ranks-*/*/*.safetensors")}
        assert sent == {"model.safetensors", "adapter_model.safetensors"}

        ranks = ranks_of(psutil.Process())
        assert len(ranks_of(other_machine)) == 1
        with pytest.raises(BadInput, match=r"^On .*token id 97"):
            two.trainer.forward_backward([Sample([3, 4, 5, 6], [0, 1, 1, 1]), Sample([7, 8, 97], [0, 0, 1])])
        assert len(ranks) == 2 and wait_until(lambda: have_ended(ranks))
    wait_until(lambda: not list((tmp_path / "other").glob("rollflow-ranks-*")))

    # It joins the next stage too. Killed there, it leaves no rank behind, and the stage does not wait for it.
    def kill_the_other_machine():
        if not killed and len(started := ranks_of(psutil.Process())) == 2:
            killed.extend(started)
            other_machine.kill()

    killed = []
    with pytest.raises(Outage, match="left the training"):
        _ = backend_on(adapter, kill_the_other_machine, machines=2, address=address).trainer
    assert len(killed) == 2 and wait_until(lambda: have_ended(killed))


@pytest.mark.parametrize(("fault", "words"), [("join_token", "ROLLFLOW_JOIN_TOKEN"), ("releases", "torch")])
def test_a_machine_with_another_token_or_release_is_refused_and_both_are_told(address, monkeypatch, fault, words):
    monkeypatch.setattr(joining, fault, {"join_token": lambda: "another-token-0123456789", "releases": str}[fault])
    notices, errors = [], []

    def join():
        try:
            joining.serve_stages("127.0.0.1", int(address.partition(":")[2]), print, print)
        except BadInput as error:
            errors.append(str(error))

    def give_up_once_told():
        if errors and len(notices) > 1:
            monkeypatch.setattr(cluster, "_JOIN_SECONDS", 0)

    threading.Thread(target=join, daemon=True).start()
    with pytest.raises(Outage, match="Only 0 of 1"):
        Cluster(DistributedConfig(machines=2, address=address), give_up_once_told, notices.append)
    assert words in errors[0] and "was refused" in notices[1] and words in notices[1]


@pytest.mark.parametrize("interruption", [Interrupted, KeyboardInterrupt])
def test_an_interruption_ends_the_ranks(tiny_model, interruption):
    ranks = []

    def check():
        ranks[:] = ranks_of(psutil.Process())
        if len(ranks) == 2:
            raise interruption

    with pytest.raises(interruption):
        _ = backend_on(tiny_model, check, processes=2).trainer
    assert len(ranks) == 2 and have_ended(ranks)


def test_ranks_end_with_a_cluster_that_nobody_closed():
    forgotten = Cluster(DistributedConfig(processes=2), print, print)
    wait_until(lambda: len(ranks_of(psutil.Process())) == 2)
    ranks = ranks_of(psutil.Process())
    del forgotten
    assert len(ranks) == 2 and have_ended(ranks)
