"""`rollflow models push`"""

import argparse
import tempfile
from pathlib import Path

from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils import httpx, validate_repo_id

from blocks.files import rollflow_home
from blocks.models.registry import Registry
from flows.cli.models import export_to
from flows.cli.result import Result
from flows.cli.terminal import say, show_notices
from rollflow import secrets
from rollflow.errors import BadInput, Missing, Outage, first_line

# transformers misreads a repository with both an adapter and whole weights, so those of an earlier push go.
_WEIGHTS = ["adapter_config.json", "adapter_model.safetensors", "config.json", "model.safetensors*", "model-*-of-*"]
# It holds the run's whole config, with addresses and paths.
_PRIVATE = ["lineage.json"]


def push(arguments: argparse.Namespace) -> Result:
    version = Registry().find(arguments.model)
    try:
        validate_repo_id(arguments.repo)
    except errors.HFValidationError as error:
        raise BadInput(f"{first_line(error)} Write OWNER/REPO, as in my-team/{version.name}.") from None
    weights = version.weights()
    if weights.adapter and not arguments.merged and Path(weights.base).is_absolute():
        raise BadInput(
            f"{version.reference} is an adapter for the folder {weights.base}, which others do not have. Add --merged."
        )
    if not (token := get_token()):
        raise Missing("Pushing needs a Hugging Face token that may write. Run `hf auth login`, or set HF_TOKEN.")
    secrets.remember(token)
    hub = HfApi(token=token)
    try:
        # Before the export, which can take minutes.
        repo = hub.create_repo(arguments.repo, private=not arguments.public, exist_ok=True)
        is_private = bool(hub.model_info(repo.repo_id).private)
        with tempfile.TemporaryDirectory(dir=rollflow_home()) as scratch:
            export_to(folder := Path(scratch, "model"), version, arguments.merged)
            commit = hub.upload_folder(
                repo_id=repo.repo_id,
                folder_path=folder,
                commit_message=f"Upload {version.name} version {version.number}",
                ignore_patterns=_PRIVATE,
                delete_patterns=_WEIGHTS,
            )
    except errors.HfHubHTTPError as error:
        raise _explained(error, arguments.repo) from None
    except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
        raise Outage(f"Hugging Face cannot be reached ({first_line(error)}). Check the network.") from None
    notices = ["The repository was private already, and stays so."] if arguments.public and is_private else []

    def show() -> None:
        state = "private" if is_private else "public"
        say(f"Pushed {version.name} version {version.number} to {repo}, which is {state}.")
        show_notices(notices)

    data = {"name": version.name, "version": version.number, "merged": arguments.merged, "private": is_private}
    return Result(data | {"repo": repo.repo_id, "url": str(repo), "commit": commit.oid, "notices": notices}, show)


def _explained(error: errors.HfHubHTTPError, repo: str) -> Exception:
    status, said = error.response.status_code, error.server_message or first_line(error)
    if status in (401, 403, 404):
        return Missing(f"Hugging Face refused to write to {repo} ({status}: {said}). Use a token that may write there.")
    return Outage(f"Hugging Face answered {status} for {repo} ({said}). Run the command again.")
