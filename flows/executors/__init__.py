"""The other machines that a stage can run on: a work pool's, and Modal's."""

import pkgutil

from blocks.backends.registry import backend_of
from blocks.envs.plugins.loading import held
from blocks.job import Job
from blocks.plan import Plan
from flows.engine.executor import Executor
from rollflow.errors import BadInput

# By the name that a backend gives. Each imports Prefect, and so is loaded late.
EXECUTORS = {
    "work pool": "flows.executors.work_pool:WorkPoolExecutor",
    "modal": "flows.executors.modal.executor:ModalExecutor",
}


def open_executors(kind: str, plan: Plan, has_pools: bool, job: Job) -> list[Executor]:
    if plan.work_pools and not has_pools:
        job.display.notice(
            f"The embedded Prefect server has no work pools, so these stages run in this process: "
            f"{', '.join(plan.work_pools)}. To use pools, run `rollflow up` and set PREFECT_API_URL."
        )
    names = [plan.trains and backend_of(plan).executor, plan.work_pools and has_pools and "work pool"]
    if held and any(names):
        raise BadInput(
            f"{', '.join(plugin.attr for plugin in held.values())}: an object of this Python process cannot be sent to "
            "a work pool or to Modal. Put it in a file and name it as file.py:NAME, or run every stage here."
        )
    return [pkgutil.resolve_name(EXECUTORS[name])(kind, plan) for name in names if isinstance(name, str)]
