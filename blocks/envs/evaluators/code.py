"""Runs the reply's Python against the task's tests, in a sandbox."""

import ast
import json
import re
import secrets
import shlex
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from blocks.sandboxes import Needs, Sandbox, Sandboxes
from rollflow.errors import Outage
from rollflow.messages import text_of
from rollflow.protocols import CommandResult
from rollflow.records import Episode, Score, Task
from rollflow.wording import excerpt

_TEST_FIELDS = ("test", "tests", "test_list", "test_cases")
_DEFINITION = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_BLOCK = re.compile(r"^( *)(`{3,})[ \t]*(\w*)[^\n`]*\n(.*?)(?:^\1\2|\Z)", re.MULTILINE | re.DOTALL)


class Code:
    version = 1

    def __init__(self, tests_field: str | None = None, timeout: float = 10) -> None:
        if type(timeout) not in (int, float) or not timeout > 0:
            raise ValueError("timeout must be a number of seconds above 0")
        self._field, self._timeout = tests_field, timeout

    async def evaluate(self, sandboxes: Sandboxes, task: Task, episode: Episode) -> Score:
        tests, code = self._tests(task), _code_in(episode.answer, task.metadata.get("entry_point"))
        job = None if isinstance(tests[0], Mapping) else _job(task, code, "\n".join(tests))
        async with sandboxes.open(Needs()) as sandbox:
            if job is None:
                return await self._compare_outputs(sandbox, code, tests)
            runner = shlex.quote(Path(__file__).with_name("code_runner.py").read_text())
            stdin = json.dumps(job).encode()
            result = await sandbox.run(
                f"python3 -c {runner}", timeout=self._timeout, stdin=stdin, max_output_bytes=8192
            )
        if f"{job['mark']} started" not in result.output:
            raise Outage(f"the tests could not start in the sandbox: {str(result)[-200:]}")
        return _score(None if f"{job['mark']} passed" in result.output else _why_failed(result, job), result.stopped)

    def _tests(self, task: Task) -> list[Any]:
        names = [self._field] if self._field else _TEST_FIELDS
        tests = next((task.metadata[name] for name in names if task.metadata.get(name)), None)
        tests = tests or (None if self._field else task.answer)
        tests = [tests] if isinstance(tests, str) else tests
        if isinstance(tests, list) and tests:
            as_pairs = all(isinstance(test, Mapping) and {"input", "output"} <= set(test) for test in tests)
            if as_pairs or all(isinstance(test, str) for test in tests):
                return tests
        raise ValueError(f"the task has no tests in {' or '.join(names)}. Name their column in the arg tests_field")

    async def _compare_outputs(self, sandbox: Sandbox, code: str, cases: list[Mapping[str, Any]]) -> Score:
        await sandbox.run_or_fail("python3 -V && cat > solution.py", "run python3", code.encode(errors="replace"))
        for case in cases:
            given, wanted = str(case["input"]).encode(), str(case["output"])
            room = 2 * len(wanted.encode()) + 4096
            command = "python3 solution.py 2>/dev/null"
            result = await sandbox.run(command, timeout=self._timeout, stdin=given, max_output_bytes=room)
            if result.status or _lines(result.output) != _lines(wanted):
                said = (excerpt(str(text)) for text in (case["input"], result, wanted))
                return _score('Given "{}", it printed "{}", and should print "{}".'.format(*said), result.stopped)
        return _score(None, None)


def _score(fault: str | None, stopped: str | None) -> Score:
    return Score(fault is None, signals={"timed_out": float(stopped == "time")}, reason=fault)


def _why_failed(result: CommandResult, job: dict[str, Any]) -> str:
    """The exception, and the line of the tests that it passed through."""
    if result.stopped:
        return f"The code {'took too long' if result.stopped == 'time' else 'printed too much'}, and was stopped."
    _, raised, trace = result.output.rpartition("Traceback (most recent call last):")
    if not raised:
        return f"The code exited with status {result.status} before the tests ended."
    numbers = [int(number) for number in re.findall(r'File "tests\.py", line ([1-9]\d{0,6})', trace)]
    lines = job["tests"].split("\n")[numbers[-1] - 1 :] if numbers else []
    exception = next((line for line in trace.splitlines() if line[:1].strip()), "")
    return excerpt(exception, 200) + (f", at: {excerpt(lines[0], 200)}" if lines else "")


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _code_in(text: str, entry_point: str | None) -> str:
    """The last block that defines the function, or anything; a later one is often just an example of its use."""
    blocks = [
        re.sub(f"(?m)^{indent}", "", body)
        for indent, _, language, body in _BLOCK.findall(text)
        if language.lower() in ("", "python", "python3", "py")
    ]
    definition = re.compile(rf"^\s*(async def|def|class) {re.escape(str(entry_point or ''))}", re.MULTILINE)
    return ([block for block in blocks if definition.search(block)] or blocks or [text])[-1]


def _job(task: Task, code: str, tests: str) -> dict[str, Any]:
    entry_point, solution = task.metadata.get("entry_point"), [code]
    setup = [*(task.metadata.get("test_imports") or []), task.metadata.get("test_setup_code") or ""]
    tests = "\n".join([*setup, tests])
    try:
        tree = ast.parse(tests)
    except SyntaxError as error:
        raise ValueError(f"the task's tests are not Python ({error.msg}). Check the arg tests_field") from None
    if not re.search(r"assert|\braise", tests):
        raise ValueError("the task's tests assert nothing, so any reply would pass. Check the arg tests_field")
    defined = [node.name for node in tree.body if isinstance(node, _DEFINITION)]
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    suites = [node.name for node in classes if any(getattr(part, "name", "").startswith("test") for part in node.body)]
    cases = [*(name for name in defined if name.startswith("test") and name not in used), *suites]
    if "check" in defined and "check" not in used:
        if not entry_point:
            raise ValueError("the task's tests define check() and never call it. Add the column entry_point")
        tests += f"\ncheck({entry_point})"
    elif not cases and not any(map(_is_check, tree.body)):
        raise ValueError("nothing calls the task's tests. Start their names with test")
    if entry_point and (stub := _stub(task, entry_point)):
        is_body = textwrap.dedent(code).strip("\n")[:1] != code.strip("\n")[:1] and f"def {entry_point}" not in code
        solution = [f"{stub}\n{code}"] if is_body else [stub, textwrap.dedent(code)]
    imports = [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
    imports += [node.module for node in tree.body if isinstance(node, ast.ImportFrom) and node.module]
    needed = [name for name in imports if name != "solution"]
    return {"solution": solution, "tests": tests, "cases": cases, "imports": needed, "mark": secrets.token_hex(8)}


def _is_check(statement: ast.stmt) -> bool:
    """Definitions, imports and constants check nothing by themselves."""
    is_active = any(isinstance(node, ast.Assert | ast.Raise | ast.Call) for node in ast.walk(statement))
    return is_active and not isinstance(statement, _DEFINITION)


def _stub(task: Task, entry_point: str) -> str | None:
    """The code that the prompt gave, whose imports and helpers the solution and the tests may rely on."""
    stub = _code_in(text_of(task.messages[-1]), entry_point)
    try:
        ast.parse(stub)
    except (SyntaxError, ValueError):
        return None
    return stub if f"def {entry_point}" in stub else None
