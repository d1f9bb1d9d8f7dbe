"""Runs the graph as a Prefect flow: a task for each stage, with retries, a Cached state and an artifact."""

import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, cast
from uuid import UUID

from prefect import flow, get_client, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, Pause, TerminationSignal
from prefect.futures import PrefectFuture
from prefect.logging import get_run_logger
from prefect.runtime import flow_run
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.states import Cancelled, Completed, Failed, State
from prefect.task_runners import ThreadPoolTaskRunner

from blocks.job import Job
from blocks.prefect.outages import refusal
from blocks.prefect.registration import watched
from flows.engine.executor import Executor, OpenExecutors, StageResult, run_here
from flows.engine.failures import explained
from flows.engine.graph import Graph, Node, flat
from flows.engine.logs import FlowDisplay
from flows.engine.run_record import RunRecord, StageRun
from rollflow.errors import Interrupted, Outage, RollflowError, StageFailed
from rollflow.secrets import redact
from tasks.stage import Report, failed_output, failure_of


def flow_options(kind: str) -> dict[str, Any]:
    # A stage waits for its inputs in its own thread, so each needs one.
    threads = ThreadPoolTaskRunner(max_workers=100_000)
    return {
        "name": f"rollflow-{kind}",
        "task_runner": threads,
        "persist_result": False,
        "retries": 0,
        "log_prints": False,
    }


def is_deployed() -> bool:
    """Whether this is already inside one of our flows, which a worker started."""
    context = FlowRunContext.get()
    return bool(context and context.flow and context.flow.fn.__module__ == "flows.deployed")


def run_flow(
    graph: Graph, record: RunRecord, job: Job, refresh: Collection[str], has_pools: bool, executors: OpenExecutors
) -> None:
    """`job` is the pattern for each stage's own. How the run went is in `record`."""
    plan = graph.plan
    name = f"{plan.composed.name} {job.run_id}"

    def run(target: str | None) -> State:
        record.prefect["flow_run_id"] = flow_run.get_id()
        for notice in plan.notices:
            get_run_logger().warning(notice)
        shown = replace(job, display=FlowDisplay(job.display, record))
        return _Tasks(graph, record, shown, refresh).run(lambda: executors(has_pools, shown))

    target = plan.composed.request.target
    try:
        if is_deployed():
            with get_client(sync_client=True) as client:
                client.update_flow_run(UUID(flow_run.get_id()), name=name)
            state = run(target)
        else:
            as_flow: Any = flow(flow_run_name=name, **flow_options(record.kind))(run)
            with watched() if has_pools else nullcontext():
                state = as_flow(target and redact(target), return_state=True)
    except (Exception, Abort) as error:
        record.fail(explained(error, job.run.path / "errors.log"))
        return
    if not (record.stages or record.failures() or job.cancelled.is_set()):
        record.fail(_cut_short("the flow", state))


def _cut_short(what: str, state: State) -> Outage:
    reason = redact(state.message or "it gave no reason").rstrip(".")
    return Outage(f"Prefect ended {what} as {state.name}: {reason}. Run again: finished work is kept.")


