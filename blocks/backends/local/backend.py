from contextlib import AbstractContextManager, closing
from importlib.util import find_spec
from typing import Any, cast

from blocks.backends.base import StepBackend, TrainingRun
from blocks.backends.local.checks import check_distributed, check_quantization
from blocks.backends.trainer import Session
from blocks.models.targets import targets_key
from blocks.models.weights import Weights
from blocks.plan import Plan
from rollflow.config.schema import RunFile
from rollflow.errors import Missing


class Local(StepBackend):
    takes_distributed = trains_token_rows = True
    model_keys = ("lora_targets", "quantization")

    def check(self, plan: Plan) -> None:
        check_distributed(plan)
        check_quantization(plan)

    def check_machine(self, plan: Plan) -> None:
        if plan.model.quantization != "none" and not find_spec("bitsandbytes"):
            raise Missing("model.quantization needs bitsandbytes. Run: pip install 'rollflow[qlora]'")

    def estimate_memory(self, plan: Plan) -> dict[str, Any] | None:
        from blocks.backends.local.memory.estimate import estimate_memory

        return estimate_memory(plan)

    def key(self, plan: Plan, config: RunFile, start: Weights) -> list[Any]:
        quantization = plan.model.model_dump(include={"quantization"}, exclude_defaults=True)
        return [*targets_key(start, plan.model), *quantization.items()]

    def open(self, run: TrainingRun) -> AbstractContextManager[Session]:
        from blocks.backends.local.session import LocalSession

        return closing(cast(Any, LocalSession(run)))  # pyright takes no cached property for a protocol's property.
