import copy
import random

import pytest
import torch

from blocks.inference.sampler import continuous
from tests.support.sampling import logprob_error, model_of, request, sample, save_adapter, tokens

EVERY = ["llama", "qwen3", "gpt2", "mistral", "lfm2"]
pytestmark = pytest.mark.filterwarnings("error::FutureWarning")
on_known_kernels = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX2", reason="established for the libraries' AVX2 kernels only"
)


def mixed_requests(**settings):
    """Shared prefixes, repeats, a one-token prompt, and lengths on both sides of a block's edge."""
    prompts = [tokens(n) for n in (1, 9, 63, 64, 65, 65)] + [tokens(20) + tokens(n, seed=n) for n in (3, 40, 130)]
    return [request(prompt, 4 + seed, seed=seed, **settings) for seed, prompt in enumerate(prompts)]


@pytest.mark.parametrize("family", EVERY)
def test_greedy_output_is_that_of_generate(start, caplog, family):
    model, requests = model_of(family), mixed_requests(temperature=0)
    sampler = start(model)
    for asked, sampled in zip(requests, sample(sampler, *requests), strict=True):
        ids = torch.tensor([asked.prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=asked.max_tokens)
        assert asked.prompt + sampled.ids == expected[0].tolist()
    assert "slowly" not in caplog.text


@pytest.mark.parametrize("family", EVERY)
def test_logprobs_are_the_plain_forward_passes_at_the_requests_temperature(start, family):
    requests = [*mixed_requests(temperature=0.7, top_p=0.8), request(tokens(600), temperature=0)]
    for asked, sampled in zip(requests, sample(start(model_of(family)), *requests), strict=True):
        assert logprob_error(model_of(family), asked, sampled) < 1e-4


@pytest.mark.parametrize("family", EVERY)
def test_a_seed_gives_the_same_sample_alone_and_in_a_batch(start, family):
    requests = mixed_requests()
    together, sampler = sample(start(model_of(family)), *requests), start(model_of(family))
    alone = [sample(sampler, asked)[0] for asked in requests[::-1]][::-1]
    assert [one.ids for one in alone] == [one.ids for one in together]
    assert together[4].ids != together[5].ids[: len(together[4].ids)]
    for first, second in zip(alone, together, strict=True):
        assert first.logprobs == pytest.approx(second.logprobs, abs=1e-4)


@on_known_kernels
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_batching_and_caching_change_no_bit(start, arithmetic, tmp_path, family):
    model = model_of(family)
    adapter, _ = save_adapter(model, tmp_path)
    requests = [*mixed_requests(), *mixed_requests(adapter=adapter)]
    warm, cold = start(model), start(model)
    first = sample(warm, *requests)
    turns = [request(a.prompt + s.ids + tokens(2), adapter=a.adapter) for a, s in zip(requests, first, strict=True)]
    assert [sample(cold, turn)[0] for turn in turns] == sample(warm, *turns)
    assert [sample(cold, asked)[0] for asked in requests] == first


def test_a_shared_prefix_is_computed_once(start, computed):
    sampler, system = start(model_of("llama")), tokens(600)
    requests = [request([*system, n, *tokens(9)], 1, seed=seed) for n in range(4) for seed in range(8)]
    sample(sampler, *requests)
    assert sum(computed) == 600 + 4 * 10


def test_a_later_turn_computes_only_what_is_new(start, computed):
    sampler, history = start(model_of("llama")), tokens(50)
    for turn in range(5):
        asked = request(history + tokens(20, seed=turn), 10)
        (sampled,) = sample(sampler, asked)
        history = asked.prompt + sampled.ids
        assert logprob_error(model_of("llama"), asked, sampled) < 1e-4
    assert sum(computed) == len(history) - 1


def test_a_row_stops_at_its_stop_token_and_costs_nothing_after(start, computed):
    (free,) = sample(start(model_of("llama")), request(tokens(5), 20))
    computed.clear()
    sampler, end = start(model_of("llama")), free.ids.index(free.ids[3]) + 1
    stopped, other = sample(sampler, request(tokens(5), 20, [free.ids[3]]), request(tokens(5, seed=1), 20))
    assert (stopped.ids, stopped.stopped, other.stopped) == (free.ids[:end], True, False)
    assert sum(computed) == (4 + end) + (4 + 20)


@pytest.mark.parametrize("seed", range(3))
def test_rows_stay_exact_through_evictions_moves_and_prompts_beyond_the_budget(
    start, arithmetic, fast_paths, monkeypatch, seed
):
    model, draw = model_of("llama"), random.Random(seed)
    monkeypatch.setattr(continuous, "CPU_CACHE_BYTES", 512 * 512)  # 512 tokens of this model
    monkeypatch.setattr(continuous, "RESERVED_TOKENS", 3)
    monkeypatch.setattr(continuous, "STEP_TOKENS", 50)
    sampler, seen = start(model), [tokens(100)]
    for wave in range(4):
        prompts = [draw.choice(seen)[: draw.randint(1, 200)] + tokens(draw.randint(0, 70), wave) for _ in range(8)]
        prompts.insert(3, tokens(570 if wave == 1 else 62))
        requests = [request(prompt, draw.randint(1, 15), seed=n) for n, prompt in enumerate(prompts)]
        for asked, sampled in zip(requests, sample(sampler, *requests), strict=True):
            assert len(sampled.ids) == asked.max_tokens
            assert logprob_error(model, asked, sampled) < 1e-4
            seen.append(asked.prompt + sampled.ids)
    assert fast_paths[0]._lanes.memory.nbytes == 512 * 512


def test_bfloat16_takes_the_fast_path(start, fast_paths, tmp_path):
    model = copy.deepcopy(model_of("llama")).to(torch.bfloat16)
    adapter, adapted = save_adapter(model, tmp_path)
    sampler, asked = start(model), request(tokens(70), adapter=adapter)
    assert logprob_error(adapted, asked, sample(sampler, asked)[0]) < 0.2
    assert fast_paths


@on_known_kernels
def test_two_threads_sharing_a_few_rows_change_no_bit(start, arithmetic, tmp_path):
    config = copy.deepcopy(model_of("llama").config)
    config.hidden_size, config.num_hidden_layers = 576, 1  # Wide enough for the products to be split.
    model = type(model_of("llama"))(config)
    adapter, _ = save_adapter(model, tmp_path, r=32)
    requests = [request(tokens(1, seed=n), 2, adapter=adapter) for n in range(11)]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        batches = [sample(start(model), *requests[:count]) for count in (1, 5, 7, 11)]
    finally:
        torch.set_num_threads(threads)
    assert all(batch == batches[-1][: len(batch)] for batch in batches)
