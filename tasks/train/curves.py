"""Sends training curves to the run folder, TensorBoard and Weights & Biases."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from blocks.backends.base import Point
from blocks.files import json_line
from rollflow.config.schema import TrainingConfig
from rollflow.errors import Missing
from rollflow.secrets import redact


def growing_curve(path: Path) -> Callable[[Point], None]:
    """The curve of a run that is still training, or was stopped. The stage's output replaces it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # A retry sends every point again.

    def keep(point: Point) -> None:
        with path.open("ab") as file:
            file.write(json_line(point))

    return keep


@contextmanager
def curve_loggers(
    training: TrainingConfig, name: str, run_dir: Path, config: Mapping[str, Any]
) -> Iterator[Callable[[Point], None]]:
    with ExitStack() as stack:
        tensorboard = wandb = None
        if "tensorboard" in training.logger:
            from torch.utils.tensorboard import SummaryWriter

            folder = run_dir / "tensorboard" / name.replace("/", "-")
            tensorboard = stack.enter_context(SummaryWriter(str(folder), flush_secs=10))
        if "wandb" in training.logger:
            wandb = _start_wandb(training.project_name, name, run_dir, config)
            stack.callback(wandb.finish)

        def log(point: Point) -> None:
            figures = {key: value for key, value in point.items() if key != "step"}
            if tensorboard:
                for key, value in figures.items():
                    tensorboard.add_scalar(key, value, point["step"])
            if wandb:
                wandb.log(figures, step=point["step"])

        yield log


def _start_wandb(project: str, name: str, folder: Path, config: Mapping[str, Any]) -> Any:
    import wandb

    # Its capture of the console and of the command line could take a secret along.
    settings = wandb.Settings(console="off", silent=True, x_disable_meta=True, x_disable_stats=True)
    try:
        return wandb.init(project=project, name=name, dir=folder, config=dict(config), settings=settings)
    except wandb.Error as error:
        raise Missing(
            f"Weights & Biases did not start: {redact(str(error))} Set WANDB_API_KEY, or WANDB_MODE=offline."
        ) from None
