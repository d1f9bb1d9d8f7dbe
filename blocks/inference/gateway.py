"""An OpenAI-compatible endpoint on loopback, in front of any policy. Each rollout has its own token."""

import json
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from itertools import zip_longest
from typing import Annotated, Any, Self

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from blocks.inference.base import ChatRequest, Completion, ContextOverflow, first_stop
from blocks.inference.extras import with_signatures
from rollflow.errors import BadInput
from rollflow.messages import normalize, normalize_tools, to_openai
from rollflow.secrets import redact

Complete = Callable[[ChatRequest], Awaitable[Completion]]
_NOT_SAMPLING = ("model", "messages", "tools", "stream", "stream_options", "n")
_MAX_BODY_BYTES = 256 << 20
_BACKLOG = 1024
_GREEDY_BELOW = 1e-5  # Dividing logits by less overflows.


class _Function(BaseModel):
    model_config = ConfigDict(strict=True)
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Body(BaseModel):
    """The fields that Rollflow reads. One bad value would fail a whole batch of a local model."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    messages: list[Any] = Field(min_length=1)
    tools: list[Any] | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    n: int | None = None
    stop: str | list[Annotated[str, Field(min_length=1)]] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    logprobs: bool | None = None
    return_token_ids: bool | None = None
    extra_body: dict[str, Any] | None = None


class Gateway:
    def __init__(self) -> None:
        app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[_refuse_strays])
        for prefix in ("/{token}/v1", "/v1"):
            app.router.add_post(f"{prefix}/chat/completions", self._chat)
            app.router.add_get(f"{prefix}/models", self._models)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        self._routes: dict[str, tuple[str, Complete]] = {}
        self.port = 0

    @classmethod
    async def start(cls) -> Self:
        gateway = cls()
        await gateway.answer_on(cls.bind(0))
        return gateway

    @staticmethod
    def bind(port: int) -> socket.socket:
        """Clients that connect wait for `answer_on`."""
        return socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)

    async def answer_on(self, listener: socket.socket) -> None:
        self.port = listener.getsockname()[1]
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=_BACKLOG).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    def admit(self, model: str, complete: Complete, token: str | None = None) -> str:
        """Gives the token that reaches `complete`. The empty token serves plain /v1."""
        token = secrets.token_hex(16) if token is None else token
        self._routes[token] = (model, complete)
        return token

    def dismiss(self, token: str) -> None:
        del self._routes[token]

    def url(self, token: str) -> str:
        return f"http://127.0.0.1:{self.port}/{token}/v1" if token else f"http://127.0.0.1:{self.port}/v1"

    def _route(self, request: web.Request) -> tuple[str, Complete]:
        if route := self._routes.get(request.match_info.get("token", "")):
            return route
        raise _error(web.HTTPUnauthorized, "invalid_token", "This URL belongs to no rollout that is running.")

    async def _models(self, request: web.Request) -> web.Response:
        name, _ = self._route(request)
        model = {"id": name, "object": "model", "created": 0, "owned_by": "rollflow"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.Response:
        model, complete = self._route(request)
        try:
            body = await request.json()
        except (ValueError, LookupError, RecursionError):
            raise _error(web.HTTPBadRequest, "invalid_request", "The body is not JSON.") from None
        try:
            completion = await complete(_chat_request(body))
        except ContextOverflow as overflow:
            message = f"This model's maximum context length is exceeded. {overflow}"
            raise _error(web.HTTPBadRequest, "context_length_exceeded", message) from None
        except BadInput as error:
            raise _error(web.HTTPBadRequest, "invalid_request", str(error)) from None
        except Exception as error:
            # The policy has already retried, so the status is one that clients do not retry.
            raise _error(web.HTTPFailedDependency, "policy_failed", str(error) or repr(error)) from None
        reply = _reply(completion, model, body)
        if not body.get("stream"):
            return web.json_response(reply)
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        return web.Response(text=_as_events(reply, with_usage), content_type="text/event-stream")


@web.middleware
async def _refuse_strays(request: web.Request, handler: Handler) -> web.StreamResponse:
    # Where no token is needed, a web page could get in under a name of its own that resolves to loopback.
    if "token" not in request.match_info and request.host.split(":")[0].lower() not in ("127.0.0.1", "localhost"):
        raise _error(web.HTTPForbidden, "invalid_host", "Address this endpoint as 127.0.0.1 or localhost.")
    if request.match_info.http_exception:
        message = "This endpoint serves POST /chat/completions and GET /models, under its /v1 URL."
        raise _error(web.HTTPNotFound, "unknown_url", message)
    return await handler(request)


def _chat_request(body: Any) -> ChatRequest:
    if not isinstance(body, dict):
        raise BadInput("The body must be a JSON object with a list of messages.")
    _check(_Body, body, "")
    if body.get("n") not in (None, 1):
        raise BadInput("n must be 1: each call is one step. Make several calls.")
    tools = normalize_tools(body.get("tools"))
    for index, tool in enumerate(tools):
        _check(_Function, tool["function"], f"tools[{index}].function.")
    sampling = {key: value for key, value in body.items() if key not in _NOT_SAMPLING and value is not None}
    if 0 < sampling.get("temperature", 0) < _GREEDY_BELOW:
        sampling["temperature"] = 0
    return ChatRequest([normalize(message) for message in body["messages"]], tools, sampling, wire=body["messages"])


def _check(shape: type[BaseModel], value: Any, prefix: str) -> None:
    try:
        shape.model_validate(value)
    except ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise BadInput(f"{prefix.rstrip('.')} must be an object.") from None
        raise BadInput(f"{prefix}{fault['loc'][0]} is wrong: {fault['msg']}.") from None


def _choice(completion: Completion, body: dict[str, Any]) -> dict[str, Any]:
    message, finish_reason = to_openai(completion.message), completion.finish_reason
    if completion.extras:
        message = with_signatures(message, completion.extras)
    if finish_reason == "refusal":
        message["refusal"], finish_reason = message["content"], "stop"
    text = message["content"] or ""
    # For endpoints that ignore `stop`.
    if (cut := first_stop(text, body)) is not None and not body.get("include_stop_str_in_output"):
        message["content"], finish_reason = text[:cut], "stop"
        message.pop("tool_calls", None)
    choice = {"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}
    if body.get("logprobs") and completion.logprobs is not None:
        # A policy gives ids, not pieces of text, so tokens are spelt as vLLM spells ids.
        names = [f"token_id:{id}" for id in completion.completion_ids or ()]
        tokens = zip_longest(names, completion.logprobs, fillvalue="")
        scored = [{"token": name, "logprob": logprob, "bytes": None, "top_logprobs": []} for name, logprob in tokens]
        choice["logprobs"] = {"content": scored[: len(completion.logprobs)]}
    if body.get("return_token_ids"):
        choice["token_ids"] = completion.completion_ids
    return choice


def _reply(completion: Completion, model: str, body: dict[str, Any]) -> dict[str, Any]:
    prompt_tokens, completion_tokens = completion.prompt_tokens or 0, completion.completion_tokens or 0
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [_choice(completion, body)],
        **({"prompt_token_ids": completion.prompt_ids} if body.get("return_token_ids") else {}),
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }


def _as_events(reply: dict[str, Any], with_usage: bool) -> str:
    """The finished reply as a stream. Sending it whole lets a failed call be retried unseen."""
    choice = dict(reply["choices"][0])
    delta = dict(choice.pop("message"))
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    ids = {key: reply[key] for key in reply if key == "prompt_token_ids"}
    chunks: list[dict[str, Any]] = [
        {**ids, "choices": [{**choice, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        *([{"choices": [], "usage": reply["usage"]}] if with_usage else []),
    ]
    header = {**{key: reply[key] for key in ("id", "created", "model")}, "object": "chat.completion.chunk"}
    return "".join(f"data: {json.dumps(header | chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def _error(kind: type[web.HTTPError], code: str, message: str) -> web.HTTPError:
    body = {"error": {"message": redact(message), "type": "invalid_request_error", "code": code}}
    return kind(text=json.dumps(body), content_type="application/json")
