"""The kinds of file that verifiers' tools read. One key can mean different things in two of them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rollflow.config.dialects import RUN_FOLDER, VERIFIERS_OWNER, Dialect, Refusal
from rollflow.config.documents import Document, Key
from rollflow.config.settings import Setting, Settings
from rollflow.errors import BadInput

_NO_UPLOADS = "Rollflow uploads no results"
_OWN_PROCESS = "each environment runs in one process of its own"
_HOSTED = "it is for Prime Intellect's hosted training"
_HELD_OUT = "each environment's held-out tasks are evaluated at promotion; [val] validates during training"
_FILTERS = "only groups whose rewards are all equal are left out: see training.filter_uniform_groups"
_SELECT = Refusal('Rollflow picks tasks by position only. Set eval.task_indices, as in "2,5-8"')
_NO_ATTRIBUTES = Refusal("Rollflow sets no attributes on a loaded environment. Pass the values in `args`")
_V1_IN_RL = Refusal("Rollflow takes a verifiers.v1 taskset as `id`, its settings as `args`, and the rest as `args.env`")


def _classic_values(key: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    inner = key[2:] if key[0] == "env" else key
    scope = key[: len(key) - len(inner)]
    if inner == ("header",):
        lines = value if isinstance(value, list) else [value]
        if not all(isinstance(line, str) and ":" in line for line in lines):
            raise ValueError('must be a list of texts such as "Name: value"')
        for name, _, text in (line.partition(":") for line in lines):
            yield (*scope, "headers", name.strip()), text.strip()
        return
    yield key, value
    if inner in (("sampling", "enable_thinking"), ("sampling_args", "enable_thinking")):
        yield (*key[:-1], "extra_body", "chat_template_kwargs", "enable_thinking"), value  # Where vLLM reads it.


def _v1_values(key: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    if key == ("env", "taskset", "id") and isinstance(value, str) and "/" not in value:
        value = f"{VERIFIERS_OWNER}/{value}"  # The catalog has a gsm8k too.
    yield key, value


def _rl_values(key: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    yield key, value
    if key[0] == "wandb":
        yield ("training", "logger"), ["console", "wandb"]


CLASSIC = Dialect(
    "Eval files with `[[eval]]`",
    keys={
        "sampling": "eval.sampling_args",
        "shuffle_seed": "seed",
        "taskset": "run.dataset.args.config.taskset",
        "harness": "run.dataset.args.config.harness",
        "env[].taskset": "env[].args.config.taskset",
        "env[].harness": "env[].args.config.harness",
    },
    ignored={
        "env[].shuffle_seed": "the run's `seed` orders every environment",
        **{
            scope + name: why
            for scope in ("", "env[].")
            for name, why in {
                "independent_scoring": "each rollout is scored by itself",
                "num_workers": _OWN_PROCESS,
                "disable_env_server": _OWN_PROCESS,
                "state_columns": "the reward and the metrics are all that is kept of a rollout's state",
                "header_from_state": "headers are the same for every rollout",
                "headers_from_state": "headers are the same for every rollout",
                "save_to_hf_hub": _NO_UPLOADS,
                "hf_hub_dataset_name": _NO_UPLOADS,
            }.items()
        },
    },
    refused={"extra_env_kwargs": _NO_ATTRIBUTES, "env[].extra_env_kwargs": _NO_ATTRIBUTES},
    values=_classic_values,
)

V1 = Dialect(
    "Eval files with `[env.taskset]`",
    keys={
        "env.taskset.id": "env[].id",
        "env.taskset": "env[].args",
        "env": "env[].args.env",
        "client.base_url": "eval.base_url",
        "client.api_key_var": "eval.api_key_var",
        "client.headers": "eval.headers",
        "client.timeout.read": "eval.request_timeout",
        "sampling": "eval.sampling_args",
        "num_tasks": "eval.max_examples",
        "batch_size": "eval.max_examples",
        "select.limit": "eval.max_examples",
        "select.shuffle": "eval.shuffle",
        "select.seed": "seed",
        "num_rollouts": "eval.attempts",
        "group_size": "eval.attempts",
    },
    ignored={
        **{
            f"client.timeout.{phase}": "request_timeout limits the whole call" for phase in ("connect", "write", "pool")
        },
        "serve": _OWN_PROCESS,
        "rich": "Rollflow has its own display",
        "push": _NO_UPLOADS,
        "run.attach": _NO_UPLOADS,
        "run.name": RUN_FOLDER,
        "run.dir": RUN_FOLDER,
        "clean": "finished rollouts are reused unless you pass --refresh rollout",
    },
    refused={
        "client.type": Refusal("Rollflow calls an endpoint's chat completions. Remove the key", unless="eval"),
        "client.headers_from_env": Refusal("Rollflow reads only the key from a variable. Set client.headers"),
        "select.include": _SELECT,
        "select.exclude": _SELECT,
        "select.skip": _SELECT,
        "dry_run": Refusal("A dry run is asked for on the command line. Remove the key, and pass --dry-run"),
    },
    values=_v1_values,
)

RL = Dialect(
    "RL files",
    keys={
        "max_steps": "training.max_steps",
        "rollouts_per_example": "training.group_size",
        "learning_rate": "training.learning_rate",
        "lora_alpha": "model.lora_alpha",
        "max_inflight_rollouts": "rollout.concurrency",
        "sampling.max_tokens": "rollout.max_tokens",
        "sampling.temperature": "rollout.temperature",
        "sampling.enable_thinking": "model.template_args.enable_thinking",
        "sampling.reasoning_effort": "model.template_args.reasoning_effort",
        "sampling.extra_body.chat_template_kwargs": "model.template_args",
        "sampling.extra_body": "rollout.sampling_args",
        "sampling": "rollout.sampling_args",
        "env[].ratio": "env[].weight",
        "env[].group_size": "env[].rollouts_per_example",
        "eval.num_examples": "eval.max_examples",
        "eval.rollouts_per_example": "eval.attempts",
        "eval.sampling": "eval.sampling_args",
        "val.interval": "training.eval_every",
        "val.num_examples": "training.val_examples",
        "buffer.online_difficulty_filtering": "training.filter_uniform_groups",
        "checkpoints.interval": "training.save_every",
        "wandb.project": "training.project_name",
        "wandb.name": "training.experiment_name",
    },
    ignored={
        **{f"eval.{name}": _HELD_OUT for name in ("interval", "eval_base_model", "skip_first_step", "env")},
        "val.rollouts_per_example": "validation makes as many attempts as [eval]",
        **{f"buffer.{level}_{what}": _FILTERS for level in ("easy", "hard") for what in ("threshold", "fraction")},
        **dict.fromkeys(("buffer.seed", "pre_batch_filters", "post_batch_filters"), _FILTERS),
        **dict.fromkeys(
            ("max_async_level", "oversampling_factor"), "[training.asynchronous] sets what is sampled ahead"
        ),
        "trajectory_strategy": "turns are merged wherever the tokens allow",
        **dict.fromkeys(("env_file", "env_files"), "Rollflow reads no such file; export its variables"),
        "wandb.entity": "set the variable WANDB_ENTITY",
        "name": "promote.name names the model",
        **dict.fromkeys(("checkpoints.keep_cloud", "adapters", "infrastructure", "cluster_name", "tailscale"), _HOSTED),
    },
    refused={
        "loss": Refusal('To learn from a teacher, name it in [rollout] and set training.method = "sft"', unless="rl"),
        "teacher": Refusal("A teacher is named in [rollout], with its model, base_url and api_key_var"),
        "checkpoint_id": Refusal("That checkpoint is on Prime Intellect. Download it, and give its folder as `model`"),
        "run_config": Refusal("It holds prime-rl's own settings. Write their counterparts in [training]"),
        "sampling.temp_scheduler": Refusal("The temperature is constant here. Set sampling.temperature"),
        "env[].version": Refusal("Put the version in the id, as owner/name@version"),
        "env[].taskset": _V1_IN_RL,
        "env[].harness": _V1_IN_RL,
    },
    values=_rl_values,
)

DIALECTS = (CLASSIC, V1, RL)
RL_COMPUTED = {
    "batch_size": "`data.train_batch_size`, once divided by `rollouts_per_example`",
    "buffer.env_ratios": "each environment's `weight`",
}
_RL_DEFAULTS = {"max_steps": 100, "group_size": 8}
_RL_BATCH_SIZE = 128

_OTHER_TRAINER = (
    "configures another trainer, such as prime-rl, whose files Rollflow does not read. Write the model in [model], "
    "each environment in an [[env]], and the training in [training]"
)
_OLD_V1 = "is the form that verifiers dropped in 0.3. Write [env.taskset] and [env.agent.harness]"
_OTHER_FILES = {
    **dict.fromkeys(("gepa", "reflection_model"), "is for GEPA, which optimises a prompt. Rollflow trains weights"),
    **dict.fromkeys(("orchestrator", "trainer", "inference", "optim", "ckpt"), _OTHER_TRAINER),
    "compute_environment": "makes this a config of Accelerate, not a run file. Name a run file instead",
    "endpoint": "makes this a list of endpoints, not a run file. Name it in a run file's endpoints_path",
}


def dialect_of(documents: list[Document]) -> Dialect:
    """Of a run file together with its bases. Refuses the files of tools that do another job."""
    data: dict[str, Any] = {}
    for document in documents:
        data |= document.data
        _refuse_other_files(document)
    if isinstance(data.get("eval"), list) or "ablation" in data:
        return CLASSIC
    tables = (document.data.get("env") for document in documents)
    if isinstance(data.get("env"), dict) and any(isinstance(table, dict) and "taskset" in table for table in tables):
        return V1
    # max_steps alone is as likely a misplaced training.max_steps, which says nothing of the method.
    has_rl_keys = "batch_size" in data or ("max_steps" in data and data.keys() & {"rollouts_per_example", "sampling"})
    return RL if has_rl_keys and isinstance(data.get("model"), str) else Dialect()


def _refuse_other_files(document: Document) -> None:
    data = document.data
    reasons: dict[tuple[str, ...], str] = {(name,): why for name, why in _OTHER_FILES.items()}
    if not data.keys() & {"eval", "ablation"}:
        reasons[("taskset",)] = _OLD_V1
    if isinstance(data.get("eval"), Mapping) and "source" in data["eval"]:
        reasons["eval", "source"] = "is prime-rl's. Write each source as a file with [env.taskset], or as an [[env]]"
    for key, why in reasons.items():
        if key[0] in data:
            raise BadInput(f"{document.place(key)}: {'.'.join(key)} {why}.")


def finish_rl(settings: Settings) -> str:
    """Works out what depends on several keys, once overrides are in. Gives the notice that says how it was read."""
    origin = replace(settings.get(("model", "name")) or next(iter(settings.values())), written_as=())
    origin = replace(origin, source="the default of an RL file")
    for name, value in _RL_DEFAULTS.items():
        if ("training", name) not in settings:
            settings.put(("training", name), replace(origin, value=value))
    _share_out(settings)
    batch = settings.pop(("batch_size",), replace(origin, value=_RL_BATCH_SIZE))
    group, tasks = settings.value("training", "group_size"), settings.get(("data", "train_batch_size"))
    if type(group) is int and group > 0 and (tasks is None or tasks.rank < batch.rank):
        if type(batch.value) is not int or batch.value < 1 or batch.value % group:
            raise BadInput(
                f"{batch.source}: batch_size counts rollouts, so it must be a multiple of rollouts_per_example "
                f"({group}), not {batch.value!r}."
            )
        settings.put(("data", "train_batch_size"), replace(batch, value=batch.value // group))
    size = settings.value("data", "train_batch_size")  # Neither this nor `group` is yet known to be a number.
    return (
        f"This is read as one of verifiers' RL files: {size} {'task' if size == 1 else 'tasks'} a step, with "
        f"{group} {'rollout' if group == 1 else 'rollouts'} each. "
        "`rollflow train` uses its own backend, loss and defaults; nothing goes to Prime Intellect."
    )


def _share_out(settings: Settings) -> None:
    ratios: Setting | None = settings.pop(("buffer", "env_ratios"), None)
    if ratios is None:
        return
    if not isinstance(ratios.value, list) or len(ratios.value) != settings.env_count():
        raise BadInput(f"{ratios.source}: buffer.env_ratios must list one number for each [[env]].")
    for index, ratio in enumerate(ratios.value):
        if ("env", index, "weight") not in settings:
            settings.put(("env", index, "weight"), replace(ratios, value=ratio))
