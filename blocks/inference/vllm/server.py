"""A connection to a vLLM server: one that lives as long as the run, or one that was already running."""

import asyncio
import contextlib
import os
import re
import secrets
import socket
from pathlib import Path
from typing import Any

import aiohttp

from blocks.inference.base import Unreachable
from blocks.inference.vllm.launch import INSTALL, VllmUse, launch
from blocks.models.hub import files_folder
from blocks.models.weights import Weights
from blocks.processes import ProcessTree
from rollflow.errors import BadInput, Missing, Outage
from rollflow.secrets import redact, remember

# The first that returns token ids, and log-probabilities at the sampling temperature.
_OLDEST = (0, 10, 2)


class Refused(Outage):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"vLLM answered {status}: {' '.join(redact(text).split())[:400]}")
        self.status = status


class Server:
    def __init__(self, use: VllmUse, weights: Weights) -> None:
        self._use, self._weights, self._table = use, weights, use.model.vllm
        self._process: ProcessTree | None = None
        self._session: aiohttp.ClientSession | None = None
        self._url = (self._table.base_url or "").removesuffix("/v1")
        self.version: tuple[int, ...] = ()

    async def open(self) -> str | None:
        """Gives its name for the base model, if it serves that."""
        await self.close()
        key = os.environ.get(self._table.api_key_var or "", "").strip()
        if not self._table.base_url:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            self._url, key = f"http://127.0.0.1:{port}", secrets.token_hex(16)
            self._process = await asyncio.to_thread(launch, self._use, self._weights, port, key)
        remember(key)
        # vLLM closes a connection that has been idle for 5 seconds.
        connector, timeout = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), aiohttp.ClientTimeout(sock_connect=30)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers)
        while self._process and self._process.poll() is None:
            with contextlib.suppress(Outage):
                await self.call("/health")
                break
            await asyncio.sleep(0.2)
        return await self._check()

    async def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        assert self._session is not None
        try:
            async with self._session.request("GET" if body is None else "POST", self._url + route, json=body) as reply:
                if reply.status in (401, 403):
                    raise Missing(f"{self._url} refused the key. Name its variable in model.vllm.api_key_var.")
                if reply.status == 500 and "EngineCore" in await reply.text():
                    raise self._failure("has lost its engine")
                if not reply.ok:
                    raise Refused(reply.status, await reply.text())
                return await reply.json() if reply.content_type == "application/json" else None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._failure(f"did not answer ({type(error).__name__})") from None

    def _failure(self, what: str) -> Outage:
        if self._process is None:
            return Outage(f"vLLM at {self._url} {what}. Check model.vllm.base_url, and the server's log.")
        has_ended, said = self._process.poll() is not None, self._process.tail(200).splitlines()
        # Its last lines are often the traceback of a process that only saw another one die.
        causes = [line for line in said if re.search(r"\w(Error|Exception): ", line) and "WARNING" not in line][:1]
        return (Unreachable if has_ended else Outage)(
            f"vLLM {'has ended' if has_ended else what}. Adjust [model.vllm] or model.vllm_args, or set "
            f"model.sampler=builtin. It said: {' '.join(dict.fromkeys(causes + said[-3:]))}"
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        if self._process:
            await asyncio.to_thread(self._process.stop)

    async def _check(self) -> str | None:
        release = (await self.call("/version"))["version"]
        self.version = tuple(map(int, re.findall(r"\d+", release)[:3]))
        if (0, 2) < self.version < _OLDEST:  # A build from source may call itself 0.1.
            raise Missing(f"vLLM {release} is too old: Rollflow needs {'.'.join(map(str, _OLDEST))}. {INSTALL}")
        if self._process:
            return self._weights.base
        own = (self._weights.base, str(files_folder(self._weights.base, self._weights.revision, tokenizer_only=True)))
        cards = (card for card in (await self.call("/v1/models"))["data"] if not card.get("parent"))
        name = next((card["id"] for card in cards if card["id"] in own or str(Path(card["root"])) in own), None)
        if name and self._use.reinforces:
            # The one token that top_k leaves has probability 1, unless the server reports raw values.
            asked = {"model": name, "prompt": [20, 21], "max_tokens": 1, "temperature": 1, "top_k": 1, "logprobs": 0}
            reply = await self.call("/v1/completions", asked | {"top_p": 1e-6})
            if abs(reply["choices"][0]["logprobs"]["token_logprobs"][0]) > 1e-6:
                raise BadInput(
                    f"The log-probabilities of {self._url} leave out the sampling temperature, and training needs "
                    "it. Start vLLM with --logprobs-mode processed_logprobs."
                )
        return name
