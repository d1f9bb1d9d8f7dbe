"""Folding, cutting and the two attention masks, against their definitions."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_mask

from blocks.backends.local.tree import flex, tiles
from blocks.backends.local.tree.attention import Layout, _attend
from blocks.backends.local.tree.forest import flat_passes, fold, tree_passes

batches = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=12)


def prefixes(rows):
    return {tuple(row[: at + 1]) for row in rows for at in range(len(row))}


def ancestry(forest):
    """From the rows' paths alone."""
    sees = torch.zeros(len(forest.ids), len(forest.ids), dtype=torch.bool)
    for path in map(torch.tensor, forest.paths):
        sees[path[:, None], path] = torch.ones(len(path), len(path), dtype=torch.bool).tril()
    return sees


@given(batches)
def test_a_forest_has_each_prefix_once_and_attends_to_each_ancestor_once(rows):
    forest = fold(rows)
    assert len(forest.ids) == len(prefixes(rows))
    assert [[forest.ids[node] for node in path] for path in forest.paths] == rows
    assert [[forest.depths[node] for node in path] for path in forest.paths] == [list(range(len(r))) for r in rows]
    sees, nodes = ancestry(forest), torch.arange(len(forest.ids))
    assert torch.equal((nodes <= nodes[:, None]) & (nodes[:, None] < torch.tensor(forest.ends)), sees)
    visits = torch.zeros(sees.shape, dtype=torch.long)
    for chain in forest.chains:
        visits[chain, chain] += torch.ones_like(visits[chain, chain]).tril()
    for below, above in forest.branches:
        visits[below, above] += 1
    assert torch.equal(visits, sees.long())


@given(batches, st.integers(1, 30), st.none() | st.integers(1, 4))
def test_passes_hold_every_row_once_within_the_limits(rows, budget, max_rows):
    sizes = {tree_passes: lambda part: len(prefixes(part)), flat_passes: lambda part: len(part) * max(map(len, part))}
    for plan, size in sizes.items():
        passes = plan(rows, budget, max_rows)
        assert sorted(index for part in passes for index in part) == list(range(len(rows)))
        assert max(size([rows[index] for index in part]) for part in passes) <= max(budget, *map(len, rows))
        assert max(map(len, passes)) <= (max_rows or len(rows))


def test_cuts_fall_between_groups():
    rows = [[group] * 40 + [attempt] * 10 for attempt in range(8) for group in range(4)]
    passes = tree_passes(rows, 200, None)
    assert [{rows[index][0] for index in part} for part in passes] == [{3}, {2}, {1}, {0}]


def test_deep_branching_needs_no_recursion():
    assert len(fold([[0] * depth + [1] for depth in range(1200)]).ids) == 2399


@pytest.fixture(scope="module")
def long_forest():
    return fold([[0] * 400, [0] * 300 + [1] * 170, [0] * 140 + [2] * 150, [0] * 140 + [2] * 9 + [3] * 30, [4] * 131])


def seen_within(forest, window):
    depths = torch.tensor(forest.depths)
    return ancestry(forest) & (depths[:, None] - depths < (window or len(depths)))


@pytest.mark.parametrize("window", [None, 5, 260])
def test_the_flex_mask_skips_no_block_with_an_ancestor_and_unmasks_only_whole_ones(long_forest, window):
    mask, sees = flex.mask(long_forest, window, torch.device("cpu")), seen_within(long_forest, window)
    count = mask.kv_num_blocks.shape[-1]
    sees = torch.block_diag(sees, torch.eye(count * 128 - len(sees), dtype=torch.bool))
    assert torch.equal(create_mask(mask.mask_mod, 1, 1, *sees.shape, device="cpu")[0, 0], sees)
    cells = sees.view(count, 128, count, 128).sum((1, 3))
    assert (cells == 0).tril().any() and (window == 5 or (cells == 128**2).any())
    for query in range(count):
        masked = mask.kv_indices[0, 0, query, : mask.kv_num_blocks[0, 0, query]].tolist()
        full = mask.full_kv_indices[0, 0, query, : mask.full_kv_num_blocks[0, 0, query]].tolist()
        needed = [key for key in range(count) if 0 < cells[query, key] < 128**2]
        assert full == [key for key in range(count) if cells[query, key] == 128**2]
        # A window is judged by each block's extreme depths, which may list a block in vain.
        assert set(masked) >= set(needed) and not set(masked) & set(full) if window else masked == needed


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("window", "cap", "has_sinks", "value_width"),
    [
        (None, None, False, 16),
        (150, None, True, 16),
        (3, 1.5, True, 16),
        (None, 1.5, False, 16),
        (None, None, False, 8),
    ],
)
def test_both_kernels_equal_attention_under_a_dense_mask(long_forest, monkeypatch, window, cap, has_sinks, value_width):
    torch.manual_seed(0)
    shapes = ((4, 16), (2, 16), (2, value_width))
    query, key, value = heads = [torch.randn(1, h, len(long_forest.ids), w, requires_grad=True) for h, w in shapes]
    sinks = torch.randn(4, requires_grad=True) if has_sinks else None
    scores = query @ key.repeat_interleave(2, 1).mT * 0.3
    scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~seen_within(long_forest, window), -torch.inf)
    extra = (sinks if has_sinks else torch.full([4], -torch.inf))[None, :, None, None].expand(*scores.shape[:3], 1)
    dense = torch.cat([scores, extra], -1).softmax(-1)[..., :-1] @ value.repeat_interleave(2, 1)

    options = {"scaling": 0.3, "sliding_window": window, "softcap": cap, "s_aux": sinks}
    tiled = _attend(None, *heads, None, tree_layout=Layout(long_forest), **options)[0].transpose(1, 2)
    torch.testing.assert_close(tiled, dense)
    direction, inputs = torch.randn_like(dense), [*heads, sinks] if has_sinks else heads
    gradients = [torch.autograd.grad(output, inputs, direction) for output in (tiled, dense)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    # On a CPU, FlexAttention has no backward pass, and gives the log-sum-exp only uncompiled.
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(flex, "_kernel", flex._kernel.__wrapped__)
    with torch.no_grad():
        mask = flex.mask(long_forest, window, torch.device("cpu"))
        torch.testing.assert_close(flex.attend(*(part.detach() for part in heads), mask, 0.3, cap, sinks), dense)


def test_the_gpus_kernel_compiles_once_for_all_lengths_and_has_the_right_gradient(long_forest, monkeypatch):
    """As far as a CPU can take it: traced as for a GPU, and then run without generating code."""
    graphs = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=graphs))
    monkeypatch.setattr(flex, "_kernel", flex._kernel.__wrapped__)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    torch.manual_seed(0)
    for forest, window in ((fold([[0, 1], [0, 2]]), None), (long_forest, 150)):
        inputs = [torch.randn(1, len(forest.ids), h, 16).transpose(1, 2).requires_grad_() for h in (4, 2, 2)]
        sinks, direction = torch.randn(4, requires_grad=True), torch.randn(inputs[0].shape)
        outputs = [k.attend(*inputs, k.mask(forest, window, sinks.device), 0.3, 1.5, sinks) for k in (flex, tiles)]
        gradients = [torch.autograd.grad(output, [*inputs, sinks], direction) for output in outputs]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert graphs.frame_count == 1
