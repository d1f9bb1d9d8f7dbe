"""Recurrent, convolutional and linear-attention layers over a forest.

A layer's own forward pass runs on one segment of a path at a time, from the state that the segment above it left.
"""

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from blocks.backends.local.tree.forest import Forest

GRID = {"cpu": 32, "cuda": 64}
"""States are kept only at multiples of this depth. A branch repeats the few tokens from there to its fork, which
spares a call for every fork, and no call has one token: kernels take that for decoding, which has no gradient."""
# The backward pass of transformers' reference kernels takes memory that is quadratic in a call's length.
_LONGEST_REFERENCE_CALL = 512

State = dict[tuple[str, int], Tensor]


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """The layers that carry a state from token to token. All begin with a short convolution."""
    convolving = (m for m in model.modules() if any(isinstance(child, nn.Conv1d) for child in m.children()))
    return [module for module in convolving if "cache" in inspect.signature(module.forward).parameters]


def missing_kernels(mixers: list[nn.Module], device: torch.device) -> str | None:
    if not _suit_fla(mixers, device) or find_spec("fla"):
        return None
    return "Linear attention runs on transformers' slow reference kernel. Run: pip install 'rollflow[gpu]'"


def _suit_fla(mixers: list[nn.Module], device: torch.device) -> bool:
    """Whether transformers takes their kernels from flash-linear-attention, where that is installed."""
    names = (name for mixer in mixers[:1] for name in vars(sys.modules[type(mixer).__module__]))
    return device.type == "cuda" and any("delta_rule" in name for name in names)


@dataclass(frozen=True)
class _Call:
    """Segments that run as one batch. Each is named by its last node."""

    ends: list[int]
    origins: list[int]
    """The segments above them. None for segments that begin a row."""
    width: int


@contextmanager
def along_segments(mixers: list[nn.Module], forest: Forest, device: torch.device) -> Iterator[None]:
    if mixers:
        is_fused = _suit_fla(mixers, device) and find_spec("fla")
        plan = _plan(forest, GRID[device.type], len(forest.ids) if is_fused else _LONGEST_REFERENCE_CALL, device)
        for mixer in mixers:
            mixer.forward = partial(_forward, mixer.forward, *plan)
    try:
        yield
    finally:
        for mixer in mixers:
            del mixer.forward


def _plan(forest: Forest, grid: int, longest: int, device: torch.device) -> tuple[list[_Call], Tensor, Tensor]:
    """The calls in order, the node that each of their tokens reads, and the token that each node's output is."""
    by_leaf = {path[-1]: path for path in forest.paths}
    forks = [(by_leaf[chain.stop - 1], forest.depths[chain.start]) for chain in forest.chains]
    cuts = {path[depth // grid * grid - 1] for path, depth in forks if depth >= grid}
    cuts |= {node for path, _ in forks for node in path[longest - 1 : -1 : longest]}

    batches: dict[tuple[float, int, bool], dict[int, tuple[list[int], list[int]]]] = defaultdict(dict)
    for path, _ in forks:
        edges = [0, *(depth for depth in range(grid, len(path), grid) if path[depth - 1] in cuts), len(path)]
        for level, (start, stop) in enumerate(pairwise(edges)):
            # A leaf's final state is not used, so leaves of like length are padded to one batch, which runs last.
            kind = (math.inf, ((stop - start - 1) // grid).bit_length()) if stop == len(path) else (level, stop - start)
            batches[*kind, start > 0][path[stop - 1]] = path[max(0, start - 1) : start], path[start:stop]

    calls, read, outputs = [], [], [0] * len(forest.ids)
    for _, batch in sorted(batches.items()):
        width = max(2, *(len(nodes) for _, nodes in batch.values()))
        calls.append(_Call([*batch], [node for origin, _ in batch.values() for node in origin], width))
        for _, nodes in batch.values():
            for token, node in enumerate(nodes, len(read)):
                outputs[node] = token
            read += nodes + nodes[-1:] * (width - len(nodes))
    return calls, torch.tensor(read, device=device), torch.tensor(outputs, device=device)


def _forward(
    own: Callable[..., Tensor], calls: list[_Call], read: Tensor, outputs: Tensor, hidden_states: Tensor, **options: Any
) -> Tensor:
    options = {name: value for name, value in options.items() if name not in ("tree_layout", "attention_mask", "cache")}
    states: dict[int, State] = {}
    found = []
    inputs = hidden_states[0].index_select(0, read).split([len(call.ends) * call.width for call in calls])
    for call, tokens in zip(calls, inputs, strict=True):
        above = [states[origin] for origin in call.origins]
        cache = _Cache({name: torch.stack([state[name] for state in above]) for name in above[0]} if above else {})
        found.append(own(tokens.view(len(call.ends), call.width, -1), cache=cache, **options).flatten(0, 1))
        for end, *parts in zip(call.ends, *(part.unbind() for part in cache.left.values()), strict=True):
            states[end] = dict(zip(cache.left, parts, strict=True))
    return torch.cat(found).index_select(0, outputs)[None]


class _Cache:
    """Stands in for transformers' cache, which writes states in place and so would cut their gradients."""

    def __init__(self, given: State) -> None:
        self._given = given
        self.left: State = {}

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """Asked only for the one-token kernel."""

    def get_recurrent_states_to_keep(self, *_: Any, **__: Any) -> int:
        return 0

    def get_recurrent_state(self, _layer: int, state_idx: int = 0) -> Tensor | None:
        return self._given.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, _layer: int, state_idx: int = 0, **_: Any) -> Tensor:
        self.left["recurrent", state_idx] = state
        return state

    def update_conv_state(self, inputs: Tensor, _layer: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        if (past := self._given.get(("conv", state_idx))) is not None:
            inputs = torch.cat([past, inputs], dim=-1)
        self.left["conv", state_idx] = inputs[..., -conv_kernel_size:]
        return inputs