class _Tasks:
    def __init__(self, graph: Graph, record: RunRecord, job: Job, refresh: Collection[str]) -> None:
        self._graph, self._record, self._job, self._refresh = graph, record, job, refresh
        self._futures: dict[Node, PrefectFuture[Any]] = {}
        self._executors: list[Executor] = []
        self._has_lost_artifact = False

    def run(self, open_executors: Callable[[], list[Executor]]) -> State:
        try:
            with self._recording_failure():
                self._executors = open_executors()
                for node in self._graph.nodes:
                    self._submit(node)
            for node, future in list(self._futures.items()):
                with self._recording_failure():
                    future.wait()
                    has_ended = self._record.stages[node].report or self._record.failures()
                    if not (has_ended or self._job.cancelled.is_set()):
                        raise _cut_short(node.title, future.state)
        finally:
            for executor in self._executors:
                executor.close()
        if self._job.cancelled.is_set():
            return Cancelled(message="Interrupted.")
        if failures := self._record.failures():
            return Failed(message="\n".join(f"{title}: {error}" for title, error in failures))
        return Completed()

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """For what fails around the stages. Those that are running go on, since their work is kept."""
        try:
            yield
        except (TerminationSignal, KeyboardInterrupt, Pause):  # Prefect raises SIGTERM and suspension in this thread.
            self._job.cancelled.set()
            raise
        except BaseException as error:
            if not self._record.errors:  # Every stage that waited for the first fails with it.
                self._record.fail(explained(error, self._job.run.path / "errors.log"))

    def _submit(self, node: Node) -> None:
        settings, stage_run = node.settings, self._record.stages.setdefault(node, StageRun())

        def worth_retrying(*_: Any) -> bool:
            is_worth = isinstance(stage_run.error, Outage) and not self._job.cancelled.is_set()
            if is_worth:
                self._job.display.notice(f"{node.title} failed, and is tried again: {stage_run.error}")
            return is_worth

        @task(
            name=node.name,
            task_run_name=node.title,
            retries=settings.retries,
            retry_delay_seconds=[settings.retry_delay * 2**n for n in range(min(settings.retries, 8))] or None,
            retry_condition_fn=worth_retrying,
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        def run_stage(inputs: list[Any]) -> State:
            started = time.monotonic()
            if node.plan.trial and (failed := next(filter(failure_of, flat(inputs)), None)):
                stage_run.report = Report("")
                return Completed(name="Skipped", data=failed)
            stage_run.cached, stage_run.error = False, None
            try:
                result = self._try(node, inputs)
                stage_run.cached = result.cached
                if result.report.failure:
                    raise result.report.failure
                return Completed(name="Cached" if result.cached else "Completed", data=result.entry)
            except Exception as error:
                stage_run.error = self._explained(error, node)
                if node.may_fail and isinstance(stage_run.error, StageFailed):
                    return self._drop_trials(node, stage_run)
            finally:
                stage_run.seconds += time.monotonic() - started
            raise stage_run.error  # Outside the handler, so that Prefect logs no unredacted cause.

        inputs, waits = node.gather(self._futures.__getitem__), [self._futures[node.after]] if node.after else []
        self._futures[node] = cast(Any, run_stage).submit(inputs, wait_for=waits)

    def _drop_trials(self, node: Node, stage_run: StageRun) -> State:
        """The task must complete, or Prefect would hold back the other trials."""
        stage_run.dropped, stage_run.error = str(stage_run.error), None
        stage_run.report = stage_run.report or Report("")
        self._job.display.notice(f"{node.title} failed, and the sweep goes on without it: {stage_run.dropped}")
        return Completed(name="TrialFailed", message=stage_run.dropped, data=failed_output(stage_run.dropped))

    def _try(self, node: Node, inputs: list[Any]) -> StageResult:
        deadline = node.settings.timeout and time.monotonic() + node.settings.timeout
        job = replace(self._job, stage=node.owner, refresh=node.is_refreshed(self._refresh), deadline=deadline)
        job.check()
        stage = node.stage(inputs)
        executor = next((executor for executor in self._executors if executor.claims(node, stage, job)), None)
        result = (executor.run(node, stage, inputs, job) if executor else None) or run_here(stage, job)
        if result.report.is_outdated:
            return self._try(node, self._run_gate_again(node))
        self._record.keep(node, result)
        self._publish(node.title, result.report.markdown)
        return result

    def _run_gate_again(self, promotion: Node) -> list[Any]:
        """Gives the promotion's new inputs."""
        for node in (gate := self._graph.gate_of(promotion)):
            self._submit(node)
        for node in gate:
            self._futures[node].wait()
        if failure := next(filter(None, (self._record.stages[node].error for node in gate)), None):
            raise failure
        return promotion.gather(lambda node: self._futures[node].result())

    def _publish(self, title: str, page: str) -> None:
        key = re.sub(r"[^a-z0-9]+", "-", f"{self._graph.plan.composed.name} {title}".lower())
        try:
            # The client's retries take a minute, which one stage after another should not wait for.
            with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}) if self._has_lost_artifact else nullcontext():
                create_markdown_artifact(redact(page), key, description=title)
        except Exception as error:
            self._has_lost_artifact = True
            self._job.display.notice(
                f"Prefect's UI lacks some artifacts ({refusal(error)}). They are in {self._job.run.path / 'artifacts'}."
            )

    def _explained(self, error: Exception, node: Node) -> RollflowError:
        if self._job.cancelled.is_set() and not isinstance(error, RollflowError):
            return Interrupted("Interrupted.")
        return explained(error, self._job.run.path / "errors.log", node.title)
