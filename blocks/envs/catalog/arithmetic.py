"""Sums, differences and products of two numbers."""

import operator
import random
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from blocks.data.fields import fill, placeholders
from blocks.data.notices import Notices
from blocks.envs.catalog.procedural import check_range, opening, read_args
from blocks.envs.evaluators.answers import wrong_answer
from blocks.envs.source import Source
from rollflow.digests import digest
from rollflow.errors import BadInput
from rollflow.records import Episode, Score, Task

VERSION = 1
# In "9-4" the dash is an operator, not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?")


@dataclass(frozen=True)
class Operation:
    description: str
    symbol: str
    apply: Callable[[int, int], int]
    below: int
    commutes: bool


OPERATIONS = {
    "sums": Operation("Add two numbers below 50.", "+", operator.add, 50, commutes=True),
    "differences": Operation("Subtract two numbers below 50.", "-", operator.sub, 50, commutes=False),
    "products": Operation("Multiply two numbers below 30.", "*", operator.mul, 30, commutes=True),
}


class LastNumber:
    """Right means that the reply was not cut off and its last number is the answer."""

    version = 1
    is_cheap = True

    def evaluate(self, task: Task, episode: Episode) -> Score:
        numbers = _NUMBER.findall(episode.answer.replace("−", "-"))
        last = Decimal(numbers[-1].replace(",", "")) if numbers else None
        if episode.truncated:
            return Score(0, reason="The reply was cut off.")
        return Score(1) if last == Decimal(task.answer) else wrong_answer(numbers[-1] if numbers else "")


def open_arithmetic(name: str, args: Mapping[str, Any]) -> Source:
    operation = OPERATIONS[name]
    template = f"What is {{a}} {operation.symbol} {{b}}?"
    args = read_args(
        name, args, {"below": operation.below, "seed": 0, "prompt_template": template, "system_prompt": ""}
    )
    check_range(name, args, "below", 2, 1000)
    if set(placeholders(args["prompt_template"])) != {"a", "b"}:
        raise BadInput(f"{name}: prompt_template must hold {{a}} and {{b}}, and no other field.")

    def read(split: str, notices: Notices) -> Iterator[Task]:
        # One order of each pair: with both, a held-out task would mirror a trained one.
        pairs = [(a, b) for a in range(args["below"]) for b in range(a + 1)]
        draw = random.Random(f"{name} {args['seed']}")
        for a, b in sorted(pairs, key=lambda _: draw.random()):
            if operation.commutes and random.Random(a * 1000 + b).random() < 0.5:
                a, b = b, a
            prompt, bare = (fill(text, {"a": str(a), "b": str(b)}) for text in (args["prompt_template"], template))
            answer = str(operation.apply(a, b))
            yield Task(opening(prompt, args["system_prompt"]), answer, {"a": a, "b": b}, bare_prompt=bare)

    return Source(
        dataset=name,
        signature=digest(name, VERSION, LastNumber.version, args),
        read=read,
        evaluator=LastNumber(),
        defaults={"val_split": "held-out", "num_examples": 64, "max_tokens": 20},
    )
