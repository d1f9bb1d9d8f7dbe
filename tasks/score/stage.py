import hashlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from blocks.envs.evaluators.loading import LoadedEvaluator
from blocks.files import json_line, parse_json_line
from blocks.job import Job
from blocks.plan import CRASH_REMEDY, EnvPlan, Plan, pinned
from blocks.storage import Entry, Ledger, Store
from blocks.storage.claims import produce_once
from blocks.storage.run_folder import read_outcomes
from rollflow.digests import digest
from rollflow.errors import StageFailed
from rollflow.records import Episode, Score, Task
from rollflow.secrets import masked, redact_bytes, unmasked
from rollflow.wording import counted
from tasks.score.artifact import Example, pick_examples, scores_page
from tasks.score.scoring import Failure, combine, evaluate, failed_on
from tasks.stage import Report, Stage

FORMAT = 2
# Apart from FORMAT, so that a new shape of output asks for no verdict again.
_VERDICT_FORMAT = 1
SCORES = "scores.jsonl"
Failures = dict[tuple[str, str], Failure]
"""By evaluator and attempt."""


@dataclass(slots=True)
class _Rollout:
    task_line: bytes
    episode_line: bytes

    @property
    def key(self) -> str:
        return hashlib.sha256(self.task_line + self.episode_line).hexdigest()[:32]

    def parsed(self) -> tuple[Task, Episode]:
        """Fresh objects each time, which an evaluator is free to edit."""
        task, episode = parse_json_line(unmasked(self.task_line)), parse_json_line(unmasked(self.episode_line))
        return Task(**task), Episode.from_json(episode)


