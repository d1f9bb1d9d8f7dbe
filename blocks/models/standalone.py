"""Makes a checkpoint's folder behave in plain transformers as it does here, and checks that it does."""

import gc
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from blocks.models import loading
from blocks.models.adapters import attach, merge
from blocks.models.generation import stop_ids_of, write_generation_config
from blocks.models.layout import give_hub_names, save_whole
from blocks.models.weights import LOADING, Weights, generation_config, update_checksums
from rollflow.errors import Missing, Outage, StageFailed
from rollflow.messages import normalize
from rollflow.rendering import Renderer, Unrenderable
from rollflow.rendering.probe import TOOLS

_CHAT = [
    {"role": "system", "content": "Answer in one line."},
    {"role": "user", "content": "What is 12.5% of 80, in café prices?"},
    {"role": "assistant", "content": "It's 10."},
    {"role": "user", "content": "And of 3,200?\n\n    Thanks!"},
]
# The relative difference in logits that is taken for rounding.
_TOLERANCE = {"torch.float32": 1e-3, "torch.bfloat16": 0.1}


def make_standalone(folder: Path, weights: Weights, renderer: Renderer, template: Any) -> None:
    """`folder` has its tokenizer already. `weights` are those that it holds, or was trained from.

    `template` is the chat template that the saved one was made from, if there was one.
    """
    write_generation_config(folder, generation_config(weights), renderer.stop_ids)
    with LOADING:
        from transformers import AutoTokenizer, GenerationConfig

        tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        config = GenerationConfig.from_pretrained(folder)
    if stop_ids_of(config.to_dict()) != renderer.stop_ids:
        raise _unfaithful(weights, "it would stop at other tokens", "Install the transformers that Rollflow pins.")
    for messages, tools, expected in _prompts(renderer) if template and renderer.has_template else ():
        try:
            found = tokenizer.apply_chat_template(messages, tools or None, add_generation_prompt=True)["input_ids"]
        except Exception as error:  # A template is a program, and may fail in any way.
            found = error
        if found != expected:
            shown = repr(found) if isinstance(found, Exception) else f"other tokens, {tokenizer.decode(found)[:200]!r}"
            raise _unfaithful(
                weights,
                f"its saved tokenizer and chat template turn a test prompt into {shown}",
                "Train it with another model.tokenizer_model or model.chat_template.",
            )


def make_copy_standalone(folder: Path, weights: Weights) -> None:
    """For a copy of the checkpoint that `weights` stand for. Release 1 left the base's stop tokens in force."""
    with suppress(Missing, Outage):  # An adapter can be copied where its base is not.
        give_hub_names(folder, weights)
    make_standalone(folder, weights, weights.load_renderer(), weights.chat_template)
    update_checksums(folder, weights)


def save_merged(folder: Path, weights: Weights) -> None:
    """Reads back what it wrote, and holds its logits to the adapter's. One model is in memory at a time."""
    import torch

    renderer = weights.load_renderer()
    ids = [*max((prompt for _, tools, prompt in _prompts(renderer) if not tools), key=len), *renderer.turn_end_ids]
    ids = ids[: loading.context_length(weights)]
    adapted = attach(loading.load_own_model(weights), str(weights.adapter)).eval()
    expected = _logits(adapted, ids)
    save_whole(merge(adapted), weights, folder)
    del adapted
    gc.collect()
    torch.cuda.empty_cache()
    model = loading.load_own_model(Weights(weights.label, str(folder), None, "", dtype=weights.dtype))
    difference = float((_logits(model, ids) - expected).norm() / expected.norm())
    if not difference <= _TOLERANCE[str(model.dtype)]:
        raise _unfaithful(
            weights,
            f"once merged, its logits differ from the adapter's by {difference:.1%}",
            "Export the adapter, without --merged.",
        )
    make_standalone(folder, weights, renderer, weights.chat_template)


def _logits(model: Any, ids: list[int]) -> Any:
    """Centred, since a shift of all of a position's logits changes nothing and would hide a difference."""
    import torch

    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0].float().cpu()
    return logits - logits.mean(dim=-1, keepdim=True)


def _prompts(renderer: Renderer) -> Iterator[tuple[list[Any], list[Any], list[int]]]:
    """Messages, tools and their tokens, for each kind of prompt that the model's format can hold."""
    for messages, tools in ((_CHAT[1:2], []), (_CHAT, []), (_CHAT[1:2], TOOLS)):
        with suppress(Unrenderable):
            yield messages, tools, renderer.prompt([normalize(message) for message in messages], tools)


def _unfaithful(weights: Weights, how: str, remedy: str) -> StageFailed:
    return StageFailed(
        f"Outside Rollflow, the folder for {weights.label} would not behave as it does here, so it was not written: "
        f"{how}. {remedy}"
    )
