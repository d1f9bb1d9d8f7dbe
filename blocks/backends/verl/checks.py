"""What is checked for `verl` before anything is paid for."""

from blocks.backends.base import refuse
from blocks.backends.verl.settings import Settings, Shape, reinforcement, supervised
from blocks.backends.verl.table import VerlConfig
from blocks.plan import Plan
from rollflow.errors import BadInput


def check_environments(plan: Plan) -> None:
    envs = [env for env in plan.envs if env.rl and (env.weight or env.validation)]
    for env in envs:
        if env.agent.reads_whole_task:
            raise BadInput(
                f"{env.name}: verl's reinforcement learning takes the chat agent alone: one prompt, one reply. "
                "Use backend=local for this agent, or training.method=sft, which takes any."
            )
    rl = {env.name: env.rl for env in envs if env.rl and env.weight}
    sizes = {name: workload.attempts for name, workload in rl.items()}
    temperatures = {name: workload.sampling["temperature"] for name, workload in rl.items()}
    for what, values in (("group size", sizes), ("temperature", temperatures)):
        if len(set(values.values())) > 1:
            found = ", ".join(f"{name} has {value}" for name, value in values.items())
            raise BadInput(f"verl has one {what} for all environments, but {found}. Make them equal.")
    rollouts, gpus = plan.config.data.train_batch_size * max(sizes.values(), default=0), VerlConfig.of(plan.config).gpus
    if rollouts % gpus:
        raise BadInput(
            f"verl cannot share a step's {rollouts} rollouts equally among {gpus} GPUs. "
            "Change data.train_batch_size, training.group_size or verl_config.gpus."
        )


def trainers_of(plan: Plan) -> dict[str, Settings]:
    trainers = {"verl_config.sft_overrides": supervised(plan.sft_config(), Shape())} if plan.has_sft else {}
    return trainers | ({"verl_config.rl_overrides": reinforcement(plan.config, Shape())} if plan.has_rl else {})


def check_settings(plan: Plan) -> None:
    config, training = plan.config, plan.config.training
    by_tokens = ("verl cuts passes by tokens", "Use training.max_pass_tokens")
    if training.lr_schedule == "linear":
        refuse(plan, "training.lr_schedule", "verl has no linear schedule", "Use constant or cosine")
    if plan.model.dtype == "float32":
        refuse(plan, "model.dtype", "verl computes and merges in bfloat16", "Use auto or bfloat16")
    if training.micro_batch_size:
        refuse(plan, "training.micro_batch_size", *by_tokens)
    if plan.has_rl and training.asynchronous.enable:
        refuse(plan, "training.asynchronous.enable", "verl is run on policy", "Turn it off, or use backend=local")
    if plan.has_rl and training.asynchronous.fwd_bwd_group_size:
        refuse(plan, "training.asynchronous.fwd_bwd_group_size", *by_tokens)
    if not plan.has_rl and training.eval_before_train:
        refuse(plan, "training.eval_before_train", "verl's SFT trainer validates only after a step", "Remove it")
    if plan.has_rl and training.kl_beta and plan.model.lora_rank and (plan.has_sft or config.rounds > 1):
        why = "verl measures it from the base model, not from the adapter that SFT or an earlier round leaves"
        refuse(plan, "training.kl_beta", why, "Set it to 0, or set model.lora_rank = 0")
    for key, settings in trainers_of(plan).items():
        for clash in settings.clashes():
            remedy = "Remove it, and use the run file's own key if there is one: see docs/backends.md"
            refuse(plan, key, f"{clash} is Rollflow's to decide", remedy)


def name_idle_keys(plan: Plan) -> None:
    idle = {
        ("training", "share_prefixes"): plan.config.training.share_prefixes and "verl computes each row in full",
        ("data", "val_batch_size"): plan.has_sft and "verl validates in batches of the training size",
        ("verl_config", "rl_overrides"): not plan.has_rl and "the method is sft",
        ("verl_config", "sft_overrides"): not plan.has_sft and "the run has no SFT",
    }
    for key, reason in idle.items():
        if reason and key in plan.composed.settings:
            plan.notices.append(f"No effect: {'.'.join(key)} ({reason}).")
