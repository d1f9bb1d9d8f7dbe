"""The run file's tables for how the model is trained."""

from typing import Literal

from pydantic import Field

from rollflow.config.distributed_table import DistributedConfig
from rollflow.config.table import Amount, Count, NonNegative, Positive, Table, Text


class AsyncConfig(Table):
    """Reinforcement learning with sampling that overlaps training."""

    enable: bool = False
    """Turns it on."""
    mini_batch_size: Positive | None = None
    """Groups in one optimiser step."""
    fwd_bwd_group_size: Positive | None = None
    """Groups in one forward and backward pass."""
    staleness_threshold: Amount = 1.0
    """How many weight versions a rollout may lag. A fraction lets that share of a batch start early."""
    trigger_parameter_sync_step: Positive = 1
    """Optimiser steps between updates of the sampler's weights."""
    partial_rollout: bool = False
    """Lets a rollout continue across a weight update."""


class TrainingConfig(Table):
    """How the model is trained."""

    method: str = "sft"
    """With `group_size` and no `method`, `grpo`."""
    learning_rate: Amount = 1e-4
    """The peak learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The course of the learning rate after warm-up."""
    warmup_steps: NonNegative = 0
    """Steps over which the learning rate rises from 0."""
    weight_decay: Amount = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Amount = 1.0
    """Gradient clipping. 0 is off."""
    epochs: Positive = 1
    """Passes over the data."""
    max_steps: Positive | None = None
    """Trains exactly this many steps, in place of `epochs`."""
    micro_batch_size: Positive | None = None
    """The most rows in one pass; rows share prefixes only within a pass. Default: no limit."""
    share_prefixes: bool = True
    """Computes a prefix that rows of a batch share once. The gradients are the same either way."""
    max_pass_tokens: Positive | None = None
    """Tokens in one forward pass. Lower it if memory runs out. Default: by device."""
    gradient_checkpointing: bool | None = None
    """Trades time for memory. Default: on a GPU."""
    max_length: Positive | None = None
    """Tokens in one row. Default: the model's context length."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What happens to a longer row."""
    train_file: Text | None = None
    """A file of conversations, or a registered dataset, to train on."""
    val_file: Text | None = None
    """The same, for the validation loss."""
    tokenize_and_mask_method: Literal["cumulative", "stepwise"] = "cumulative"
    """In rows without flags, `cumulative` trains every assistant turn and `stepwise` the last."""
    eval_every: Positive | None = None
    """Steps between validations. Default: after each epoch in SFT, and never in reinforcement learning."""
    val_examples: Positive = 32
    """Reinforcement learning: tasks that each environment sets aside for validation."""
    eval_before_train: bool = False
    """Also validates before the first step."""
    save_every: Positive | None = None
    """Steps between resumable checkpoints. Default: about once a minute."""
    logger: list[Literal["console", "tensorboard", "wandb"]] = ["console"]
    """Where the curves go."""
    project_name: Text = "rollflow"
    """The Weights & Biases project."""
    experiment_name: Text | None = None
    """The run's name in TensorBoard and Weights & Biases."""
    group_size: Positive | None = None
    """Reinforcement learning: rollouts for each task. Default: `rollouts_per_example`, else 8."""
    normalize_advantages: bool = True
    """Reinforcement learning: divides GRPO's advantages by the group's standard deviation."""
    loss: Literal["ppo", "importance_sampling"] = "ppo"
    """Reinforcement learning: the clipped or the importance-sampled loss."""
    loss_aggregation: Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"] = "token-mean"
    """Reinforcement learning: how token losses add up."""
    kl_beta: Amount = 0.0
    """Reinforcement learning: weight of the KL penalty."""
    eps_clip: Amount = 0.2
    """Reinforcement learning: the clipping range."""
    eps_clip_high: Amount | None = None
    """Reinforcement learning: its upper side, if different."""
    filter_uniform_groups: bool = True
    """Reinforcement learning: leaves out groups whose rewards are all equal."""
    asynchronous: AsyncConfig = Field(default_factory=AsyncConfig)
    distributed: DistributedConfig = Field(default_factory=DistributedConfig)


class WarmStartConfig(Table):
    """A warm start: SFT before the model learns from its own rollouts."""

    train_file: Text | None = None
    """Conversations to train on first. For reinforcement learning, a teacher's rollouts also serve."""
    learning_rate: Amount | None = None
    """Default: `training.learning_rate`."""
    epochs: Positive = 1
    """Passes over the rows."""
    max_steps: Positive | None = None
    """Trains exactly this many steps, in place of `epochs`."""
    train_batch_size: Positive = 8
    """Rows in one optimiser step."""


class DataConfig(Table):
    """Batch sizes and lengths."""

    train_batch_size: Positive = 8
    """Rows in one optimiser step, rounded up to whole episodes; tasks, in reinforcement learning."""
    val_batch_size: Count = -1
    """Rows in one validation pass. -1 is as in training."""
    max_prompt_length: Positive | None = None
    """Tokens in one prompt to a local model. A longer one ends the episode as a context overflow."""
    max_response_length: Positive | None = None
    """The default of `max_tokens`."""
