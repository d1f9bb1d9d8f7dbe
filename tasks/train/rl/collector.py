"""Generates and scores groups of episodes, through the rollout and score stages' own functions."""

import asyncio
import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from blocks.inference.base import Policy
from blocks.job import Job
from blocks.plan import EnvPlan, Workload
from rollflow.errors import Outage
from rollflow.records import Episode, Outcome, Task
from rollflow.secrets import redact
from rollflow.wording import counted
from tasks.rollout.episode import EpisodeRunner
from tasks.score.scoring import Failure, combine, evaluate
from tasks.train.algorithms.base import Group
from tasks.train.rl.versions import VersionedPolicy, Versions


@dataclass
class Collector:
    """For one environment."""

    env: EnvPlan
    judges: Mapping[str, Policy]
    versions: Versions
    model: str
    job: Job

    def __post_init__(self) -> None:
        assert self.env.rl is not None
        self.workload = self.env.rl
        self._running = asyncio.Semaphore(self.workload.concurrency)
        self._scoring = {e.signal: asyncio.Semaphore(e.concurrency) for e in self.env.evaluators}

    async def group(self, workload: Workload, task: Task, seed: int, partial: bool = False) -> Group:
        """With `partial`, an episode's later turns may come from newer weights."""
        attempts = (self._attempt(workload, task, attempt, seed, partial) for attempt in range(workload.attempts))
        results = await asyncio.gather(*attempts)
        crashed = [at for at, (_, _, has_crashed) in enumerate(results) if has_crashed]
        return Group(
            self.env.name, workload.sampling.get("temperature", 1.0), [result[:2] for result in results], crashed
        )

    async def _attempt(
        self, workload: Workload, task: Task, attempt: int, seed: int, partial: bool
    ) -> tuple[Episode, Outcome, bool]:
        """The last says whether the only thing that went wrong is that an evaluator crashed."""
        job, evaluators = self.job, self.env.evaluators
        async with self._running, nullcontext() if partial else self.versions.using() as version:
            policy = VersionedPolicy(self.versions, version)
            settings = (workload.sampling, seed, workload.phase == "validation", workload.timeout, job.run_id)
            runner = EpisodeRunner(self.env.agent, policy, job.policies, self.model, *settings)
            episode = await runner.run(task, attempt)
        verdicts = []
        for evaluator in () if episode.error else evaluators:
            # A user's evaluator must not be able to edit what is trained on.
            given = (task, episode) if evaluator.is_cheap else copy.deepcopy((task, episode))
            async with self._scoring[evaluator.signal]:
                verdicts.append(await evaluate(evaluator, self.judges.get(evaluator.signal), *given))
        outcome, failures = combine(episode, evaluators, verdicts), [v for v in verdicts if isinstance(v, Failure)]
        return episode, outcome, bool(outcome.error and failures) and all(failure.is_crash for failure in failures)


def check_errors(groups: Sequence[Group], collectors: Mapping[str, Collector], place: str) -> None:
    errors = [outcome for group in groups for _, outcome in group.attempts if outcome.error]
    if len(errors) > sum(collectors[group.env].workload.max_error_rate * len(group.attempts) for group in groups):
        last = "\n".join(filter(None, (errors[-1].error, errors[-1].reason)))
        raise Outage(
            f"{counted(len(errors), 'rollout')} of {place} ended in an error, more than max_error_rate allows. "
            f"Remove the cause, and run again to resume. The last error, on task {errors[-1].task_id}: {redact(last)}"
        )
