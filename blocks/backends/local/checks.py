"""What is checked for the local backend before anything is paid for. GPUs are counted in the stage."""

from blocks.backends.base import refuse
from blocks.backends.local.distributed.link import join_token
from blocks.plan import Plan

_TABLE = "training.distributed"


def check_distributed(plan: Plan) -> None:
    table = plan.config.training.distributed
    if table.machines > 1:
        if not table.address:
            remedy = 'Add one, such as "10.0.0.1:29400"'
            refuse(plan, f"{_TABLE}.machines", "it needs an address at which the others join", remedy)
        if not plan.config.stages.train.work_pool:  # A worker has its own variables.
            with plan.gathering(plan.composed.settings["training", "distributed", "machines"].source):
                join_token()
    elif table.address:
        refuse(plan, f"{_TABLE}.address", "there is no other machine to join there", "Set machines, or remove it")
    elif table.strategy == "fsdp" and table.processes == 1:
        refuse(plan, f"{_TABLE}.strategy", "one process has none to shard with", "Raise processes, or use ddp")


def check_quantization(plan: Plan) -> None:
    if plan.model.quantization == "none":
        return
    if plan.has_rl:
        why = "reinforcement learning samples from the unquantised base, which is another policy and a second copy"
        refuse(plan, "model.quantization", why, "Remove it: the trainer and the built-in sampler then share one copy")
    if plan.config.training.distributed.strategy == "fsdp":
        refuse(plan, "model.quantization", "FSDP does not shard 4-bit weights", f'Set {_TABLE}.strategy = "ddp"')
