"""Checks and times training and sampling on random models of today's families. Needs no network.

python benchmarks/gpu.py [--size full|small|tiny] [--only FAMILY ...] [--parts training memory sampling]

The status is 1 if anything falls back to a slower path, or gives another result than the model's own forward pass.
"""

import argparse
import contextlib
import copy
import gc
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import torch
from datasets import Dataset, disable_progress_bars
from random_models import FAMILIES, SIZES, Size, random_model
from sampling import with_generate, with_sampler
from tokenizers import Tokenizer, models
from transformers import GenerationConfig, PreTrainedTokenizerFast, logging
from tree_training import RANK, our_step, row, trl_step
from trl import SFTConfig, SFTTrainer

from blocks.backends.local.memory.peak import Training
from blocks.backends.local.memory.shape import Shape
from blocks.backends.local.trainer import LocalTrainer
from blocks.backends.local.tree import scorer
from blocks.inference.sampler.engine import Sampler
from blocks.inference.sampler.openmp import dismiss_workers
from blocks.inference.sampler.requests import SampleRequest
from blocks.models.loading import sharing_copy
from blocks.models.weights import Weights
from rollflow.config.schema import ModelConfig, TrainingConfig
from rollflow.records import Sample

ON_GPU = torch.cuda.is_available()


@dataclass
class Trial:
    family: str
    size: Size
    model: Any
    failures: list[str]

    def say(self, text: str, passed: bool = True) -> None:
        print(f"{self.family:12} {text}{'' if passed else '  FAILED'}", flush=True)
        if not passed:
            self.failures.append(f"{self.family}: {text}")

    def notice(self, text: str) -> None:
        self.say(text, passed=False)

    def tokens(self, count: int) -> list[int]:
        return random.choices(range(3, self.model.config.vocab_size), k=count)

    def episode(self, turns: int, scale: int) -> list[Sample]:
        """A row for each turn, because thinking is stripped from the history."""
        rows, history = [], self.tokens(120 * scale)
        for _ in range(turns):
            action = self.tokens(10 * scale)
            rows.append(row(history, self.tokens(24 * scale) + action))
            history = history + action + self.tokens(24 * scale)
        return rows

    def trainer(self, share: bool, like: Any = None, dtype: torch.dtype | None = None) -> LocalTrainer:
        base = sharing_copy(self.model).to(dtype or self.model.dtype)
        in_memory = type("InMemory", (LocalTrainer,), {"_load": lambda *_, **__: base})
        settings = ModelConfig(lora_rank=RANK), TrainingConfig(share_prefixes=share)
        trainer = in_memory(Weights(self.family, self.family, None, ""), *settings, 0, notice=self.notice)
        for name, parameter in trained(trainer.model).items():
            if like is not None:
                parameter.data.copy_(trained(like.model)[name])
            elif "lora_B" in name:  # At zero, A would have no gradient.
                parameter.data.normal_(std=0.002)
        return trainer


def trained(model: Any) -> dict[str, torch.Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def gradient(trainer: LocalTrainer, rows: list[Sample]) -> torch.Tensor:
    trainer.model.zero_grad()
    our_step(trainer, rows)()
    return torch.cat([parameter.grad.flatten() for parameter in trained(trainer.model).values()])


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def seconds(works: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Medians, taken in turns since a machine's speed drifts. Each work reads its result, which waits for the GPU."""
    times = defaultdict(list)
    for name, work in [*works.items()] * repeats:
        dismiss_workers()  # As the trainer does, before the sampler's thread takes over.
        start = time.perf_counter()
        work()
        times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken) for name, taken in times.items()}


