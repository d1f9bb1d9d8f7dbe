"""All the ranks of a stage, on every machine. A command goes to each, and any failure ends them all."""

import functools
import itertools
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import wait
from typing import Any

from blocks.backends.local.distributed.joining import releases
from blocks.backends.local.distributed.link import (
    TOKEN_VARIABLE,
    Link,
    Message,
    authenticated,
    hosts_of,
    join_token,
    listen,
)
from blocks.backends.local.distributed.processes import WORKER, count_gpus, launched
from blocks.models.hub import files_folder
from rollflow.config.distributed_table import DistributedConfig, parse_address
from rollflow.errors import BadInput, Missing, Outage, StageFailed
from rollflow.secrets import redact
from rollflow.wording import counted

_TICK_SECONDS = 0.05
_JOIN_SECONDS = 900
_SECONDS_TO_NAME_THE_DEAD = 60
_CHUNK_BYTES = 1 << 23
_ERRORS = {kind.__name__: kind for kind in (BadInput, Missing, StageFailed)}


def processes_on(machine: str, gpus: int, config: DistributedConfig) -> int:
    if gpus and config.processes and config.processes > gpus:
        raise BadInput(
            f"training.distributed.processes is {config.processes}, and {machine} has {counted(gpus, 'GPU')}. "
            "Each process needs its own. Lower it, or remove it to use them all."
        )
    return config.processes or gpus or 1


