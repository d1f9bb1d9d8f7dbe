"""Runs the tutorial's commands as they are written, with the real model."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.files import ROOT


@pytest.mark.outside
def test_a_csv_becomes_a_served_model(prefect_api, tmp_path, home):
    shutil.copy(ROOT / "examples/tickets.csv", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        page = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(free.getsockname()[1]))
    init, train, inspect, serve, ask, export = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    project = tmp_path / "router"

    def shell(script, folder=project):
        done = subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    shell(init, tmp_path)
    assert "Promoted: router version 1" in shell(train)
    (run,) = (home / "runs").iterdir()
    promotion = json.loads((run / "summary.json").read_text())["promotion"]
    assert promotion["baseline"] < 0.1 and promotion["candidate"] > 0.6
    assert ".html" in shell(inspect.replace("RUN", run.name))
    with subprocess.Popen(["bash", "-c", f"exec {serve}"], env=variables, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any(line.startswith("Serving router@1") for line in server.stderr)
            assert json.loads(shell(ask))["choices"][0]["message"]["content"] == "shipping"
        finally:
            server.terminate()
    shell(export)
    assert (project / "router-merged/model.safetensors").is_file()
