import asyncio
import random
import socket
import time

import pytest

from blocks.inference.base import ChatRequest, ContextOverflow, Unreachable
from blocks.inference.pool import PolicyPool
from rollflow.config.per_env import PolicySpec
from rollflow.errors import Missing, Outage
from rollflow.messages import normalize, text_of, thinking_of
from tests.support.endpoint import Raw
from tests.support.files import doubler_of_evens, doubling_tasks, write_lines

FAULTS = [Raw(429, "slow down", {"Retry-After": 0}), Raw(500, "oops"), Raw(None), Raw(200, '{"choices": [{"mess')]


def ask(url, sampling=None, seed=0, **settings):
    pool = PolicyPool()
    request = ChatRequest([normalize({"role": "user", "content": "hi"})], sampling=sampling or {}, seed=seed)
    try:
        return asyncio.run(pool.endpoint(PolicySpec("m", url, **settings)).complete(request))
    finally:
        pool.close()


@pytest.mark.parametrize(
    "message",
    [
        {"content": "4", "reasoning_content": "why"},
        {"content": "4", "reasoning": "why"},
        {"content": "<think>\nwhy\n</think>\n\n4"},
        {"content": "why\n</think>\n\n4"},
        {"content": [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "4"}]},
    ],
)
def test_reasoning_is_read_from_any_usual_field(serve, message):
    reply = ask(serve(lambda _: message).url)
    assert (thinking_of(reply.message), text_of(reply.message), reply.completion_tokens) == ("why", "4", 3)


def test_null_content_is_an_empty_reply(serve):
    reply = ask(serve(lambda _: {"content": None, "finish_reason": "length"}).url)
    assert (text_of(reply.message), reply.finish_reason) == ("", "length")


@pytest.mark.parametrize(
    ("reply", "raised"),
    [
        (Raw(401, "bad key"), Missing),
        (Raw(404, "{}"), Missing),
        (Raw(400, '{"error": {"message": "The model `m` does not exist"}}'), Missing),
        (Raw(400, '{"error": {"code": "context_length_exceeded"}}'), ContextOverflow),
        (Raw(400, "the request exceeds the available context size"), ContextOverflow),
        (Raw(422, "no"), Outage),
    ],
)
def test_what_cannot_pass_is_not_retried(serve, reply, raised):
    endpoint = serve(lambda _: reply)
    with pytest.raises(raised):
        ask(endpoint.url)
    assert len(endpoint.requests) == 1


def test_retry_after_is_waited_out(serve):
    times = []

    def script(_):
        times.append(time.monotonic())
        return "ok" if times[1:] else Raw(503, "", {"Retry-After": 1})

    assert text_of(ask(serve(script).url).message) == "ok"
    assert times[1] - times[0] >= 1


def test_a_silent_endpoint_times_out_and_retries_end(serve):
    endpoint = serve(lambda _: endpoint.closed.wait() and "late")
    with pytest.raises(Outage, match="request_timeout"):
        ask(endpoint.url, request_timeout=0.2, max_retries=1)


def test_an_address_with_no_server_is_named():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(Unreachable, match="Start the server"):
            ask(f"http://127.0.0.1:{ours.getsockname()[1]}/v1")


def test_a_fixed_seed_still_gives_each_attempt_its_own(serve):
    endpoint = serve(lambda _: "ok")
    for seed in (1, 2, 1):
        ask(endpoint.url, {"seed": 5}, seed)
    first, second, again = (request["seed"] for request in endpoint.requests)
    assert first == again != second


def test_a_fifth_of_calls_failing_changes_nothing(cli, serve):
    write_lines("t.jsonl", doubling_tasks(50))
    draw = random.Random(0)
    flaky = serve(lambda request: draw.choice(FAULTS) if draw.random() < 0.2 else doubler_of_evens(request))
    results = [
        cli("eval", "t.jsonl", "-r4", "-m", "m", "-b", endpoint.url, "--json").json["envs"]["t"]
        for endpoint in (serve(doubler_of_evens), flaky)
    ]
    assert results[0] == results[1]
    assert (results[0]["correct"], results[0]["errors"]) == (100, 0)
    assert len(flaky.requests) > 220
