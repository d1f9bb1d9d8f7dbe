"""What the stage hands to each of TRL's processes."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from blocks.backends.base import SupervisedData, TrainingRun
from blocks.data.rows.tokenized import TokenizedRows
from blocks.models.weights import Weights
from rollflow.config.schema import ModelConfig, TrainingConfig


@dataclass(frozen=True)
class Work:
    start: Weights
    model: ModelConfig
    training: TrainingConfig
    seed: int
    trainable_tokens: list[int]
    own: dict[str, Any]
    """`[trl_config]`."""
    rows: TokenizedRows
    batches: list[list[int]]
    learning_rates: list[float]
    validation: TokenizedRows | None
    validate_every: int
    states: Path
    checkpoint: Path

    @classmethod
    def of(cls, run: TrainingRun, data: SupervisedData, own: dict[str, Any]) -> "Work":
        settings = (run.start, run.plan.model, run.config.training, run.config.seed, [*run.trainable_tokens], own)
        rows = (data.rows, data.batches, data.learning_rates, data.validation, data.validate_every)
        return cls(*settings, *rows, run.work / "trl", run.checkpoint)

    def to_json(self) -> dict[str, Any]:
        tables = {
            "model": self.model.for_trainer,
            "training": self.training.model_dump(mode="json"),
        }
        return {field.name: getattr(self, field.name) for field in fields(self)} | tables
