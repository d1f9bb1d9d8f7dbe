"""One training process. It obeys the stage's commands until its launcher ends it."""

import gc
import os
import pkgutil
import socket
import time
import traceback
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import check_cuda_p2p_ib_support
from pydantic import validate_call

from blocks.backends.local.distributed.link import TOKEN_VARIABLE, Link, authenticated
from blocks.models import loading
from blocks.models.weights import Weights
from rollflow.config.schema import ModelConfig, TrainingConfig
from rollflow.digests import digest
from rollflow.errors import RollflowError

_TRAINERS = {"ddp": f"{__package__}.replicated:ReplicatedTrainer", "fsdp": f"{__package__}.sharded:ShardedTrainer"}


def serve(host: str, port: int, scratch: str, worker: str) -> None:
    os.dup2(2, 1)  # The launcher keeps only stderr.
    gc.disable()  # Searching what the imports make for garbage would take a quarter of their time.
    loading.import_libraries()
    gc.freeze()
    gc.enable()
    if loading.has_gpu() and not check_cuda_p2p_ib_support():
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
    # Ranks meet only within a command, but one of them may be downloading the model.
    number = PartialState(cpu=not loading.has_gpu(), timeout=timedelta(hours=1)).process_index
    link = authenticated(socket.create_connection((host, port)), os.environ.pop(TOKEN_VARIABLE), is_stage=False)
    link.send({"rank": number})
    rank = pkgutil.resolve_name(worker)(link, Path(scratch))
    where = "" if os.environ["GROUP_RANK"] == "0" else f"On {socket.gethostname()}: "
    while True:
        command = link.recv()
        try:
            target = rank if command["trainer"] is None else rank.trainers[command["trainer"]]
            # By the method's annotations, pydantic makes samples, losses and paths of the JSON.
            link.send({"result": validate_call(getattr(target, command["call"]))(*command["args"])})
        except RollflowError as error:
            link.send({"error": type(error).__name__, "text": f"{where}{error}"})
        except Exception:
            time.sleep(1)  # A collective fails when a peer dies, and the stage should hear of that first.
            link.send({"text": f"{where}Training process {number} failed:\n{traceback.format_exc(limit=-4)}"})


class Worker:
    def __init__(self, link: Link, scratch: Path) -> None:
        self._link, self._scratch = link, scratch
        self.trainers: list[Any] = []

    def receive(self, folder: str, name: str) -> None:
        """Appends the bytes that follow the command to this machine's copy of a model's file."""
        data, copy = self._link.recv_bytes(), self._scratch / digest(folder)
        copy.mkdir(exist_ok=True)
        with (copy / Path(name).name).open("ab") as file:
            file.write(data)

    def open(self, start: Weights, model: ModelConfig, training: TrainingConfig, seed: int, tokens: list[int]) -> Any:
        """Gives the new trainer's number, and how many weights it holds."""
        copies = {part: self._scratch / digest(getattr(start, part)) for part in ("base", "adapter")}
        start = replace(start, **{part: str(copy) for part, copy in copies.items() if copy.exists()})
        kind = pkgutil.resolve_name(_TRAINERS[training.distributed.strategy])
        self.trainers.append(kind(start, model, training, seed, notice=self._notice, tokens=tokens))
        return len(self.trainers) - 1, self.trainers[-1].weights_held()

    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def _notice(self, text: str) -> None:
        self._link.send({"notice": text})
