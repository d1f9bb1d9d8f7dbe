"""Holds a way of sampling against the model's plain forward pass, one layer at a time.

Each layer is given the plain pass's input. Rounding then cannot grow with depth, to hide a fault or pass for one.
"""

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer


class Unsupported(Exception):
    """This way of sampling would not be exact for this model."""


def reason(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


class SelfCheck:
    def __init__(self, model: Any) -> None:
        # In half precision, rounding sends some tokens to other experts. A fault moves nearly all tokens of its stage.
        count, self._quantile, self._tolerance = (2, 1.0, 1e-4) if _in_full_precision(model) else (12, 0.25, 5e-2)
        self.stages = [("a prompt", count + 3), ("a later piece of a prompt", 2 * count + 3)]
        self.stages += [("decoding", 2 * count + 4 + step) for step in range(count)]
        """What each forward pass tests, and the length that it brings the sequences to."""
        vocabulary, self.length = len(model.get_input_embeddings().weight), self.stages[-1][1]
        ids = torch.randint(vocabulary, (2, self.length), generator=torch.Generator().manual_seed(0))
        ids[1, :3] = ids[0, :3]
        self.sequences: list[list[int]] = ids.tolist()
        self._layers = [
            name for name, module in model.named_modules() if isinstance(module, GradientCheckpointingLayer)
        ]
        self._expected: list[torch.Tensor] = []
        self._errors: dict[tuple[str, int], list[torch.Tensor]] = defaultdict(list)
        with self._watching(model, lambda states: self._expected.append(states.flatten(0, 1).clone())):
            self._logits = model(input_ids=ids.to(model.device), use_cache=False).logits.flatten(0, 1)

    def compare(
        self, model: Any, stage: str, places: list[int], wanted: list[int], forward: Callable[[], torch.Tensor]
    ) -> None:
        """`forward` computes the tokens at `places` of the two sequences end to end, -1 for filler, and some logits."""
        rows, known = [row for row, place in enumerate(places) if place >= 0], [p for p in places if p >= 0]
        depths = iter(range(len(self._expected)))

        def correct(states: torch.Tensor) -> None:
            depth = next(depths)
            states, expected = states.view(len(places), -1), self._expected[depth][known]
            added = expected - self._expected[depth - 1][known] if depth else expected
            # Against what the layer adds, which may be small beside the residual stream, and that stream's rounding.
            self._errors[stage, depth].append(_norm(states[rows] - expected) / (_norm(added) + _norm(expected) / 8))
            states[rows] = expected

        with self._watching(model, correct):
            logits, expected = forward(), self._logits[wanted]
        self._errors[stage, -1].append(_norm(logits - expected) / _norm(expected))

    def conclude(self) -> None:
        for (stage, depth), errors in self._errors.items():
            error = float(torch.cat(errors).quantile(self._quantile))
            if not error <= self._tolerance:
                what = "its logits" if depth < 0 else f"layer {depth}"
                raise Unsupported(f"a self-check found {what} off by {error:.1e} in {stage}")

    @contextlib.contextmanager
    def _watching(self, model: Any, watch: Callable[[torch.Tensor], None]) -> Iterator[None]:
        thread = threading.get_ident()

        def hook(_: Any, __: Any, output: Any) -> None:
            states = output[0] if isinstance(output, tuple) else output
            if threading.get_ident() == thread and states.dim() == 3:
                watch(states)

        with contextlib.ExitStack() as hooks:
            for name in self._layers:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
            yield


def _in_full_precision(model: Any) -> bool:
    """On a GPU, float32 products may be taken in TF32: by a setting, or by the Triton kernels of recurrent layers."""
    if model.dtype != torch.float32 or model.device.type != "cuda":
        return model.dtype == torch.float32
    recurrent = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    in_triton = recurrent and any(package in sys.modules for package in ("fla", "mamba_ssm"))
    return not in_triton and torch.backends.cuda.matmul.fp32_precision != "tf32"


def _norm(rows: torch.Tensor) -> torch.Tensor:
    return rows.float().norm(dim=-1)
