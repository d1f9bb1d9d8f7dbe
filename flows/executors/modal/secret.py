"""What a container is told in a Modal Secret: the run files, the blocks that they name, and keys."""

import json
import os
from dataclasses import asdict, dataclass, replace
from itertools import count, takewhile
from typing import Any, Self

from blocks.files import rollflow_home
from blocks.plan import Plan
from blocks.storage import Store
from flows.engine.planning import run_file_schema
from flows.executors.bundle import Bundle
from rollflow import secrets
from rollflow.config.compose import Request, compose
from tasks.planning.planning import make_plan

_VARIABLE = "ROLLFLOW_SECRET_"
_PART_LENGTH = 30_000  # Modal limits the length of one value.
_WANDB = ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")


@dataclass(frozen=True)
class RunSecret:
    bundle: Bundle
    endpoints: dict[str, dict[str, Any]]
    """The endpoint blocks, by name: a container reaches no Prefect server."""

    @classmethod
    def pack(cls, plan: Plan, store: Store) -> Self:
        from huggingface_hub import get_token

        from blocks.prefect.run_blocks import CredentialsBlock, load_block, load_endpoint

        config = plan.config
        blocks = {table.block for table in (config.rollout, config.eval, *config.env) if table.block}
        endpoints = {name: load_endpoint(name) for name in blocks}
        names = [policy.api_key_var for policy in (*plan.policies(), plan.model.vllm)]
        names += _WANDB if "wandb" in config.training.logger else ()
        for block in config.credentials:
            names += load_block(CredentialsBlock, block).variables.get_secret_value()
        variables = {name: os.environ[name] for name in names if name and name in os.environ}
        if token := get_token():
            secrets.remember(variables.setdefault("HF_TOKEN", token))
        bundle = Bundle.pack(plan.composed, store, variables, with_models=False)  # They go by the Volume.
        # A container has its own standing with Modal.
        variables = {name: value for name, value in bundle.variables.items() if not name.startswith("MODAL_")}
        bundle = replace(bundle, variables=variables, credentials=[], store=None, home=str(rollflow_home()))
        return cls(bundle, endpoints)

    def to_variables(self) -> dict[str, str]:
        text = json.dumps(asdict(self))
        starts = range(0, len(text), _PART_LENGTH)
        return {f"{_VARIABLE}{index}": text[start : start + _PART_LENGTH] for index, start in enumerate(starts)}

    @classmethod
    def take_from_environment(cls) -> Self:
        """Removes the variables, so that no command that an agent runs inherits them."""
        parts = takewhile(bool, (os.environ.pop(f"{_VARIABLE}{index}", "") for index in count()))
        found = json.loads("".join(parts))
        return cls(Bundle(**found["bundle"]), found["endpoints"])

    def plan(self, request: Request, scores: bool) -> Plan:
        """Unless it `scores`, the container need not have what the evaluators need, such as a sandbox."""
        composed = compose(request, run_file_schema, self.endpoints.__getitem__)
        if not scores:
            plain = (f"env.{env.name}.evaluator=exact" for env in composed.config.env)
            request = replace(request, overrides=(*request.overrides, *plain))
            composed = compose(request, run_file_schema, self.endpoints.__getitem__)
        return make_plan(composed)
