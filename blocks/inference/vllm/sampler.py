"""Samples token ids from vLLM, with adapters loaded on demand. What vLLM cannot serve, the built-in sampler does."""

import asyncio
import contextlib
import json
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from blocks.event_loop import BackgroundLoop
from blocks.inference.local import TokenSampler
from blocks.inference.sampler.requests import Sampled, SampleRequest
from blocks.inference.vllm.launch import VllmUse
from blocks.inference.vllm.probe import CONFIG, FACTOR, applied_layers, shapes_in
from blocks.inference.vllm.server import Refused, Server
from blocks.models.layout import lacks_hub_names
from blocks.models.weights import Weights
from rollflow.digests import digest
from rollflow.errors import BadInput, Outage

T = TypeVar("T")
_BEYOND_VLLM = ("trainable_token_indices", "modules_to_save", "use_dora", "alora_invocation_tokens")
_SINCE_0_32 = ("rank_pattern", "alpha_pattern")


class VllmSampler:
    def __init__(
        self,
        use: VllmUse,
        weights: Weights,
        loop: BackgroundLoop,
        builtin: Callable[[], TokenSampler],
        notice: Callable[[str], None],
    ) -> None:
        self._weights, self._loop, self._notice, self._new_builtin = weights, loop, notice, builtin
        self._server = Server(use, weights)
        self._builtin: TokenSampler | None = None
        self._tasks: dict[tuple[str, str], asyncio.Task[Any]] = {}
        self._names: dict[str, str] = {}
        """Of the adapters that vLLM holds."""
        self._users, self._in_flight = Counter[str](), 0
        self._turn, self._is_asleep = asyncio.Lock(), False

    def submit(self, request: SampleRequest) -> Future[Sampled]:
        return self._loop.start(self._sample(request))

    def forget(self, adapter: str) -> None:
        self._loop.start(self._forget(adapter))

    def sleep(self) -> None:
        """vLLM leaves the GPU until the next request."""
        self._loop.wait_for(self._sleep())

    def close(self) -> None:
        self._loop.wait_for(self._close())
        if self._builtin:
            self._builtin.close()

    async def _sample(self, request: SampleRequest) -> Sampled:
        adapter = request.adapter or ""
        self._users[adapter] += 1
        try:
            if (name := await self._once(("name", adapter), lambda: self._name_for(adapter))) is None:
                self._builtin = await self._once(("builtin", ""), lambda: asyncio.to_thread(self._new_builtin))
                return await asyncio.wrap_future(self._builtin.submit(request))
            choice = (await self._call("/v1/completions", _completion_request(name, request)))["choices"][0]
        finally:
            self._users[adapter] -= 1
        return Sampled(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"] == "stop")

    async def _once(self, key: tuple[str, str], work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Requests share the work. After an outage, the next one tries it again."""
        task = self._tasks.get(key)
        if task is None or (task.done() and isinstance(task.exception(), Outage)):
            task = self._tasks[key] = asyncio.create_task(work())
        return await asyncio.shield(task)

    async def _name_for(self, adapter: str) -> str | None:
        """None where vLLM cannot serve it."""
        config, shapes = (json.loads(Path(adapter, CONFIG).read_bytes()), shapes_in(adapter)) if adapter else ({}, {})
        if any(map(config.get, _BEYOND_VLLM)) or not all(map(FACTOR.search, shapes)):
            return self._fall_back("vLLM cannot load an adapter that is more than a LoRA")
        if (base := await self._once(("server", ""), self._server.open)) is None:
            return self._fall_back(f"The server at model.vllm.base_url does not serve {self._weights.base}")
        if not adapter:
            return base
        if self._server.version < (0, 32) and any(map(config.get, _SINCE_0_32)):
            return self._fall_back("This vLLM is too old for an adapter whose layers differ in rank or alpha")
        # All the versions of one training run have the same layers, and are probed once.
        if fault := await self._once(("probe", digest(sorted(shapes.items()))), lambda: self._probe(adapter)):
            return self._fall_back(fault)
        name, body = _load_request(adapter)
        await self._call("/v1/load_lora_adapter", body)
        self._names[adapter] = name
        return name

    def _fall_back(self, why: str) -> None:
        self._notice(f"{why}. The built-in sampler takes its place, more slowly.")

    async def _probe(self, adapter: str) -> str | None:
        """Gives the reason, if vLLM would serve only part of it."""
        try:
            async with self._alone():  # Other rows in a batch would change the rounding.
                await self._wake()
                applied = await applied_layers(adapter, self._score)
        except Refused as refusal:
            if refusal.status == 404:
                raise BadInput(
                    f"{refusal} Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, where it can "
                    "read this run's adapters at the same paths."
                ) from None
            if refusal.status not in (400, 500):
                raise
            return f"vLLM cannot load the adapter ({refusal})"
        ignored = [kind for kind, is_applied in applied.items() if not is_applied]
        if ignored and await asyncio.to_thread(lacks_hub_names, adapter, self._weights):
            return "This vLLM needs the Hub's names for the adapter's layers, which `rollflow models export` adds"
        if ignored and len(ignored) == len(applied):
            raise BadInput(
                f"vLLM loads the adapter {adapter} and ignores it, so it would sample the base model: large weights in "
                f"{ignored[0]} and its other layers move no log-probability. vLLM knows those layers by other names. "
                "Upgrade vLLM, or set model.sampler=builtin."
            )
        return f"vLLM ignores the adapter's {', '.join(ignored)}" if ignored else None

    async def _score(self, adapter: str) -> list[float]:
        (name, body), ids = _load_request(adapter), list(range(20, 52))
        await self._server.call("/v1/load_lora_adapter", body)
        try:
            asked = {"model": name, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
            scores = (await self._server.call("/v1/completions", asked))["choices"][0]["prompt_logprobs"]
        finally:
            await self._unload(name)
        return [at[str(token)]["logprob"] for token, at in zip(ids[1:], scores[1:], strict=True)]

    async def _call(self, route: str, body: dict[str, Any]) -> Any:
        async with self._turn:
            await self._wake()
            self._in_flight += 1
        try:
            return await self._server.call(route, body)
        finally:
            self._in_flight -= 1

    @contextlib.asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        async with self._turn:
            while self._in_flight:
                await asyncio.sleep(0.05)
            yield

    async def _sleep(self) -> None:
        async with self._alone():
            if self._server.version and not self._is_asleep:
                await self._server.call("/sleep?level=1", {})  # Its weights wait in host memory.
                self._is_asleep = True

    async def _wake(self) -> None:
        if self._is_asleep:
            await self._server.call("/wake_up", {})
            self._is_asleep = False

    async def _forget(self, adapter: str) -> None:
        if self._builtin:
            self._builtin.forget(adapter)
        while self._users[adapter]:
            await asyncio.sleep(0.05)
        self._tasks.pop(("name", adapter), None)
        if name := self._names.pop(adapter, None):
            await self._unload(name)

    async def _unload(self, name: str) -> None:
        with contextlib.suppress(Outage):
            await self._server.call("/v1/unload_lora_adapter", {"lora_name": name})

    async def _close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        # A server that outlives the run is left as it was found, unless it hangs.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(10):
                await asyncio.gather(*self._tasks.values(), return_exceptions=True)
                while self._names:
                    await self._unload(self._names.popitem()[1])
        await self._server.close()


def _load_request(adapter: str) -> tuple[str, dict[str, Any]]:
    """vLLM caches prefixes by the adapter's name, so none is used twice."""
    name = f"rollflow-{secrets.token_hex(8)}"
    has_fused_experts = bool(json.loads(Path(adapter, CONFIG).read_bytes()).get("target_parameters"))
    return name, {"lora_name": name, "lora_path": adapter, "is_3d_lora_weight": has_fused_experts}


def _completion_request(name: str, request: SampleRequest) -> dict[str, Any]:
    return {
        "model": name,
        **{key: getattr(request, key) for key in ("prompt", "max_tokens", "temperature", "top_p", "top_k", "seed")},
        # A running server may have defaults of its own.
        "repetition_penalty": 1.0,
        "min_p": 0.0,
        # The renderer alone says what ends a reply.
        "stop_token_ids": sorted(request.stop_ids),
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
    }
