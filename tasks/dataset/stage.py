from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Self

from blocks.data.notices import Notices
from blocks.data.rows import RowWriter, read_rows, sample_row
from blocks.files import json_line
from blocks.job import Job
from blocks.models.lineage import Ancestry, Lineage
from blocks.models.registry import trained_checkpoint
from blocks.plan import EnvPlan, Plan, Workload
from blocks.storage import Entry, Store
from blocks.storage.run_folder import read_tasks
from rollflow import markdown
from rollflow.digests import digest, file_digest
from rollflow.errors import BadInput
from rollflow.overlap import QuestionIndex
from rollflow.questions import Question
from rollflow.records import Task
from rollflow.secrets import is_masked, masked, unmasked
from rollflow.wording import counted
from tasks.dataset import splits
from tasks.stage import Report, Stage
from tasks.stored_tasks import QUESTIONS, TRAINING, questions_in

FORMAT = 4
_SAMPLES_SHOWN = 3
_KEYED_AS = {"rl": "practice"}  # As in release 1, whose entries are still found.
_PURPOSES = {"gate": "held-out", "eval": "evaluation", "validation": "validation"}


class LoadTasks(Stage):
    """Its output holds the tasks of each of the environment's workloads."""

    name = "dataset"

    def __init__(self, plan: Plan, env: EnvPlan, training_file: Entry | None = None) -> None:
        self._env, self._training_file = env, training_file
        self._seed = plan.config.seed if env.splits.shuffle else 0
        self._workloads = [workload for workload in (env.main or env.rl, env.gate, env.validation) if workload]
        start = trained_checkpoint(str(plan.model.name)) if plan.trains else None
        self._ancestry = Lineage().ancestry(start) if start else Ancestry()
        self.key = digest(
            FORMAT,
            [source and source.signature for source in (env.source, env.held_out_source)],
            asdict(env.splits),
            [(_KEYED_AS.get(w.phase, w.phase), w.num_examples, w.task_indices) for w in self._workloads],
            self._seed,
            training_file and training_file.digests[f"{QUESTIONS}/{TRAINING}"],
            self._ancestry.sets,
        )

    def build(self, job: Job) -> Entry:
        return job.store.put(self.name, self.key, lambda folder: self._write(folder, job.check))

    def preview(self, scratch: Store) -> Entry | None:
        if any(source and source.remote for source in (self._env.source, self._env.held_out_source)):
            return None
        return scratch.put(self.name, self.key, lambda folder: self._write(folder, lambda: None))

    def lookup(self, store: Store) -> Entry | None:
        """A task that holds a secret can be sent only while that secret is known."""
        entry = super().lookup(store)
        files = (entry.path / name for name in entry.digests) if entry and entry.metadata["has_secrets"] else ()
        return None if any(is_masked(unmasked(file.read_bytes())) for file in files) else entry

    def _write(self, folder: Path, check: Callable[[], None]) -> dict[str, Any]:
        env, counts, notices, with_secrets = self._env, {}, [], 0
        for workload, tasks in self._sides(notices):
            count = 0
            with ExitStack() as stack:
                file = stack.enter_context((folder / workload.tasks_file).open("wb"))
                questions = env.gate and stack.enter_context(_questions_file(folder, workload.tasks_file))
                for task in tasks:
                    check()
                    file.write(line := masked(json_line(task.to_json())))
                    if questions:
                        questions.write(masked(json_line(Question.of_task(task))))
                    count, with_secrets = count + 1, with_secrets + is_masked(line)
            what = _PURPOSES.get(workload.phase, "training")
            if count == 0:
                raise BadInput(
                    f"{env.name} has no {what} task left once training and held-out tasks are kept apart. "
                    + "".join(f"{notice} " for notice in notices)
                    + "Give it held-out tasks of its own with `val`."
                )
            if count < workload.num_examples:
                are = "is" if count == 1 else "are"
                notices.append(f"{workload.num_examples} {what} tasks were asked for, and there {are} {count}.")
            counts[what] = count
        if with_secrets:
            notices.append(
                f"A secret stands in {counted(with_secrets, 'task')}. It is sent and scored as it is, and masked in "
                "stored files and training rows."
            )
        for source in filter(None, (env.source, env.held_out_source)):
            notices += source.notices
        return {"counts": counts, "notices": list(dict.fromkeys(notices)), "has_secrets": bool(with_secrets)}

    def _sides(self, notices: list[str]) -> Iterator[tuple[Workload, Iterable[Task]]]:
        env = self._env
        if env.gate is None:
            assert env.main is not None
            yield env.main, self._take(splits.for_evaluation(env)(), env.main)
            return
        trainee = env.main or env.rl
        train, held_out = splits.for_training(env) if trainee else (None, splits.for_evaluation(env))
        gated = list(self._take(self._untrained(held_out(), notices), env.gate))
        yield env.gate, gated
        if trainee and train:
            # The rest of the held-out side is kept clean too, for a later gate that takes more of it.
            exact, index = {task.bare_fingerprint for task in held_out()}, _index_of(gated)

            def is_held_out(task: Task) -> bool:
                return task.bare_fingerprint in exact or bool(index.matches(Question.of_task(task)))

            tasks = _without(train(), is_held_out, "also held out, and not trained on.", notices)
            if env.validation:
                tasks, validation = splits.set_aside(list(tasks), env.validation.num_examples)
                yield env.validation, self._take(validation, env.validation)
            yield trainee, self._take(tasks, trainee)

    def _untrained(self, tasks: Iterator[Task], notices: list[str]) -> Iterator[Task]:
        trained: dict[str, Iterable[Question]] = {}
        if self._training_file:
            trained["also in the training file"] = questions_in(self._training_file, TRAINING)
        if self._ancestry.sets:
            trained["in the training data of this model or an ancestor"] = Lineage().questions(self._ancestry)
        for why, questions in trained.items():
            listed = list(tasks)
            if asked := _index_of(listed).asked_by(questions):
                notices.append(f"{counted(len(asked), 'task is', 'tasks are')} {why}, and not used for promotion.")
            tasks = iter([task for at, task in enumerate(listed) if at not in asked])
        return tasks

    def _take(self, tasks: Iterator[Task], workload: Workload) -> Iterator[Task]:
        return splits.take(tasks, workload, self._env.splits.shuffle, self._seed)

    def report(self, entry: Entry, job: Job) -> Report:
        name = self._env.name
        for notice in entry.metadata["notices"]:
            job.display.notice(f"{name}: {notice}")
        if self._ancestry.warning:
            job.display.notice(self._ancestry.warning)
        return Report(
            markdown.document(
                f"# Tasks of {markdown.escape(name)}",
                markdown.table(["purpose", "tasks"], entry.metadata["counts"].items()),
                markdown.bullets(entry.metadata["notices"]),
                *(block for workload in self._workloads for block in _samples(entry, workload)),
            ),
            files={f"envs/{name}/{file}": entry.path / file for file in entry.digests if "/" not in file},
        )


