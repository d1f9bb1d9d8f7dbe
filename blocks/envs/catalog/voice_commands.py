"""Short requests to an assistant, each to be turned into one JSON tool call."""

import itertools
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from blocks.data.fields import placeholders
from blocks.data.notices import Notices
from blocks.envs.catalog.procedural import opening, read_args
from blocks.envs.evaluators.json import NOT_JSON, parse, same
from blocks.envs.source import Source
from rollflow.digests import digest
from rollflow.records import Episode, Score, Task

NAME = "voice-commands"
DESCRIPTION = "Turn a request into a JSON tool call. The test split has unseen values."
VERSION = 1

_PHRASES = {
    "route": (
        "Take me to {town}",
        "How do I get to {town}?",
        "Show the fastest way to {town}",
        "I'm driving to {town}, guide me",
    ),
    "text": (
        "Send a message to {person}",
        "Text {person} for me",
        "Write to {person}",
        "Let {person} know that I'm late",
    ),
    "play": (
        "Put on some {genre}",
        "I feel like listening to {genre}",
        "Play {genre} for a while",
        "Could we have a little {genre}?",
    ),
    "volume": (
        "Set the volume to {level}",
        "Turn the sound to {level} percent",
        "Speakers at {level}, please",
        "Make the loudness {level}",
    ),
    "heat": (
        "Heat the {room} to {degrees} degrees",
        "I want {degrees} degrees in the {room}",
        "Keep the {room} at {degrees}",
    ),
}
_WORDS = {
    "town": "Leeds Lyon Porto Turin Bergen Krakow Osaka Austin Geneva Munich Seville Ottawa Naples Bristol Antwerp "
    "Dallas Kyoto Malaga Hamburg Phoenix Glasgow Verona Calgary Mumbai",
    "person": "Ada Bruno Clara Daniel Elena Farid Grace Henry Irene Jonas Karen Leon Marta Nina Oscar Paula Rafael "
    "Sara Thomas Vera William Yara Martin Lucy",
    "genre": "jazz blues reggae techno opera folk salsa funk disco punk gospel soul metal swing tango country",
    "room": "study nursery workshop basement lounge kitchen garage hall library bedroom office attic",
}
_VALUES: dict[str, Sequence[Any]] = {name: words.split() for name, words in _WORDS.items()}
_VALUES |= {"level": range(5, 100, 4), "degrees": range(14, 26)}
_OPENINGS = ("", "Hi! ", "Right. ", "One more thing. ", "Listen. ")


class SameCall:
    """Right means that the whole reply is the call."""

    version = 1
    is_cheap = True

    def evaluate(self, task: Task, episode: Episode) -> Score:
        call = parse(episode.answer)
        return Score(same(json.loads(task.answer), call), signals={"parsed": float(call is not NOT_JSON)})


def open_voice_commands(args: Mapping[str, Any]) -> Source:
    args = read_args(NAME, args, {"seed": 0, "system_prompt": ""})

    def read(split: str, notices: Notices) -> Iterator[Task]:
        draw = random.Random(f"{NAME} {split} {args['seed']}")
        by_tool = [sorted(_requests(tool, split), key=lambda _: draw.random()) for tool in _PHRASES]
        for request, call in itertools.chain.from_iterable(zip(*by_tool, strict=False)):  # The tools take turns.
            yield Task(opening(request, args["system_prompt"]), json.dumps(call), bare_prompt=request)

    return Source(
        dataset=NAME,
        signature=digest(NAME, VERSION, SameCall.version, args),
        read=read,
        splits=("train", "test"),
        evaluator=SameCall(),
        defaults={"num_examples": 64, "max_tokens": 32},
    )


def _requests(tool: str, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every fourth value is the test split's alone."""
    names = list(placeholders(_PHRASES[tool][0]))
    own = ([v for at, v in enumerate(_VALUES[name]) if (at % 4 == 3) == (split == "test")] for name in names)
    for start, phrase, *values in itertools.product(_OPENINGS, _PHRASES[tool], *own):
        arguments = dict(zip(names, values, strict=True))
        yield start + phrase.format(**arguments), {"tool": tool, **arguments}
