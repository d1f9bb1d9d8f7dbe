"""Sample, score, step. Synchronous training is the case in which no group may start early."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from blocks.backends.base import Point
from blocks.backends.trainer import Session
from blocks.files import replacing
from blocks.inference.pool import PolicyPool
from rollflow.config.schema import RunFile
from rollflow.digests import derive_seed
from rollflow.records import Task
from tasks.train.algorithms import algorithm_of
from tasks.train.algorithms.base import Group
from tasks.train.checkpoints import Checkpoints
from tasks.train.rl.collector import Collector, check_errors
from tasks.train.rl.history import CannotLearn, History
from tasks.train.rl.tasks import TaskSchedule
from tasks.train.rl.update import describe_rollouts, update
from tasks.train.rl.versions import Versions
from tasks.train.schedule import learning_rate_at


@dataclass
class RlLoop:
    config: RunFile
    schedule: TaskSchedule
    session: Session
    versions: Versions
    collectors: Mapping[str, Collector]
    seed: int
    history: History
    policies: PolicyPool

    async def run(self, checkpoints: Checkpoints, on_point: Callable[[Point], None]) -> None:
        curve = self.history.curve = (checkpoints.resume() or {}).get("curve", [])
        first = curve[-1]["step"] if curve else 0
        await asyncio.to_thread(self.versions.publish, first)
        if not curve and self.config.training.eval_before_train:
            curve.append({"step": 0} | await self._validate())
        for point in curve:
            on_point(point)

        size, started = self.schedule.batch_size, first * self.schedule.batch_size
        upcoming = islice(self.schedule.order(self.schedule.training), started, None)
        overlap = self.config.training.asynchronous
        steps_per_version, lead = overlap.trigger_parameter_sync_step, 1 + overlap.staleness_threshold
        if not overlap.enable:
            steps_per_version = lead = 1
        in_flight: deque[asyncio.Task[Group]] = deque()
        for step in range(first, self.schedule.steps):
            began = time.monotonic()
            # This bounds how stale a group can be.
            allowed = min(self.versions.newest + steps_per_version * lead, self.schedule.steps)
            while started < math.floor(allowed * size):
                in_flight.append(asyncio.create_task(self._group(*next(upcoming), position=started)))
                started += 1
            groups = await asyncio.gather(*(in_flight.popleft() for _ in range(size)))
            self._check_health(groups, step)
            point = await asyncio.to_thread(self._learn, groups, step)
            curve.append(point)
            is_last = step + 1 == self.schedule.steps or self.history.is_stuck
            validates = self.schedule.validates_after(step + 1) or (is_last and bool(self.schedule.validation))
            if validates or (not is_last and step + 1 - self.versions.newest >= steps_per_version):
                await asyncio.to_thread(self.versions.publish, step + 1)
            point["seconds"] = round(time.monotonic() - began, 2)
            if validates:
                point |= await self._validate()
                self._keep_if_best(point)
            on_point(point)
            if is_last:
                return
            await asyncio.to_thread(checkpoints.save_if_due, step + 1, {"curve": curve})

    async def _group(self, env: str, task: Task, position: int) -> Group:
        collector, overlap = self.collectors[env], self.config.training.asynchronous
        partial = overlap.enable and overlap.partial_rollout
        return await collector.group(collector.workload, task, derive_seed(self.seed, position), partial)

    async def _validate(self) -> Point:
        waiting = [
            collector.group(collector.env.validation, task, self.config.seed)
            for env, collector in self.collectors.items()
            if collector.env.validation
            for task in self.schedule.validation[env]
        ]
        groups = await asyncio.gather(*waiting)
        self._check_health(groups, self.versions.newest)
        return describe_rollouts(groups, "val_")

    def _keep_if_best(self, point: Point) -> None:
        if self.history.best_step == point["step"]:
            with replacing(self.history.best_path(point["step"])) as folder:
                self.session.trainer.save_model(folder)

    def _check_health(self, groups: Sequence[Group], step: int) -> None:
        if self.versions.diverged:
            raise CannotLearn(f"The model's outputs are not finite after step {step}. Lower training.learning_rate.")
        check_errors(groups, self.collectors, f"step {step + 1}")

    def _learn(self, groups: Sequence[Group], step: int) -> Point:
        training = self.config.training
        batch = (algorithm := algorithm_of(training)).batch(groups)
        turns = (turn for group in groups for episode, _ in group.attempts for turn in episode.steps)
        oldest = min((turn.weights_version for turn in turns if turn.weights_version is not None), default=step)
        point = self.history.record_step(step + 1, groups, batch) | {"staleness": step - oldest}
        if batch.has_signal:
            self.policies.make_room_to_train()
            rate = learning_rate_at(step, self.schedule.steps, training)
            point |= update(self.session, batch, training, rate, algorithm.loss(on_policy=oldest == step))
            if not math.isfinite(point["loss"] + point.get("grad_norm", 0.0)):
                raise CannotLearn(f"The loss is not finite at step {step + 1}. Lower training.learning_rate.")
        # These weights have now sampled, and given a finite loss.
        self.versions.last_good = self.versions.newest
        return point