def _samples(entry: Entry, workload: Workload) -> Iterator[str]:
    yield f"## First {_PURPOSES.get(workload.phase, 'training')} tasks"
    for task in islice(read_tasks(entry.path / workload.tasks_file), _SAMPLES_SHOWN):
        answer = "" if task.answer is None else f" · expected {markdown.escape(task.answer, 300)}"
        yield f"**Task** {markdown.escape(task.id, 100)}{answer}"
        yield markdown.conversation(task.messages)


def _index_of(tasks: list[Task]) -> QuestionIndex:
    return QuestionIndex(list(map(Question.of_task, tasks)))


def _questions_file(folder: Path, name: str) -> BinaryIO:
    (folder / QUESTIONS).mkdir(exist_ok=True)
    return (folder / QUESTIONS / name).open("wb")


def _without(tasks: Iterator[Task], is_dropped: Callable[[Task], bool], why: str, notices: list[str]) -> Iterator[Task]:
    dropped, position = 0, len(notices)
    for task in tasks:
        if is_dropped(task):
            dropped += 1
            notices[position : position + 1] = [f"{counted(dropped, 'training task is', 'training tasks are')} {why}"]
        else:
            yield task


class LoadTrainingFile(Stage):
    """Checks `training.train_file` or `val_file`, before any model loads, and stores it as rows."""

    name = "dataset"

    def __init__(self, plan: Plan, path: Path) -> None:
        if path.is_dir():
            raise BadInput(f"{path} is a folder. Name a Parquet, JSON Lines, JSON or CSV file.")
        self._path, self._training = path, plan.config.training
        self.key = digest(FORMAT, "rows", file_digest(path), path.name, self._training.tokenize_and_mask_method)

    @classmethod
    def for_training(cls, plan: Plan) -> Self:
        assert plan.train_file is not None
        return cls(plan, plan.train_file)

    @classmethod
    def for_validation(cls, plan: Plan) -> Self:
        assert plan.val_file is not None
        return cls(plan, plan.val_file)

    def build(self, job: Job) -> Entry:
        return job.store.put(self.name, self.key, lambda folder: self._write(folder, job.check))

    def preview(self, scratch: Store) -> Entry | None:
        return scratch.put(self.name, self.key, lambda folder: self._write(folder, lambda: None))

    def _write(self, folder: Path, check: Callable[[], None]) -> dict[str, Any]:
        count, notices = 0, Notices()
        with RowWriter(folder / "rows.parquet") as writer, _questions_file(folder, TRAINING) as questions:
            for place, row in read_rows(self._path, self._training.tokenize_and_mask_method, notices):
                check()
                # Later stages then name the user's own line.
                row.source_run = place.replace(str(self._path), self._path.name)
                writer.write(row)
                questions.write(masked(json_line(Question.of_messages(row.messages))))
                count += 1
        if count == 0:
            raise BadInput(f"{self._path} holds no rows, so there is nothing to train on. Add some.")
        said = [notice.replace(str(self._path), self._path.name) for notice in notices.sentences()]
        return {"rows": count, "content_digest": writer.content_digest, "notices": said}

    def report(self, entry: Entry, job: Job) -> Report:
        heading = f"# {markdown.escape(self._path.name)}: {counted(entry.metadata['rows'], 'row')}"
        row, notices = sample_row(entry.path / "rows.parquet"), entry.metadata["notices"]
        for notice in notices:
            job.display.notice(f"{self._path.name}: {notice}")
        mask = markdown.loss_mask(row.messages if row else [])
        return Report(
            markdown.document(heading, markdown.bullets(notices), "## A sample loss mask", mask),
            files={f"data/{self._path.name}.parquet": entry.path / "rows.parquet"},
        )