def check_gradients(trial: Trial, tree: LocalTrainer, flat: LocalTrainer) -> None:
    """In bfloat16 both are rounded, so the tree must be about as near to float32 as separate rows are."""
    window = getattr(trial.model.config, "sliding_window", None) or 0
    rows = trial.episode(4, max(1, window // 128))
    prompt, opening = trial.tokens(70), trial.tokens(1)
    rows += [row(prompt, opening * (at % 2) + trial.tokens(10 + 9 * at)) for at in range(4)]
    ours, plain = gradient(tree, rows), gradient(flat, rows)
    if trial.model.dtype == torch.float32:
        trial.say(f"gradient: tree against rows {distance(ours, plain):.1e}", distance(ours, plain) < 1e-4)
        return
    exact = gradient(trial.trainer(False, tree, torch.float32), rows)
    errors = distance(ours, exact), distance(plain, exact)
    text = f"gradient against float32: tree {errors[0]:.3f}, rows {errors[1]:.3f}"
    trial.say(f"{text}; tree against rows {distance(ours, plain):.3f}", errors[0] < 1.5 * errors[1] < 0.5)


def trl_trainer(trial: Trial, like: LocalTrainer, folder: str) -> Any:
    """With the same LoRA, precision and gradient checkpointing."""
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, unk_token="a"))
    options = {"bf16": ON_GPU, "activation_checkpointing": ON_GPU, "router_aux_loss_coef": 0.0}
    trainer = SFTTrainer(
        base := sharing_copy(trial.model),
        SFTConfig(folder, max_length=None, report_to="none", **options),
        train_dataset=Dataset.from_dict({"input_ids": [trial.tokens(8)]}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="c", pad_token="a"),
        peft_config=copy.deepcopy(like.model.active_peft_config),
    )
    trainer.model.load_state_dict(trained(like.model), strict=False)
    if ON_GPU:  # As `train` does before its first step.
        base.activation_checkpointing_enable()
    trainer.model = trainer.accelerator.prepare_model(trainer.model)
    return trainer


def training(trial: Trial) -> None:
    tree = trial.trainer(share=True)
    flat = trial.trainer(share=False, like=tree)
    check_gradients(trial, tree, flat)
    rows = trial.episode(trial.size.turns, trial.size.token_scale)
    total = sum(len(sample.ids) for sample in rows)
    limit = total / (len(rows[-1].ids) + sum(sample.trained_tokens for sample in rows[:-1]))
    with tempfile.TemporaryDirectory() as folder:
        trl = trl_trainer(trial, tree, folder)
        steps = {"tree": our_step(tree, rows), "rows": our_step(flat, rows), "TRL": trl_step(trl, rows, 1, False)}
        losses = [step() for step in steps.values()]  # Also compiles and tunes the kernels for these lengths.
        times = seconds(steps, trial.size.repeats)
    over_rows, over_trl = (times[name] / times["tree"] for name in ("rows", "TRL"))
    trial.say(
        f"episode of {total:,} tokens: tree {times['tree']:.2f} s; {over_rows:.1f}x rows "
        f"({over_rows / limit:.0%} of {limit:.1f}x), {over_trl:.1f}x TRL; losses {[round(x, 4) for x in losses]}",
        max(losses) - min(losses) < (2e-3 if ON_GPU else 1e-5) * losses[0],
    )
    # A narrow model needs a longer step, or the few tokens that change experts move its loss more than the step does.
    tree.optim_step(1e-4 * 4096 / (trial.size.width or 4096))
    after = steps["tree"]()
    trial.say(f"an optimiser step takes the loss from {losses[0]:.4f} to {after:.4f}", after < losses[0])


def memory(trial: Trial) -> None:
    """Of one long row, beside the dry run's estimate. Then again with its checkpoints in host memory."""
    if not ON_GPU:
        return
    trainer, length = trial.trainer(share=True), 32_768
    rows, card = [row(trial.tokens(length - 2048), trial.tokens(2048))], torch.cuda.mem_get_info()[1]
    planned = Training(Shape.of(trial.model.config), "cuda", card, 2, length, RANK, True, length)

    def measured() -> tuple[int, torch.Tensor]:
        torch.cuda.reset_peak_memory_stats()
        found = gradient(trainer, rows)
        return torch.cuda.max_memory_allocated(), found

    (peak, expected), estimate = measured(), planned.weights() + planned.activations()
    text = f"memory for {length:,} tokens: {peak / 2**30:.1f} GiB, estimated {estimate / 2**30:.1f}"
    # For linear attention the estimate is that of the reference kernel, which keeps more than the GPU's.
    is_bound = "linear_attention" in (getattr(trial.model.config, "layer_types", None) or ())
    trial.say(text, estimate > 0.75 * peak and (is_bound or estimate < 1.25 * peak))
    with patch.object(scorer, "OFFLOAD_SHARE", 0), patch.object(trainer._scorer, "_notice"):
        lower, found = measured()
    text = f"offloaded: {lower / 2**30:.1f} GiB, gradient off by {distance(found, expected):.1e}"
    trial.say(text, lower < peak and distance(found, expected) < 0.05)


