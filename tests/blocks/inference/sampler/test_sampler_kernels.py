import functools
import math

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from blocks.inference.sampler import kernels
from blocks.inference.sampler.attention import best_attention
from blocks.inference.sampler.lanes import Lane, extend_prefixes
from blocks.inference.sampler.products import packed_product
from blocks.inference.sampler.step import NO_SINK, NO_WINDOW, Scoring, Step
from tests.support.sampling import logprob_error, model_of, request, sample, tokens


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "has_bias"), [(1, True), (64, False), (100, True)])
def test_a_packed_product_is_the_linear_layers(arithmetic, stored_as, outputs, has_bias):
    weight, bias = torch.randn(41, outputs).T.to(stored_as).float(), torch.randn(outputs) if has_bias else None
    product = packed_product(weight, bias)
    for count in (*range(1, 15), 300):
        rows = torch.randn(41, count).T
        torch.testing.assert_close(product(rows), torch.nn.functional.linear(rows, weight, bias), atol=2e-5, rtol=0)


@pytest.mark.parametrize("last_bit", [0, 2**-23])
def test_packing_loses_no_bit_of_any_weight(compiled, last_bit):
    weight = torch.randn(70, 33).bfloat16().float()
    weight[-1, -1] = 1 + last_bit
    assert torch.equal(packed_product(weight, None)(torch.eye(33)), weight.T)


@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
def test_a_routed_product_gives_each_row_its_experts_weight(compiled, stored_as):
    weight, bias, rows = torch.randn(4, 41, 50).mT.to(stored_as).float(), torch.randn(4, 50), torch.randn(9, 41)
    product, experts = packed_product(weight, bias), torch.tensor([0, 2, 2, 2, 2, 2, 2, 2, 3])
    torch.testing.assert_close(product(rows, experts), (weight[experts] @ rows[..., None])[..., 0] + bias[experts])
    with pytest.raises(IndexError):
        product(rows, experts + 1)


def test_a_product_refuses_rows_that_it_would_misread(compiled):
    product = packed_product(torch.ones(8, 8), None)
    for rows in (torch.ones(2, 7), torch.ones(2, 8).bfloat16()):
        with pytest.raises(ValueError, match="8 float32 inputs"):
            product(rows)


def test_norm_and_gate_are_torchs_over_the_whole_range(compiled):
    rows, gains = torch.randn(9, 64) * torch.logspace(-4, 4, 9)[:, None], torch.randn(64)
    rows[0], rows[1, 0] = 0, math.nan
    close = {"atol": 1e-30, "rtol": 1e-6, "equal_nan": True}
    torch.testing.assert_close(compiled.normalised(rows, gains, 1e-5), rms_norm(rows, [64], gains, 1e-5), **close)
    torch.testing.assert_close(compiled.gated(rows), silu(rows[:, :32]) * rows[:, 32:], **close)


@pytest.mark.parametrize("group", [1, 3, 8])
@pytest.mark.parametrize(
    ("spread", "window", "cap", "sinks"),
    [(1, NO_WINDOW, 0, False), (20, NO_WINDOW, 0, False), (1, 37, 0, False), (1, 5, 0, True), (20, 70, 9, True)],
    ids=["even", "peaked", "window", "sinks", "cap"],
)
def test_attention_is_the_plain_formulas_whatever_else_the_memory_holds(arithmetic, group, spread, window, cap, sinks):
    """The lanes begin alike, and grow by pieces that end inside blocks."""
    heads, size, common = 2, 32, 71
    sinks = 2 + torch.randn(group * heads) if sinks else torch.full([group * heads], NO_SINK)
    scorings, memory = [Scoring(size**-0.5, window, cap, sinks)], torch.zeros(1, 2, heads, 2 * 160, size)
    attention = best_attention(memory, scorings, pytest.fail)
    memory.fill_(math.nan if kernels.kernels_for(memory) else 99)
    ids = [[*tokens(common), n, *tokens(80, seed=n)] for n in (1, 2)]
    projected = torch.randn(2, len(ids[0]), (group + 2) * heads, size)
    projected[:, :, : group * heads] *= spread
    projected[1, :common] = projected[0, :common]
    queries, keys, values = projected.double().transpose(1, 2).split([group * heads, heads, heads], dim=1)
    scores = size**-0.5 * queries @ keys.repeat_interleave(group, dim=1).mT
    seen = torch.ones_like(scores).tril().triu(1 - min(window, 999))
    weights = (cap * (scores / cap).tanh() if cap else scores).exp() * seen
    weights /= weights.sum(dim=-1, keepdim=True) + sinks.double().exp()[:, None, None]
    expected = (weights @ values.repeat_interleave(group, dim=1)).transpose(1, 2).flatten(2)
    lanes = [Lane(0, 160, None), Lane(160, 160, None)]
    for length in (1, 45, 75, 76, 152):
        step, owners, named = Step(), [], [[], []]
        for owner, lane in enumerate(lanes):
            extend_prefixes(named[owner], ids[owner][:length], None)
            step.feed(lane, ids[owner], named[owner], length, length)
            owners += [owner] * (len(step.ids) - len(owners))
        found = attention(step, memory, scorings)(projected[owners, step.positions])
        torch.testing.assert_close(found, expected[owners, step.positions].float(), atol=3e-6 * spread, rtol=0)
        lanes[0].prefixes, lanes[1].prefixes = named
    assert (step.tiles[-1].twin_start, step.tiles[-1].shared) == (0, common)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_sampler_says_so_and_is_exact(start, fast_paths, monkeypatch, caplog, compiler):
    if kernels.kernels_for(torch.ones(1)) is None:
        pytest.skip("this machine has no use for a compiler")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(kernels, "_for_this_machine", functools.cache(kernels._for_this_machine.__wrapped__))
    sampler, asked = start(model_of("llama")), request(tokens(40))
    assert logprob_error(model_of("llama"), asked, sample(sampler, asked)[0]) < 1e-4
    assert (len(fast_paths), caplog.text.count("Install gcc")) == (1, 1)
