import threading

import pytest

from blocks.inference.sampler import continuous, general
from blocks.inference.sampler.rows import Row
from tests.support.sampling import VOCABULARY, logprob_error, model_of, request, sample, submit_together, tokens

ENDLESS = 10**7


def test_a_request_joins_a_batch_in_progress(start):
    sampler = start(model_of("llama"))
    endless, first = submit_together(sampler, request(tokens(5), ENDLESS), request(tokens(6), 2))
    first.result(60)
    late = request(tokens(80, seed=1))
    assert logprob_error(model_of("llama"), late, sample(sampler, late)[0]) < 1e-4
    assert not endless.done()


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_cancelling_frees_the_row(start, monkeypatch, family):
    monkeypatch.setattr(continuous, "MAX_ROWS", 1)
    monkeypatch.setattr(general, "MAX_ROWS", 1)
    sampler, taken, take = start(model_of(family)), threading.Semaphore(0), Row.take
    monkeypatch.setattr(Row, "take", lambda *args: take(*args) or taken.release())
    running, queued, last = submit_together(sampler, *(request(tokens(5), n) for n in (ENDLESS, ENDLESS, 3)))
    assert all(taken.acquire(timeout=60) for _ in range(5))
    assert not (running.done() or last.done())
    assert queued.cancel() and running.cancel()
    assert len(last.result(60).ids) == 3


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_closing_fails_whatever_is_unfinished(start, family):
    sampler = start(model_of(family))
    futures = submit_together(sampler, *(request(tokens(5), n) for n in [1] + [ENDLESS] * 70))
    futures[0].result(60)
    sampler.close()
    for future in [*futures[1:], sampler.submit(request(tokens(5)))]:
        assert "closed" in str(future.exception(0))


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (request([]), "empty"),
        (request([VOCABULARY]), "tokenizer"),
        (request([1], 0), "max_tokens"),
        (request([1], temperature=-1), "temperature"),
        (request([1], top_p=2), "top_p"),
    ],
)
def test_a_senseless_request_is_refused(start, asked, words):
    with pytest.raises(ValueError, match=words):
        sample(start(model_of("llama")), asked)


@pytest.mark.parametrize("path", ["fast", "general"])
def test_a_request_that_breaks_the_forward_pass_fails_alone(start, monkeypatch, path):
    model = model_of("gpt2")
    if path == "general":
        monkeypatch.setattr(continuous.ContinuousBatch, "obstacle", lambda *_: "Any request")
    good = [request(tokens(5), 10, seed=seed) for seed in range(3)]
    expected = sample(start(model), *good)
    past_the_last_position = request(tokens(698), 10)
    failed, *others = submit_together(start(model), past_the_last_position, *good)
    assert isinstance(failed.exception(60), IndexError)
    assert [future.result(60).ids for future in others] == [one.ids for one in expected]
