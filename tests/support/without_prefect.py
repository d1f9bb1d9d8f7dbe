"""Runs a flow's tasks in plain threads. Recording a run in Prefect costs more than training a tiny model does."""

import contextvars
import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from blocks.prefect.server import Server
from flows.engine import prefect_flow
from flows.engine.lines import Lines
from flows.engine.logs import FlowDisplay


def leave_out_prefect(patch):
    patch.setattr("flows.engine.runner.prefect_server", lambda *_: nullcontext(Server()))
    patch.setattr("flows.engine.logs.logged", lambda: Lines(lambda line: None))
    patch.setattr(prefect_flow, "run_flow", _run_flow)
    patch.setattr(prefect_flow, "task", _task)
    patch.setattr(prefect_flow, "create_markdown_artifact", lambda *_, **__: None)


def _run_flow(graph, record, job, refresh, has_pools, executors):
    shown = replace(job, display=FlowDisplay(job.display, record))
    prefect_flow._Tasks(graph, record, shown, refresh).run(lambda: executors(has_pools, shown))


def _task(retries, retry_condition_fn, **_):
    def with_retries(function, inputs):
        for _ in range(retries):
            try:
                return function(inputs)
            except Exception:
                if not retry_condition_fn():
                    raise
        return function(inputs)

    return lambda function: SimpleNamespace(submit=partial(_Future, partial(with_retries, function)))


class _Future:
    def __init__(self, function, inputs, wait_for):
        self._error = None
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._run, function, inputs, wait_for), daemon=True
        )
        self._thread.start()

    def _run(self, function, inputs, wait_for):
        try:
            _results(wait_for)
            self.state = function(_results(inputs))
        except BaseException as error:
            self._error, self.state = error, SimpleNamespace(name="Failed", message=repr(error))

    def wait(self):
        self._thread.join()

    def result(self):
        self.wait()
        if self._error:
            raise self._error
        return self.state.data


def _results(futures):
    return [_results(future) if isinstance(future, list) else future.result() for future in futures]
