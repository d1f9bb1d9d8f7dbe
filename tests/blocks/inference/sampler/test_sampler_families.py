"""Windows, sinks, caps, experts and recurrent layers on the fast path."""

import random

import pytest
import torch

from blocks.inference.sampler import continuous, states
from tests.support.families import FAMILIES
from tests.support.sampling import logprob_error, model_of, request, sample, save_adapter, tokens


def text_projections(model):
    linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    return [name for name in linear if "_proj" in name and "vision" not in name]


@pytest.mark.parametrize("family", [*FAMILIES, "gemma2", "mamba2"])
def test_two_turns_are_exact_with_and_without_an_adapter(start, caplog, tmp_path, family):
    model = model_of(family)
    targets = ["in_proj"] if family == "mamba2" else text_projections(model)
    models = {None: model} | dict([save_adapter(model, tmp_path, target_modules=targets)])
    prompts = [tokens(1), tokens(50), tokens(50), tokens(40) + tokens(9, seed=1)]
    sampler = start(model)
    requests = [request(prompt, 4, seed=n, adapter=one) for one in models for n, prompt in enumerate(prompts)]
    for turn in range(2):
        replies = sample(sampler, *requests)
        for n, (asked, sampled) in enumerate(zip(requests, replies, strict=True)):
            assert logprob_error(models[asked.adapter], asked, sampled) < 1e-4
            kept = asked.prompt + sampled.ids if n % 2 else asked.prompt[:-2]
            requests[n] = request(kept + tokens(5, seed=turn), 4, seed=n, adapter=asked.adapter)
    assert "slowly" not in caplog.text


@pytest.mark.parametrize("dropped", [None, 0, 4, states.REWRITTEN_TOKENS])
def test_a_later_turn_resumes_from_a_state_even_if_the_history_is_rewritten(start, computed, dropped):
    sampler, prompt = start(model_of("qwen3_5")), tokens(100)
    for turn in range(3):
        computed.clear()
        asked = request(prompt, 3)
        (sampled,) = sample(sampler, asked)
        assert logprob_error(model_of("qwen3_5"), asked, sampled) < 1e-4
        reread = 1 if dropped is None else states.REWRITTEN_TOKENS - dropped
        assert sum(computed) == (40 + reread if turn else 100) + 2
        prompt = (prompt + sampled.ids if dropped is None else prompt[: len(prompt) - dropped]) + tokens(40, turn + 1)


def test_recurrent_layers_read_a_groups_prompt_and_a_system_prompt_once(start, computed, monkeypatch):
    read, add = [], states.States.add_segments

    def counting(self, step, *others):
        add(self, step, *others)
        read.extend(len(segment.tokens) for segment in step.segments.values())

    sampler, system = start(model_of("qwen3_5")), tokens(200)
    sample(sampler, request([7], 1))
    monkeypatch.setattr(states.States, "add_segments", counting)
    sample(sampler, *(request([*system, n, *tokens(19)], 1, seed=seed) for n in range(4) for seed in range(8)))
    assert sum(computed) == 1 + 200 + 4 * 20
    assert sum(read) == 2 * 200 + 4 * 20  # The first row's piece runs past the fork.
    for task in (4, 5):  # The first latecomer shows where prompts part.
        computed.clear()
        sample(sampler, request([*system, task, *tokens(19)], 1))
    assert sum(computed) == 20


@pytest.mark.parametrize("seed", range(2))
def test_states_stay_exact_through_evictions_and_moves(start, fast_paths, monkeypatch, seed):
    model, draw = model_of("qwen3_5"), random.Random(seed)
    monkeypatch.setattr(states, "_MAX_SLOTS", 12)
    monkeypatch.setattr(states, "LEAST_GAIN", 5)
    monkeypatch.setattr(continuous, "RESERVED_TOKENS", 3)
    monkeypatch.setattr(continuous, "STEP_TOKENS", 30)
    sampler, seen = start(model), [tokens(60)]
    for wave in range(3):
        prompts = [draw.choice(seen)[: draw.randint(1, 90)] + tokens(draw.randint(0, 30), wave) for _ in range(6)]
        requests = [request(prompt, draw.randint(1, 9), seed=n) for n, prompt in enumerate([tokens(29), *prompts])]
        for asked, sampled in zip(requests, sample(sampler, *requests), strict=True):
            assert logprob_error(model, asked, sampled) < 1e-4
            seen.append(asked.prompt + sampled.ids)
    assert fast_paths[0]._states.slots == 12
