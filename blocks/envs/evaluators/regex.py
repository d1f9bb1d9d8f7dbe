"""A regular expression decides, or picks out the answer to compare."""

import re

from blocks.envs.evaluators.answers import NoReference, plain, references, reply_text, wrong_answer
from blocks.envs.evaluators.worker import OutOfTime, call_in_worker
from rollflow.records import Episode, Score, Task

SECONDS = 5


class Regex:
    """With a group in `pattern`, its last match must be the reference. With none, any match passes.

    Without `pattern`, each task's answer is the pattern.
    """

    version = 2

    def __init__(self, pattern: str | None = None, ignore_case: bool = False) -> None:
        if not isinstance(ignore_case, bool):
            raise ValueError("ignore_case must be true or false")
        if pattern is not None and not (isinstance(pattern, str) and pattern):
            raise ValueError("pattern must be a regular expression, as text")
        self.pattern, self.ignore_case = pattern, ignore_case
        try:
            self.captures = pattern is not None and re.compile(pattern).groups > 0
        except re.error as error:
            raise ValueError(f"pattern is not a valid regular expression: {error}") from None

    def evaluate(self, task: Task, episode: Episode) -> Score:
        reply = reply_text(task, episode)
        patterns = _patterns(task) if self.pattern is None else [self.pattern]
        accepted = set(map(self._comparable, references(task))) if self.captures else None
        found = next((match for pattern in patterns if (match := self._find(pattern, reply)) is not None), None)
        if found is None:
            return Score(0, reason=f"Nothing in the reply matches {' or '.join(patterns)}")
        return Score(1) if accepted is None or self._comparable(found) in accepted else wrong_answer(found)

    def _find(self, pattern: str, reply: str) -> str | None:
        # A pattern that backtracks would hold the interpreter lock, and stall every rollout.
        try:
            return call_in_worker(f"{__name__}:last_match", [pattern, reply, self.ignore_case], SECONDS)
        except OutOfTime:
            raise OutOfTime(f"The pattern {pattern!r} took over {SECONDS} s. Simplify it.") from None

    def _comparable(self, text: str) -> str:
        return plain(text).casefold() if self.ignore_case else plain(text)


def last_match(pattern: str, text: str, ignore_case: bool) -> str | None:
    matches = list(re.finditer(pattern, text, re.IGNORECASE if ignore_case else 0))
    if not matches:
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0])


def _patterns(task: Task) -> list[str]:
    patterns = references(task)
    try:
        return [re.compile(pattern).pattern for pattern in patterns]
    except re.error as error:
        raise NoReference(f"Task {task.id}'s answer is not a valid regular expression: {error}.") from None