class ScoreEpisodes(Stage):
    """Its output has an outcome for each episode. Judges' and users' verdicts are also kept one by one."""

    name = "score"

    def __init__(
        self, plan: Plan, env: EnvPlan, models: Entry, tasks: Entry, episodes: Entry, held_out: bool = False
    ) -> None:
        workload = env.gate if held_out else env.main
        assert workload is not None
        self._env, self._workload = env, workload
        self._tasks, self._episodes = tasks.path / workload.tasks_file, episodes.path / "episodes.jsonl"
        self._total = sum(episodes.metadata["endings"].values())
        self._judges = {e.signal: pinned(models, e.policy) for e in env.evaluators if e.policy}
        evaluators = [(self._identity(e), e.signal, e.weight) for e in env.evaluators]
        lenient = ["crashes are wrong"] if any(e.crash_is_wrong for e in env.evaluators) else []
        self.key = digest(FORMAT, evaluators, tasks.digests[workload.tasks_file], episodes.digests, *lenient)
        self._costly = [evaluator for evaluator in env.evaluators if not evaluator.is_cheap]

    def lookup(self, store: Store) -> Entry | None:
        """A refresh of some of the same episodes may have replaced verdicts since."""
        if (entry := super().lookup(store)) is None:
            return None
        ledgers = [store.ledger(self.name, self._identity(evaluator)) for evaluator in self._costly]
        return entry if entry.metadata.get("verdicts") == self._verdicts_digest(ledgers) else None

    def build(self, job: Job) -> Entry:
        failures: Failures = {}
        with ExitStack() as stack:
            ledgers = {}
            for evaluator in self._costly:
                ledger = ledgers[evaluator.signal] = job.ledger(self.name, self._identity(evaluator))
                stack.enter_context(ledger.opened(job.run_id))
                self._get_verdicts(evaluator, ledger, failures, job)
                ledger.settle(rollout.key for rollout in self._rollouts())
            # With an evaluator's failure in it, the output goes where no later run looks.
            key = digest(self.key, job.run_id) if failures else self.key
            return job.store.put(self.name, key, lambda folder: self._write(folder, ledgers, failures, job))

    def _identity(self, evaluator: LoadedEvaluator) -> str:
        judge = self._judges.get(evaluator.signal)
        return digest(_VERDICT_FORMAT, evaluator.identity, judge and judge.identity)

    def _verdicts_digest(self, ledgers: Collection[Ledger]) -> str | None:
        if not ledgers:
            return None
        content = hashlib.sha256()
        for key in (rollout.key for rollout in self._rollouts()):
            content.update(b"".join(ledger.checksum(key) for ledger in ledgers if key in ledger))
        return content.hexdigest()[:32]

    def _rollouts(self) -> Iterator[_Rollout]:
        with self._tasks.open("rb") as tasks, self._episodes.open("rb") as episodes:
            for task in tasks:
                yield from (_Rollout(task, episode) for episode in islice(episodes, self._workload.attempts))

    def _get_verdicts(self, evaluator: LoadedEvaluator, ledger: Ledger, failures: Failures, job: Job) -> None:
        absent = [key for rollout in self._rollouts() if (key := rollout.key) not in ledger]
        if not absent:
            return
        done = self._total - len(absent)
        judge = evaluator.policy and job.policies.open(evaluator.policy, self._judges[evaluator.signal])
        with job.display.bar(f"{job.stage} {self._env.name}, {evaluator.signal}", self._total) as bar:

            async def ask(rollout: _Rollout) -> None:
                nonlocal done
                task, episode = rollout.parsed()
                if episode.error is None:
                    verdict = await evaluate(evaluator, judge, task, episode)
                    if isinstance(verdict, Failure):
                        failures[evaluator.signal, rollout.key] = verdict
                    else:
                        ledger.add(rollout.key, redact_bytes(json_line(verdict)))
                done += 1
                bar(done, counted(len(failures), "error") if failures else "")

            def ask_for(own: set[str]) -> None:
                job.for_each(
                    (rollout for rollout in self._rollouts() if rollout.key in own), ask, evaluator.concurrency
                )

            produce_once(ledger, absent, ask_for, job.check)

    def _write(self, folder: Path, ledgers: dict[str, Ledger], failures: Failures, job: Job) -> dict[str, Any]:
        from rollflow.statistics import mean_interval, summarize

        evaluators, errors, wrong = self._env.evaluators, Counter[str](), Counter[str]()
        crashed, scored, first_failure = Counter[str](), set[str](), None

        async def verdict(
            evaluator: LoadedEvaluator, rollout: _Rollout, task: Task, episode: Episode
        ) -> Score | Failure:
            if evaluator.is_cheap:
                return await evaluate(evaluator, None, task, episode)
            failure = failures.get((evaluator.signal, rollout.key))
            return failure or Score(**parse_json_line(ledgers[evaluator.signal].read(rollout.key)))

        with (folder / SCORES).open("wb") as file:

            async def write(rollout: _Rollout) -> None:
                nonlocal first_failure
                task, episode = rollout.parsed()
                verdicts = [] if episode.error else [await verdict(e, rollout, task, episode) for e in evaluators]
                outcome = combine(episode, evaluators, verdicts)
                file.write(masked(json_line(outcome)))
                if failed := [found for found in verdicts if isinstance(found, Failure)]:
                    (errors if outcome.error else wrong)[outcome.error or failed[0].message] += 1
                    first_failure = first_failure or failed_on(task, episode, failed[0].trace)
                    crashed[task.id] += bool(outcome.error) and all(found.is_crash for found in failed)
                elif failures and not outcome.error:
                    scored.add(task.id)

            job.for_each(self._rollouts(), write, 1)
        return {
            "figures": summarize(read_outcomes(folder / SCORES)),
            "interval": mean_interval(read_outcomes(folder / SCORES)),
            "errors": dict(errors.most_common(5)),
            "wrong": dict(wrong.most_common(5)),
            "first_failure": first_failure,
            "crashes": {"attempts": crashed.total(), "mixed_tasks": len(scored.intersection(+crashed))},
            "notices": [
                f"the endpoint of {evaluator.signal} {notice}."
                for evaluator in evaluators
                if evaluator.policy
                for notice in job.policies.notices(evaluator.policy)
            ],
            "examples": pick_examples(folder / SCORES),
            "verdicts": self._verdicts_digest(ledgers.values()),
        }

    def _examples(self, entry: Entry) -> dict[int, Example]:
        wanted = {at for _, lines in entry.metadata["examples"] for at in lines}
        lines = islice(
            zip(self._rollouts(), read_outcomes(entry.path / SCORES), strict=True), max(wanted, default=0) + 1
        )
        return {at: (*rollout.parsed(), outcome) for at, (rollout, outcome) in enumerate(lines) if at in wanted}

    def failure(self, entry: Entry) -> StageFailed | None:
        figures, rate = entry.metadata["figures"], self._workload.max_error_rate
        if figures["errors"] <= rate * figures["rollouts"] and figures["mean_reward"] is not None:
            return None
        cause = next(iter(entry.metadata["errors"]), "the rollouts failed")
        first = entry.metadata.get("first_failure") or ""
        # An evaluator that neither raises nor ever gives a score is broken, whatever the replies.
        may_be_wrong = "Traceback" in first or figures["mean_reward"] is not None
        return StageFailed(
            f"{figures['errors']} of {counted(figures['rollouts'], 'attempt')} got no score, and max_error_rate is "
            f"{rate:g}. The rollouts are kept: remove the cause and run again.\nMost often, {cause}"
            + (f"\nThe first failure was on {first}" if first else "")
            + (f"\n{CRASH_REMEDY}" if may_be_wrong and entry.metadata.get("crashes", {}).get("attempts") else "")
        )

    def _error_notices(self, entry: Entry) -> Iterator[str]:
        for error, count in entry.metadata["errors"].items():
            yield f"{counted(count, 'attempt is', 'attempts are')} not scored: {error}"
        for error, count in entry.metadata.get("wrong", {}).items():
            yield f"{counted(count, 'attempt counts', 'attempts count')} as wrong: {error}"
        if first := entry.metadata.get("first_failure"):
            yield f"the first failure was on {first}"
        if (crashes := entry.metadata.get("crashes")) and crashes["mixed_tasks"]:
            yield (
                f"the evaluator's errors follow the model's replies: on {counted(crashes['mixed_tasks'], 'task')} it "
                f"failed for some attempts and not for others. Left out, they flatter the model. {CRASH_REMEDY}"
            )
        elif crashes and crashes["attempts"]:
            yield f"the model's replies may have caused the evaluator's errors. {CRASH_REMEDY}"

    def _notices(self, entry: Entry, job: Job) -> Iterator[str]:
        yield from entry.metadata.get("notices", ())
        if not self.failure(entry):  # Its message says the same.
            yield from self._error_notices(entry)
        for judge in (evaluator for evaluator in self._costly if evaluator.policy and evaluator.policy.base_url):
            ledger = job.store.ledger(self.name, self._identity(judge))
            runs = Counter(ledger.writer_of(key) for rollout in self._rollouts() if (key := rollout.key) in ledger)
            del runs[job.run_id]
            if runs:
                yield (
                    f"{counted(runs.total(), 'verdict was', 'verdicts were')} reused from earlier runs (the oldest: "
                    f"{min(runs)}), and the endpoint of {judge.signal} may have changed since. "
                    "`--refresh score` asks again."
                )

    def report(self, entry: Entry, job: Job) -> Report:
        name, figures = self._env.name, entry.metadata["figures"]
        for notice in self._notices(entry, job):
            job.display.notice(f"{name}: {notice}")
        return Report(
            scores_page(name, entry.metadata, self._examples(entry)),
            summary={"envs": {name: figures}},
            files={f"envs/{name}/{SCORES}": entry.path / SCORES},
            uses=[job.store.ledger_folder(self.name, self._identity(evaluator)) for evaluator in self._costly],
            failure=self.failure(entry),
        )
