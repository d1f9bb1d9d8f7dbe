"""Finds the `vllm` program, and starts it on its share of the GPUs."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from blocks.models import loading
from blocks.models.hub import files_folder
from blocks.models.weights import Weights
from blocks.processes import ProcessTree
from rollflow.config.schema import ModelConfig
from rollflow.config.vllm_table import VllmConfig
from rollflow.errors import BadInput, Missing

INSTALL = (
    "vLLM needs an environment of its own: run `python -m venv ~/vllm && ~/vllm/bin/pip install vllm`, "
    'and set model.vllm.program = "~/vllm/bin/vllm".'
)
_DEFAULT_ARGS = (
    *("--enable-lora", "--max-loras", "4"),
    # Log-probabilities at the sampling temperature, and no sampling defaults from the model's folder.
    *("--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"),
)
_RANKS = (64, 128, 256, 320, 512)


def is_asked_for(model: ModelConfig) -> bool:
    return model.sampler == "vllm" or (model.sampler == "auto" and model.vllm != VllmConfig())


def samples_with_vllm(model: ModelConfig) -> bool:
    return is_asked_for(model) or (model.sampler == "auto" and bool(_find("vllm")) and loading.has_gpu())


def program_of(table: VllmConfig) -> str:
    if found := _find(table.program or "vllm"):
        return found
    raise Missing(f"vLLM is to sample, and there is no program {table.program or '`vllm` on the PATH'}. {INSTALL}")


def _find(program: str) -> str | None:
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which(program, path=folders)


@dataclass(frozen=True)
class VllmUse:
    """What a run wants of vLLM."""

    model: ModelConfig
    models_at_once: int = 1
    reinforces: bool = False


def launch(use: VllmUse, weights: Weights, port: int, key: str) -> ProcessTree:
    table, program = use.model.vllm, program_of(use.model.vllm)
    variables = {"VLLM_API_KEY": key, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1"}
    # It compiles kernels with the tools of its own environment.
    variables["PATH"] = os.pathsep.join([str(Path(program).resolve().parent), *os.get_exec_path()])
    loopback = {"VLLM_HOST_IP": "127.0.0.1"}
    loopback |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo") if sys.platform == "linux" else {}
    options = {
        # Its own `auto` is the checkpoint's type, which need not be the trainer's.
        "--dtype": "bfloat16" if loading.wants_bfloat16(weights) else "float32",
        "--max-lora-rank": next((rank for rank in _RANKS if rank >= use.model.lora_rank), _RANKS[-1]),
        "--gpu-memory-utilization": 0.4,
    }
    if table.tensor_parallel_size > 1:
        options["--tensor-parallel-size"] = table.tensor_parallel_size
    if table.data_parallel_size > 1:  # Adapters can be loaded only where there is one API server.
        options |= {"--data-parallel-size": table.data_parallel_size, "--api-server-count": 1}
    args = [*_DEFAULT_ARGS]
    if table.placement == "sleep" and use.reinforces:
        variables["VLLM_SERVER_DEV_MODE"] = "1"  # For /sleep and /wake_up.
        args += ["--enable-sleep-mode"] if loading.has_gpu() else []
    if loading.has_gpu():
        variables["CUDA_VISIBLE_DEVICES"], share = _gpus_for(table)
        options["--gpu-memory-utilization"] = round(share / use.models_at_once, 3) if share else 0.4
    args += [str(part) for option in options.items() for part in option]
    place = ("--host", "127.0.0.1", "--port", str(port), "--served-model-name", weights.base)
    command = [program, "serve", files_folder(weights.base, weights.revision), *args, *use.model.vllm_args, *place]
    return ProcessTree(command, grace=30, env=loopback | dict(os.environ) | variables)


def _gpus_for(table: VllmConfig) -> tuple[str, float | None]:
    """With the share of each one's memory that is vLLM's, unless the trainer works beside it."""
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = visible.split(",")[:count] if visible else [str(card) for card in range(count)]
    if table.gpus > count:
        raise BadInput(
            f"vLLM is to have {table.gpus} GPUs, and this machine has {count}. "
            "Lower model.vllm.tensor_parallel_size or data_parallel_size."
        )
    if table.placement == "dedicated":
        return ",".join(cards[-table.gpus :]), 0.9
    if table.placement == "shared":
        return ",".join(cards), None
    free, total = torch.cuda.mem_get_info()  # The trainer's weights stay.
    return ",".join(cards), 0.9 * free / total
