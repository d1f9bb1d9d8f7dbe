"""The function's image: this machine's Rollflow, with its dependencies at the versions installed here."""

import importlib
import importlib.metadata
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rollflow.errors import Missing

_SOURCE = ("flows", "tasks", "blocks", "rollflow")
_EXTRAS = ("gpu", "qlora", "reasoning-gym", "tensorboard", "wandb")
_CONTAINER = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "os_name": "posix"}


def image_with(packages: list[str]) -> Any:
    """The user's packages are a later layer, so they may move a pin and changing them rebuilds little."""
    import modal

    named = {canonicalize_name(Requirement(package).name) for package in packages}
    pins = [f"{name}=={version}" for name, version in installed_dependencies().items() if name not in named]
    image = modal.Image.debian_slim(f"{sys.version_info.major}.{sys.version_info.minor}")
    if vllm := [package for package in packages if canonicalize_name(Requirement(package).name) == "vllm"]:
        # It needs other releases of torch and transformers than Rollflow does.
        install = f"python -m venv /opt/vllm && /opt/vllm/bin/pip install {shlex.join(vllm)}"
        image = image.run_commands(install, "ln -s /opt/vllm/bin/vllm /usr/local/bin/vllm")
    image = image.uv_pip_install(pins).uv_pip_install([package for package in packages if package not in vllm])
    for package in _SOURCE:
        folder = Path(importlib.import_module(package).__path__[0])
        image = image.add_local_dir(folder, f"/root/{package}", ignore=["**/__pycache__"])
    return image


def installed_dependencies() -> dict[str, str]:
    """Versions lose their local part, so that torch 2.13.0+cpu becomes PyPI's build, which has CUDA."""
    versions: dict[str, str] = {}
    seen: set[tuple[str, str]] = set()

    def visit(name: str, extras: Iterable[str]) -> None:
        if not (new := [extra for extra in ("", *extras) if (name, extra) not in seen]):
            return
        seen.update((name, extra) for extra in new)
        try:
            distribution = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            return  # An extra that is not installed, or what only Linux needs, which the installer adds.
        versions[name] = distribution.version.partition("+")[0]
        for needed in map(Requirement, distribution.requires or ()):
            if needed.marker is None or any(needed.marker.evaluate(_CONTAINER | {"extra": extra}) for extra in new):
                visit(canonicalize_name(needed.name), needed.extras)

    visit("rollflow", _EXTRAS)
    if versions.pop("rollflow", None) is None:
        raise Missing("The image is made from Rollflow's installation, and there is none. Run: pip install -e .")
    return versions
