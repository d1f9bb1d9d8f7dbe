"""Runs a solution and its tests inside a sandbox, under that sandbox's python3. Imports nothing of Rollflow's."""

import json
import os
import sys
import types
import unittest


def main() -> None:
    job = json.load(sys.stdin)
    report, write, leave = os.dup(1), os.write, os._exit
    for name in job["imports"]:  # A library that the tests lack is not the solution's fault.
        __import__(name)
    write(report, f"{job['mark']} started\n".encode())
    module = sys.modules["solution"] = types.ModuleType("solution")
    for part in job["solution"]:
        exec(compile(part, "solution.py", "exec"), vars(module))
    unittest.main = lambda *args, **options: None  # It would exit. Its cases are run below.
    if ".main(" not in job["tests"]:  # Otherwise their `__main__` block only starts a test runner.
        module.__name__ = "__main__"
    exec(compile(job["tests"], "tests.py", "exec"), vars(module))
    for name in job["cases"]:
        case = getattr(module, name)
        if not isinstance(case, type):
            finish(case())
        elif issubclass(case, unittest.TestCase):
            result = unittest.defaultTestLoader.loadTestsFromTestCase(case).run(unittest.TestResult())
            if not result.wasSuccessful():
                sys.exit("".join(trace for _, trace in (result.failures + result.errors)[:1]))
        else:
            for method in (method for method in dir(case) if method.startswith("test")):
                finish(getattr(case(), method)())
    # An exit status of 0 would prove nothing: the solution can exit before its tests.
    write(report, f"{job['mark']} passed\n".encode())
    leave(0)


def finish(result: object) -> None:
    """An async test has not run yet when it returns."""
    if isinstance(result, types.CoroutineType):
        import asyncio  # Slow to import, and seldom needed.

        asyncio.run(result)


if __name__ == "__main__":
    main()
