from collections import Counter

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from blocks.inference.sampler.choice import choose_tokens
from tests.support.sampling import model_of, plain_logprobs, request, sample, tokens


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(1, 1, 0), (0.5, 1, 0), (1, 0.3, 0), (2, 0.9, 0), (1, 1, 5), (0.8, 0.7, 20)]
)
def test_evenly_spaced_draws_give_the_distribution_that_transformers_samples(temperature, top_p, top_k):
    logits, count = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0)), 2000
    scores = TopKLogitsWarper(top_k or 700)(None, logits / temperature)
    expected = TopPLogitsWarper(top_p)(None, scores).softmax(dim=-1)[0]
    requests = [request([0], temperature=temperature, top_p=top_p, top_k=top_k)] * count
    chosen = choose_tokens(logits.repeat(count, 1), requests, [(n + 0.5) / count for n in range(count)])
    found = torch.tensor([token for token, _ in chosen]).bincount(minlength=700) / count
    assert (found - expected).abs().max() <= 1.01 / count
    assert not found[expected == 0].any()


@pytest.mark.parametrize("draw", [0.0, 0.5, 1 - 2**-53])
def test_no_draw_reaches_an_impossible_token(draw):
    logits = torch.full((1, 700), -torch.inf)
    logits[0, [300, 600]] = 1.0
    assert choose_tokens(logits, [request([0])], [draw])[0][0] in (300, 600)


def test_rows_with_different_cuts_choose_together_as_they_do_alone():
    logits = torch.randn(24, 3000, generator=torch.Generator().manual_seed(0))
    cuts = [(1, 0), (0.01, 0), (0.95, 0), (1, 3), (0.5, 200), (0.9, 5000)] * 4
    requests, draws = [request([0], top_p=p, top_k=k) for p, k in cuts], [n / 24 for n in range(24)]
    alone = [choose_tokens(logits[[n]], [requests[n]], [draws[n]])[0] for n in range(24)]
    assert choose_tokens(logits, requests, draws) == alone


def test_a_top_p_of_zero_keeps_the_likeliest_token():
    assert choose_tokens(torch.tensor([[0.0, 0.2, 0.1]]), [request([0], top_p=0)], [0.99])[0][0] == 1


def test_samples_over_seeds_follow_the_model(start):
    model, prompt, count = model_of("llama"), tokens(5), 2000
    samples = sample(start(model), *(request(prompt, 1, temperature=0.5, seed=seed) for seed in range(count)))
    seen, expected = Counter(one.ids[0] for one in samples), plain_logprobs(model, prompt, 0.5)[-1].exp()
    for share, token in zip(*(part.tolist() for part in expected.topk(10)), strict=True):
        assert abs(seen[token] - count * share) < 4 * (count * share * (1 - share)) ** 0.5
