"""What a stage is handed while it runs."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from blocks.inference.pool import PolicyPool
from blocks.storage import Draft, Ledger, Store
from blocks.storage.run_folder import RunFolder
from rollflow.errors import Interrupted, Outage

T = TypeVar("T")
_TICK_SECONDS = 0.05


class Bar(Protocol):
    def __call__(self, done: int, note: str = "") -> None: ...


class Display(Protocol):
    def bar(self, label: str, total: int | None) -> AbstractContextManager[Bar]: ...

    def notice(self, text: str) -> None: ...


@dataclass
class Lag:
    """How late an event loop ran its timers."""

    worst: float = 0.0
    total: float = 0.0
    elapsed: float = 0.0

    def add(self, tick_seconds: float) -> None:
        late = max(0.0, tick_seconds - _TICK_SECONDS)
        self.worst, self.total, self.elapsed = max(self.worst, late), self.total + late, self.elapsed + tick_seconds

    @property
    def distorts_timings(self) -> bool:
        return self.worst > 0.25 and self.total > 0.25 * self.elapsed and self.total > 1.0


@dataclass(frozen=True)
class Job:
    """One try of one stage."""

    stage: str
    run: RunFolder
    store: Store
    policies: PolicyPool
    display: Display
    cancelled: threading.Event
    refresh: bool = False
    """Whether the work is done again though cached."""
    refresh_id: str = ""
    """The run that began this refresh, which may be an earlier one."""
    deadline: float | None = None

    def __post_init__(self) -> None:
        # Samplers outlive stages, and tell of their fallbacks from threads of their own.
        self.policies.show_notice = self.display.notice

    @property
    def run_id(self) -> str:
        return self.run.path.name

    def ledger(self, stage: str, key: str, earlier: Iterable[str] = ()) -> Ledger:
        """Where `stage` keeps its results one by one. `earlier` are the keys that past releases used for them."""
        folder = self.store.ledger_folder(stage, key)
        if self.refresh:
            return Draft(folder, self.refresh_id)
        return self.store.ledger(stage, key, earlier)

    def check(self) -> None:
        """Stages call this often. Prefect's own time-out cannot interrupt code that blocks."""
        if self.cancelled.is_set():
            raise Interrupted("Interrupted.")
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise Outage(f"It ran out of time. Raise stages.{self.stage}.timeout; finished work is kept.")

    def run_async(self, work: Coroutine[Any, Any, Any]) -> Lag:
        """Runs `work` on a loop of this stage's own, which Ctrl-C and the deadline end."""
        lag = Lag()

        async def supervise() -> None:
            running = asyncio.create_task(work)
            while not running.done():
                started = time.monotonic()
                await asyncio.wait([running], timeout=_TICK_SECONDS)
                lag.add(time.monotonic() - started)
                if not running.done():
                    self.check()
            running.result()

        asyncio.run(supervise())  # It cancels whatever is still running.
        return lag

    def for_each(self, items: Iterable[T], handle: Callable[[T], Awaitable[None]], concurrency: int) -> Lag:
        """The first exception ends the rest."""
        waiting = iter(items)

        async def work() -> None:
            for item in waiting:
                self.check()
                await handle(item)

        async def all_work() -> None:
            await asyncio.gather(*(work() for _ in range(concurrency)))

        return self.run_async(all_work())
