"""`rollflow init`"""

import argparse
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from blocks.files import json_line
from flows.cli.init import templates
from flows.cli.init.data import example_data, users_data
from flows.cli.result import Result
from flows.cli.terminal import say, show_notices
from rollflow.config.values import as_name
from rollflow.errors import BadInput
from rollflow.wording import counted


def init(arguments: argparse.Namespace) -> Result:
    folder = Path(arguments.folder).expanduser()
    if (arguments.prompt or arguments.answer) and not arguments.data:
        raise BadInput("--prompt and --answer name columns of your file. Give the file with --data.")
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file. Name a folder for the project, and give your file with --data.")
    source = arguments.data and Path(arguments.data).expanduser()
    data = users_data(source, arguments.prompt, arguments.answer) if source else example_data()
    name = as_name(folder.resolve().name)
    files = {
        "run.toml": templates.run_file(name, data).encode(),
        "evaluator.py": templates.evaluator(data).encode(),
        templates.TRAIN: _lines(data.train),
        templates.TEST: _lines(data.test),
    }
    if taken := [file for file in files if (folder / file).exists()]:
        raise BadInput(f"{folder} already has {', '.join(taken)}. Name another folder, or move those away.")
    for file, content in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(content)

    def show() -> None:
        say(f"Wrote a project to {folder}:", "bold")
        say("  run.toml          the model, the data and the training settings")
        say(f"  {templates.TRAIN}  {counted(len(data.train), 'example' if data.has_answers else 'prompt')} to train on")
        say(f"  {templates.TEST}   {counted(len(data.test), 'held-out task')}, scored by {data.evaluator}")
        say("  evaluator.py      an evaluator to make your own")
        show_notices(data.notices)
        say(f"\nNext:\n  cd {shlex.quote(str(folder))}\n  rollflow train run.toml")

    counts = {"train": len(data.train), "test": len(data.test)}
    summary = {"path": str(folder.resolve()), "files": list(files), **counts, "evaluator": data.evaluator}
    return Result(summary | {"notices": data.notices}, show)


def _lines(records: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(map(json_line, records))
