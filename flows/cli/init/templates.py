"""The files of a new project."""

import json
import math

from flows.cli.init.data import OWN_EVALUATOR, Data

TRAIN, TEST = "data/train.jsonl", "data/test.jsonl"
_BATCH, _FEWEST_STEPS, _MOST_EPOCHS = 4, 32, 5

_RUN_FILE = """\
# Train with `rollflow train run.toml`. Any key can follow it, as in `training.epochs=3`.
# The files in data/ were made from {origin}. They are copies: edit them, or add lines.

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"   # trains on a laptop; any Hugging Face id or folder will do
lora_rank = 8                                  # 0 trains all the weights

{training}
[eval]                                         # before and after training, on the held-out tasks
temperature = 0
max_tokens = {max_tokens}

[promote]                                      # only if the trained model scores clearly better
name = "{name}"
"""

_SUPERVISED = """\
[training]
train_file = "{train}"
epochs = {epochs}
learning_rate = 1.5e-3                         # about 2e-4 suits models of several billion parameters
lr_schedule = "linear"

[data]
train_batch_size = {batch}

[[env]]                                        # the held-out tasks, and how a reply is scored
name = "test"
id = "{test}"
evaluator = {evaluator}
"""

_REINFORCED = """\
[[env]]                                        # the prompts, and how a reply is scored
name = "prompts"
id = "{train}"
val = "{test}"
evaluator = {evaluator}

[rollout]
max_tokens = {max_tokens}

[training]
method = "grpo"
group_size = 8                                 # replies to each prompt, which are compared with each other
max_steps = 10
learning_rate = 5e-4                           # about 2e-5 suits models of several billion parameters

[data]
train_batch_size = {batch}
"""

_OVERLAP = '''\
"""Scores one reply. After an edit, the stored replies are scored again."""

import re
from collections import Counter

from rollflow import Episode, Score, Task


def score(task: Task, episode: Episode) -> Score:
    """The F1 of the words that the reply and the reference share. Other columns are in `task.metadata`."""
    reply, reference = words(episode.answer), words(str(task.answer))
    f1 = 2 * (reply & reference).total() / max(1, reply.total() + reference.total())
    return Score(f1, is_correct=f1 >= 0.5)


def words(text: str) -> Counter[str]:
    # Chinese and Japanese have no spaces, so each of their characters counts as a word.
    return Counter(re.findall(r"[\\u3040-\\u9fff]|[^\\W\\u3040-\\u9fff]+", text.casefold()))
'''

_BREVITY = '''\
"""Scores one reply. Replace this with what you want the model to learn."""

from rollflow import Episode, Score, Task


def score(task: Task, episode: Episode) -> Score:
    """Rewards a reply that ends by itself, in 5 to 30 words. Other columns are in `task.metadata`."""
    words = len(episode.answer.split())
    return Score(not episode.truncated and 5 <= words <= 30, signals={"words": words})
'''


def run_file(name: str, data: Data) -> str:
    evaluator = json.dumps(data.evaluator)
    if data.evaluator != OWN_EVALUATOR:
        own = f'{{ name = "{OWN_EVALUATOR}", weight = 0, signal = "overlap" }},'
        evaluator = f"[\n  {evaluator},\n  {own}   # evaluator.py; with weight 0 it is only reported\n]"
    # Digits, and scripts that the tokenizer lacks, take a token for each byte.
    max_tokens = 16 * math.ceil(data.longest_reply / 16 + 0.5) if data.has_answers else 64
    epochs = min(_MOST_EPOCHS, math.ceil(_FEWEST_STEPS * _BATCH / len(data.train)))
    training = (_SUPERVISED if data.has_answers else _REINFORCED).format(
        train=TRAIN, test=TEST, epochs=epochs, batch=_BATCH, evaluator=evaluator, max_tokens=max_tokens
    )
    origin = data.origin if data.origin.isprintable() else ascii(data.origin)
    return _RUN_FILE.format(origin=origin, training=training, max_tokens=max_tokens, name=name)


def evaluator(data: Data) -> str:
    return _OVERLAP if data.has_answers else _BREVITY