def episodes(trial: Trial, complete: Callable[..., list[list[int]]]) -> None:
    """Two tasks, four attempts at each, eight turns."""
    scale = trial.size.token_scale
    histories = [task for task in (trial.tokens(120 * scale), trial.tokens(120 * scale)) for _ in range(4)]
    for _ in range(min(8, trial.size.turns)):
        replies = complete(histories, 10, 1.0)
        histories = [old + new + trial.tokens(24 * scale) for old, new in zip(histories, replies, strict=True)]


@torch.no_grad()
def check_logprobs(trial: Trial, sampler: Sampler) -> None:
    """Over two turns, the second from the first's cache, against the model's own forward pass."""
    window = getattr(trial.model.config, "sliding_window", None) or 0
    prompts, found, asked = [trial.tokens(window + 40)] * 2 + [trial.tokens(9)], [], []
    for _ in range(2):
        requests = [SampleRequest(prompt, 12, frozenset(), seed=seed) for seed, prompt in enumerate(prompts)]
        replies = [future.result() for future in [sampler.submit(request) for request in requests]]
        found += [logprob for reply in replies for logprob in reply.logprobs]
        asked += [prompt + reply.ids for prompt, reply in zip(prompts, replies, strict=True)]
        prompts = [ids + trial.tokens(7) for ids in asked[-3:]]

    def forced(model: Any) -> torch.Tensor:
        rows = [torch.tensor([ids], device=model.device) for ids in asked]
        logits = [model(input_ids=ids[:, :-1], logits_to_keep=12).logits[0].float() for ids in rows]
        return torch.cat(
            [x.log_softmax(-1)[range(12), ids[0, -12:]] for x, ids in zip(logits, rows, strict=True)]
        ).cpu()

    exact = forced(sharing_copy(trial.model).float())
    ours, own = (float((some - exact).abs().mean()) for some in (torch.tensor(found), forced(trial.model)))
    trial.say(f"log-probabilities against float32: sampler {ours:.1e}, forward pass {own:.1e}", ours < 2 * own + 1e-4)


def sampling(trial: Trial) -> None:
    trial.model.generation_config = GenerationConfig()
    with contextlib.closing(Sampler(trial.model, trial.notice)) as sampler:
        check_logprobs(trial, sampler)
        engines = {"ours": partial(with_sampler, sampler), "theirs": partial(with_generate, trial.model)}
        works = {name: partial(episodes, trial, engine) for name, engine in engines.items()}
        for work in works.values() if ON_GPU else ():
            work()  # Compiles and tunes the kernels. The prompts are new each time, so nothing stays cached.
        ours, theirs = seconds(works, trial.size.repeats).values()
    trial.say(f"sampling 8 episodes: {ours:.2f} s; {theirs / ours:.1f}x generate")


def main() -> int:
    parts = {"training": training, "memory": memory, "sampling": sampling}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="full" if ON_GPU else "small")
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=[*FAMILIES])
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    disable_progress_bars()
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
    name = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{name}, torch {torch.__version__}, {dtype}, {arguments.size} models, LoRA rank {RANK}")
    failures, start = [], time.perf_counter()
    for family in arguments.only:
        random.seed(0)
        size = SIZES[arguments.size]
        trial = Trial(family, size, random_model(family, size, device, dtype), failures)
        for part in arguments.parts:
            try:
                parts[part](trial)
            except Exception as error:  # The other families are still worth their figures.
                traceback.print_exc()
                trial.say(f"{part} raised {type(error).__name__}", passed=False)
            gc.collect()
            torch.cuda.empty_cache()
        del trial
    print(f"{len(failures)} failed, in {time.perf_counter() - start:.0f} s", *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