class Cluster:
    def __init__(
        self, config: DistributedConfig, check: Callable[[], None], notice: Callable[[str], None], worker: str = WORKER
    ) -> None:
        """`worker` is the class whose methods this machine's ranks call."""
        self._check, self._notice = check, functools.cache(notice)  # Every rank has the same to say.
        self._token = join_token() if config.address else secrets.token_hex()
        self._calling, self._sent = threading.Lock(), set[str]()
        self._resources = ExitStack()
        self.close = weakref.finalize(self, self._resources.close)
        """Also happens when the cluster is collected, and at exit."""
        self._ranks: dict[int, Link] = {}
        self._launchers: dict[Link, str] = {}
        """For each machine, the error to give if its link closes."""
        with self._ending_on_failure():
            self._start(config, worker)

    def call(
        self, commands: Mapping[int, Message], data: bytes = b"", on_point: Callable[[Message], None] | None = None
    ) -> list[Any]:
        """Sends ranks their commands, and gives their results in the same order."""
        if not self.close.alive:
            raise Outage("The training processes have been ended.")
        with self._calling, self._ending_on_failure():
            while len(self._ranks) < self.size:
                for link, hello in self._arrivals(self._listener):
                    self._ranks[hello["rank"]] = self._resources.enter_context(link)
            self._listener.close()
            links, results = [self._ranks[rank] for rank in commands], {}
            for link, command in zip(links, commands.values(), strict=True):
                link.send(command)
                if data:
                    link.send_bytes(data)
            while len(results) < len(links):
                for link in self._ready(*links):
                    if "result" in (reply := link.recv()):
                        results[link] = reply["result"]
                    elif on_point and "point" in reply:
                        on_point(reply["point"])
                    elif "notice" in reply:
                        self._notice(reply["notice"])
                    else:
                        raise _ERRORS.get(reply.get("error", ""), Outage)(redact(reply["text"]))
            return [results[link] for link in links]

    def send_model(self, name: str) -> None:
        """Copies a folder to the other machines, once."""
        if name in self._sent or not self._first_ranks_elsewhere:
            return
        self._sent.add(name)
        folder = files_folder(name, None)
        for path in [*folder.glob("*.json"), *(list(folder.glob("*.safetensors")) or folder.glob("*.bin"))]:
            command = {"trainer": None, "call": "receive", "args": [name, path.name]}
            with path.open("rb") as file:
                while data := file.read(_CHUNK_BYTES):
                    self.call(dict.fromkeys(self._first_ranks_elsewhere, command), data)

    def _start(self, config: DistributedConfig, worker: str) -> None:
        gpus = count_gpus()
        own_count = processes_on(socket.gethostname(), gpus, config)
        others = self._admit(config.address, config, gpus) if config.address else {}
        host = hosts_of(next(iter(others)))[0] if others else "127.0.0.1"
        *self._first_ranks_elsewhere, self.size = itertools.accumulate([own_count, *others.values()])
        self._listener = self._resources.enter_context(listen(host))
        ours, theirs = (Link(end.detach()) for end in socket.socketpair())
        self._launchers[self._resources.enter_context(ours)] = "The launcher of the training processes has died."
        with listen(host) as store:
            ports = {"store_port": store.getsockname()[1], "stage_port": self._listener.getsockname()[1]}
            common = {"host": host, "machines": config.machines, "total": self.size, **ports}
            place = common | {"machine": 0, "count": own_count}
            self._resources.enter_context(launched(theirs, place, host, self._token, [store.fileno()], worker))
        for machine, (link, count) in enumerate(others.items(), 1):
            link.send(common | {"machine": machine, "count": count})

    def _admit(self, address: str, config: DistributedConfig, gpus: int) -> dict[Link, int]:
        """The other machines, with the number of processes on each. The port is open only until they have joined."""
        others, wanted, began = dict[Link, int](), config.machines - 1, time.monotonic()
        with listen(*parse_address(address)) as listener:
            self._notice(f"Waiting for {counted(wanted, 'more machine')}. On each, run: rollflow join {address}")
            while len(others) < wanted:
                if time.monotonic() - began > _JOIN_SECONDS:
                    raise Outage(
                        f"Only {len(others)} of {counted(wanted, 'other machine')} joined "
                        f"in {_JOIN_SECONDS // 60} minutes. "
                        f"On each, run `rollflow join {address}`, or lower training.distributed.machines."
                    )
                for link, hello in self._arrivals(listener):
                    name = hello["name"]
                    if hello["releases"] != releases():
                        reason = f"{name} has {hello['releases']}, and the stage has {releases()}"
                        self._notice(f"A machine was refused: {reason}.")
                        with link, suppress(OSError):
                            link.send({"refused": reason})
                        continue
                    gone = f"The machine {name} left the training. Run `rollflow join` on it again."
                    self._launchers[self._resources.enter_context(link)] = gone
                    if bool(hello["gpus"]) != bool(gpus):
                        raise BadInput(
                            f"{name} has {counted(hello['gpus'], 'GPU')}, and the stage's machine has {gpus}. "
                            "Join only machines that all have GPUs, or all have none."
                        )
                    others[link] = processes_on(name, hello["gpus"], config)
        return others

    def _arrivals(self, listener: socket.socket) -> Iterator[tuple[Link, Message]]:
        """At most one: a peer that connects within a tick and has the token, with its first message."""
        if self._ready(listener):
            connected, (peer, *_) = listener.accept()
            try:
                link = authenticated(connected, self._token, is_stage=True)
                yield link, link.recv()
            except (AuthenticationError, EOFError, OSError):
                self._notice(f"A connection from {peer} was refused: it did not show this machine's {TOKEN_VARIABLE}.")

    def _ready(self, *sources: Any) -> list[Any]:
        """Those that can be read within a tick. A launcher speaks only of a failure, which is raised."""
        self._check()
        ready = wait([*self._launchers, *sources], _TICK_SECONDS)
        for link in filter(ready.__contains__, self._launchers):
            with suppress(EOFError, OSError):
                raise Outage(redact(link.recv()["text"]))
            raise Outage(self._launchers[link])
        return ready

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """The other ranks may be waiting in a collective for the one that failed."""
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                yield
            except (EOFError, OSError) as error:
                # A rank's link closes before its launcher can say why.
                deadline = time.monotonic() + _SECONDS_TO_NAME_THE_DEAD
                while self._launchers and self.close.alive and time.monotonic() < deadline:
                    self._ready()
                raise Outage(f"The connection to a training process was lost: {error!r}.") from None
            on_failure.pop_all()
