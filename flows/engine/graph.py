"""A run as data: its stages, and whose outputs each needs. The run, the dry run and a worker all read this."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from blocks.plan import EnvPlan, Plan
from flows.engine.sharing import swept_settings
from rollflow.config.schema import StageConfig
from tasks.stage import Stage

T = TypeVar("T")
VALIDATION = "validation"


@dataclass(eq=False)
class Node:
    name: str
    make: Callable[..., Stage]
    """Is called with the plan, the environment if there is one, and the outputs of `inputs`."""
    inputs: "Sequence[Node | list[Node]]"
    plan: Plan
    """Of this node's round and trial."""
    env: EnvPlan | None
    after: "Node | None"
    """A stage to wait for, whose output is not needed."""
    side: str | None
    """In the gate: the model that this is for, `incumbent` or `candidate`. For a sweep's comparison, `validation`."""
    id: str = ""
    """The same on a worker, though that may lack some environments."""
    trials: list[int] = field(default_factory=list)
    """Those of a sweep that use it."""

    @property
    def title(self) -> str:
        part, side = (VALIDATION, None) if self.side == VALIDATION else (self.side and "gate", self.side)
        words = (part, self.name, self.env and self.env.name, side)
        return " ".join(filter(None, words)) + self.plan.trial_suffix + self.plan.round_suffix

    @property
    def owner(self) -> str:
        """The stage that users know this as: `promote`, for the gate's nodes and for those that pick a trial."""
        return "promote" if self.side or self.name == "sweep" else self.name

    @property
    def may_fail(self) -> bool:
        """Whether the run goes on if this cannot finish, without the trials that use it."""
        return bool(self.plan.trial) and self.name in ("curate", "train")

    @property
    def settings(self) -> StageConfig:
        return getattr(self.plan.config.stages, self.owner)

    @property
    def work_pool(self) -> str | None:
        """Where promote has no pool, the gate uses those of rollout and score."""
        if self.owner == self.name:
            return self.settings.work_pool
        if self.env is None:
            return None
        policy = self.env.main and self.env.main.policy
        # A pool that only calls a teacher's endpoint may have no room for a model.
        is_able = self.name != "rollout" or not (policy and policy.base_url)
        return self.settings.work_pool or (self.plan.work_pools.get(self.name) if is_able else None)

    @property
    def folder(self) -> Path:
        """Where its files go in the run folder."""
        return self.plan.round_folder / {None: "", VALIDATION: VALIDATION}.get(self.side, f"gate/{self.side}")

    def is_refreshed(self, asked: Collection[str]) -> bool:
        return self.name in asked or (self.env is not None and self.owner in asked)

    def gather(self, output_of: "Callable[[Node], T]") -> list[Any]:
        """`inputs`, with each node's output in its place."""
        return [list(map(output_of, item)) if isinstance(item, list) else output_of(item) for item in self.inputs]

    def stage(self, outputs: Sequence[Any]) -> Stage:
        return self.make(self.plan, *([self.env] if self.env else []), *outputs)

    def describe(self) -> dict[str, Any]:
        """How a summary names it."""
        round = self.plan.round if self.plan.round_suffix else None
        names = {"name": self.name, "env": self.env and self.env.name, "side": self.side, "round": round}
        return {key: value for key, value in (names | {"trial": self.plan.trial}).items() if value}


@dataclass
class Graph:
    plan: Plan
    nodes: list[Node] = field(default_factory=list)
    """Each comes after its inputs."""
    waits_for: Node | None = None
    """The default of `after`."""
    _shareable: list[tuple[Any, Node]] = field(default_factory=list)

    def add(
        self,
        name: str,
        make: Callable[..., Stage],
        *inputs: Node | list[Node],
        env: EnvPlan | None = None,
        after: Node | None = None,
        side: str | None = None,
    ) -> Node:
        """Gives an earlier trial's node, if this would be the same."""
        plan, kind = self.plan, (name, env and env.name, side, self.plan.round)
        node = Node(name, make, inputs, plan, env, after or self.waits_for, side)
        if plan.trial and not side:
            work = (kind, make, inputs, swept_settings(name, make, plan, env))
            node = next((earlier for its_work, earlier in self._shareable if its_work == work), node)
            self._shareable += [] if node.id else [(work, node)]
        if not node.id:
            alike = (n for n in self.nodes if (n.name, n.env and n.env.name, n.side, n.plan.round) == kind)
            node.id = f"{node.title} #{sum(not plan.trial or plan.trial in n.trials for n in alike)}"
            self.nodes.append(node)
        node.trials += [plan.trial] if plan.trial and plan.trial not in node.trials else []
        return node

    def each_trial(self) -> Iterator[Plan]:
        """Nodes are added to each in turn. A run without a sweep is its own one trial."""
        run = self.plan
        for trial in run.trials or [run]:
            self.plan = replace(trial, round=run.round) if run.trials else run
            yield self.plan
        self.plan, self.waits_for = run, None
        for _, node in self._shareable:
            if len(node.trials) == len(run.trials):
                node.plan = replace(node.plan, trial=0)
        self._shareable = []

    def next_round(self) -> bool:
        """Whether there is one. Nodes are then added to it."""
        self.plan = replace(self.plan, round=self.plan.round + 1)
        return self.plan.round <= self.plan.config.rounds

    def gate_of(self, promotion: Node) -> list[Node]:
        return [node for node in self.nodes if node.side and node.plan is promotion.plan]


Flow = Callable[[Graph, Plan], object]


def build(flow: Flow, plan: Plan) -> Graph:
    flow(graph := Graph(plan), plan)
    return graph


def flat(inputs: Sequence[Any]) -> Iterator[Any]:
    for item in inputs:
        yield from item if isinstance(item, list) else [item]


def with_gate_inside(stages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a summary, which lists the gate's nodes under promote and validation under sweep, as their own work."""
    listed, parts = [stage for stage in stages if "side" not in stage], defaultdict(list)
    for stage in (stage for stage in stages if "side" in stage):
        parts["sweep" if stage["side"] == VALIDATION else "promote", stage.get("round")].append(stage)
    for (name, number), inner in parts.items():
        owner = next((stage for stage in listed if (stage["name"], stage.get("round")) == (name, number)), None)
        if owner is None:  # A failure kept it from starting.
            listed.append(owner := {"name": name, **({"round": number} if number else {}), "cached": False})
        owner["gate" if name == "promote" else VALIDATION] = inner
        if any(stage.get("cached") is False for stage in inner if "env" in stage):
            owner["cached"] = False
        if "seconds" in inner[0]:
            owner["seconds"] = round(sum(stage.get("seconds", 0) for stage in (owner, *inner)), 2)
        owner |= next(({"error": stage["error"]} for stage in inner if "error" in stage), {})
    return listed
