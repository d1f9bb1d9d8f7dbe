"""The trainer that a loop sees: it shares each batch among the ranks, and puts their results together."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blocks.backends.local.distributed.cluster import Cluster
from blocks.backends.local.tree.shares import share_out
from blocks.backends.trainer import Pass, PolicyLoss
from blocks.models.weights import Weights
from rollflow.config.schema import ModelConfig, TrainingConfig
from rollflow.records import Sample


class DistributedTrainer:
    def __init__(
        self,
        cluster: Cluster,
        start: Weights,
        model: ModelConfig,
        training: TrainingConfig,
        seed: int,
        tokens: Sequence[int] = (),
    ) -> None:
        self._cluster, self._share_prefixes = cluster, training.share_prefixes
        for name in (start.base, start.adapter):
            if name and Path(name).is_absolute():  # Each machine gets a hub model from the hub.
                cluster.send_model(name)
        self._id: int | None = None
        opened = self._call("open", start, model.for_trainer, training.model_dump(mode="json"), seed, [*tokens])
        self._id, self.weights_held = opened[0][0], [held for _, held in opened]

    def forward_backward(self, samples: Sequence[Sample], loss: PolicyLoss | None = None) -> Pass:
        return self._run("forward_backward", samples, loss)

    def forward(self, samples: Sequence[Sample]) -> Pass:
        return self._run("forward", samples)

    def optim_step(self, learning_rate: float) -> float:
        return self._call("optim_step", learning_rate)[0]

    def save_state(self, folder: Path) -> None:
        self._call("save_state", str(folder.absolute()))

    def load_state(self, folder: Path) -> None:
        self._call("load_state", str(folder.absolute()))

    def save_model(self, folder: Path) -> None:
        self._call("save_model", str(folder.absolute()))

    def _call(self, call: str, *args: Any) -> list[Any]:
        command = {"trainer": self._id, "call": call, "args": args}
        return self._cluster.call(dict.fromkeys(range(self._cluster.size), command))

    def _run(self, call: str, samples: Sequence[Sample], *loss: PolicyLoss | None) -> Pass:
        shares = share_out([_computed(sample) for sample in samples], self._cluster.size, self._share_prefixes)
        batches = ([samples[index] for index in share] for share in shares)
        commands = ({"trainer": self._id, "call": call, "args": [batch, *loss]} for batch in batches)
        parts = [Pass(**result) for result in self._cluster.call(dict(enumerate(commands)))]
        logprobs: list[list[float]] = [[] for _ in samples]
        for share, part in zip(shares, parts, strict=True):
            for index, row in zip(share, part.logprobs, strict=True):
                logprobs[index] = row
        entropy = sum((part.entropy or 0.0) * sum(map(len, part.logprobs)) for part in parts)
        tokens = sum(map(len, logprobs))
        return Pass(sum(part.loss for part in parts), logprobs, entropy / tokens if any(loss) and tokens else None)


def _computed(sample: Sample) -> list[int]:
    """The tokens before the last trained one."""
    return sample.ids[: next((at for at in reversed(range(len(sample.weights))) if sample.weights[at]), 0)]
