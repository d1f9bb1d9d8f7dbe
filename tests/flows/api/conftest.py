import sys
import types
from itertools import count
from textwrap import dedent

import pytest

from tests.support.files import doubler_of_evens


@pytest.fixture
def new_kernel(monkeypatch):
    """Gives an empty `__main__`. Calling that runs a cell, whose text is kept nowhere, as at Python's prompt."""
    numbers = count()

    def start():
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))

        def run_cell(source):
            exec(compile(dedent(source), f"<cell-{next(numbers)}>", "exec"), vars(main))
            return main

        return run_cell

    return start


@pytest.fixture
def endpoint(serve):
    return serve(doubler_of_evens)


@pytest.fixture
def evaluate(cli, endpoint):
    import rollflow

    return lambda *args, **keywords: rollflow.evaluate(*args, **{"model": "m", "base_url": endpoint.url} | keywords)
