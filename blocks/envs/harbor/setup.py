"""Makes a sandbox ready for a Harbor task's agent, as Harbor's runner does."""

import asyncio
import shlex
import time

from blocks.envs.harbor.config import Healthcheck
from blocks.envs.harbor.task import ARTIFACTS, HarborStep, HarborTask
from blocks.sandboxes.base import SETUP_SECONDS, Sandbox
from blocks.sandboxes.dockerfile import final_stage
from rollflow.errors import Outage
from rollflow.wording import counted

_LOGS = f"/logs/agent /logs/verifier {ARTIFACTS}"
_ENTRYPOINT_SECONDS = 10


async def set_up(sandbox: Sandbox, task: HarborTask, with_files: bool = True) -> None:
    """`with_files` is false for a verifier that has an image of its own."""
    workdir = (await sandbox.run_or_fail(f"mkdir -p {_LOGS} && chmod 777 {_LOGS} && pwd", "make /logs")).strip()
    files, build = task.folder / "environment", sandbox.needs.build
    if with_files and files.is_dir() and not build:
        await sandbox.upload(files, workdir)
    if build and (entrypoint := final_stage(build / "Dockerfile").entrypoint):
        # It starts the task's services. Most then run their arguments, which say that it has got that far.
        start = shlex.join([*entrypoint, "sh", "-c", "echo >&3; exec sleep infinity"])
        await sandbox.run(f"read -t {_ENTRYPOINT_SECONDS} < <({start} 3>&1 &>/dev/null)", timeout=SETUP_SECONDS)


async def set_up_step(sandbox: Sandbox, task: HarborTask, step: HarborStep) -> None:
    if step.folder != task.folder and (files := step.folder / "workdir").is_dir():
        workdir = (await sandbox.run_or_fail("pwd", "find its working directory")).strip()
        await sandbox.upload(files, workdir)
        if (files / "setup.sh").is_file():
            command = f"bash {shlex.quote(workdir.rstrip('/'))}/setup.sh"
            if (result := await sandbox.run(command, timeout=SETUP_SECONDS, user=step.agent.user)).status != 0:
                raise Outage(f"setup.sh of the step {step.folder.name} failed: {str(result)[-300:]}")
    await wait_until_healthy(sandbox, step.healthcheck, step.agent.user)


async def wait_until_healthy(sandbox: Sandbox, check: Healthcheck | None, user: str | None = None) -> None:
    if check is None:
        return
    counts_from, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        counts = time.monotonic() >= counts_from
        if (result := await sandbox.run(check.command, timeout=check.timeout_sec, user=user)).status == 0:
            return
        failures += counts
        if counts and failures >= check.retries:
            raise Outage(f"the health check `{check.command}` failed {counted(failures, 'time')}: {str(result)[-300:]}")
        await asyncio.sleep(check.interval_sec if counts else check.start_interval_sec)
