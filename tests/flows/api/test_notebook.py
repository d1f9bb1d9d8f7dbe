"""examples/notebook.ipynb, in a real Jupyter kernel."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.files import ROOT, write

SET_UP = """
import logging, os, signal, polars
logging.basicConfig(filename="own.log", filemode="w", level=logging.WARNING)
def state():
    root = logging.root
    return dict(os.environ), list(root.handlers), root.level, logging.raiseExceptions, signal.getsignal(signal.SIGTERM)
at_first = state()
"""
CHECK = """
assert state() == at_first
logging.warning("still logged")
assert trained.summary["promotion"]["promoted"]
assert trained.scores("gate incumbent")["reward"].sum() == 0
assert trained.scores()["reply"].to_list() == after.scores()["reply"].to_list()
"""


def execute(cells):
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=600, startup_timeout=300, kernel_name="python3").execute()
    return [output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]


@pytest.mark.cluster
def test_the_example_evaluates_trains_and_compares(prefect_api, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    write("tasks.py", "raise SystemExit('This is not the package of that name.')")
    cell = nbformat.v4.new_code_cell
    cells = [each for each in nbformat.read(ROOT / "examples/notebook.ipynb", 4).cells if each.cell_type == "code"]
    assert cells[0].source.startswith("MODEL = ")
    cells[0] = cell(f"MODEL, LEARNING_RATE = {str(tiny_model)!r}, 1e-2")

    comparison = execute([cell(SET_UP), *cells, cell(CHECK)])[-1]
    assert float(re.search(r"\+\d\.\d+", comparison["text/plain"])[0]) >= 0.4
    assert "<table" in comparison["text/html"]
    assert "still logged" in (tmp_path / "own.log").read_text()

    cached = execute([*cells[:4], cell("all(stage['cached'] for stage in before.summary['stages'])")])[-1]
    assert cached["text/plain"] == "True"
