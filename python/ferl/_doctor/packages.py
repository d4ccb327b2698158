"""Python, and the packages that ferl needs or can use. None of them is imported."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import __version__
from .._ray.private import FIRST_WITH_TOKENS, lacks_tokens
from .finding import Finding, Level
from .probe import Torch

PIP = f"run {sys.executable} -m pip install"


class Package(NamedTuple):
    requirement: str
    """As in pyproject.toml."""
    module: str
    purpose: str


REQUIRED = [
    Package("numpy", "numpy", "torch and plug-ins"),
    Package("huggingface_hub", "huggingface_hub", "downloading models"),
    Package("plotly>=6", "plotly", "`ferl report`"),
    Package("pydantic>=2", "pydantic", "tools"),
    Package("pyyaml", "yaml", "tools' config files"),
]
RAY = Package("ray>=2.41", "ray", "several GPUs or hosts")
TRANSFORMERS = Package("transformers>=5.27", "transformers", "families without a native backbone")
PILLOW = Package("pillow", "PIL", "images")
TORCHVISION = Package("torchvision", "torchvision", "images")
EXTRAS = [
    Package("av>=17", "av", "video files"),
    Package("math-verify", "math_verify", "scorers that compare formulas"),
    Package("mcp>=2", "mcp", "tools from MCP servers"),
    Package("mlflow", "mlflow", "trainer.logger=[mlflow]"),
    Package("num2words", "num2words", "SmolVLM2's processor"),
    PILLOW,
    Package("tensorboard", "tensorboard", "trainer.logger=[tensorboard]"),
    TORCHVISION,
    TRANSFORMERS,
    Package("wandb", "wandb", "trainer.logger=[wandb]"),
]


def core(torch: Torch) -> Iterator[Finding]:
    yield Finding("ok", "python", f"{platform.python_version()}, {sys.executable}")
    problems = [Finding("error", *torch.problem)] if torch.problem else []
    build = f"built for CUDA {torch.cuda}" if torch.cuda else "built for CPUs only"
    for sound in (
        Finding("ok", "ferl", f"{__version__}, {Path(__file__).parent.parent}"),
        Finding("ok", "torch", f"{torch.version}, {build}"),
    ):
        yield next((problem for problem in problems if problem.topic == sound.topic), sound)

    required = [_check(package, if_missing="error") for package in REQUIRED]
    if present := [f"{one.topic} {one.text}" for one in required if one.level == "ok"]:
        yield Finding("ok", "packages", ", ".join(present))
    for one in required:
        if one.level != "ok":
            yield one._replace(topic="packages", text=f"{one.topic}: {one.text}")


def ray(gpus: int) -> Finding:
    address = os.environ.get("RAY_ADDRESS")
    finding = _check(RAY, if_missing="warning" if address or gpus > 1 else "absent")
    if address:
        return finding._replace(text=f"{finding.text}; RAY_ADDRESS is {address} (not contacted)")
    if finding.level == "ok" and (version := _version("ray")) and lacks_tokens(version):
        text = f"{version} has no token authentication, so ferl can only join a running cluster"
        return Finding("warning", "ray", text, f"{PIP} 'ray>={FIRST_WITH_TOKENS}'")
    return finding


def transformers() -> Finding:
    return _check(TRANSFORMERS, if_missing="absent")


def vision() -> Iterator[Finding]:
    """The part of `ferl[vision]` without which no model reads an image."""
    # A tower needs less of transformers than a language model does.
    needed = [Package("transformers>=5.17", "transformers", "images"), PILLOW, TORCHVISION]
    return (_check(package, if_missing="absent") for package in needed)


def extras() -> Iterator[Finding]:
    return (_check(package, if_missing="absent") for package in EXTRAS)


def _check(package: Package, if_missing: Level) -> Finding:
    name, _, least = package.requirement.partition(">=")
    remedy = f"{PIP} '{package.requirement}'"
    if not _is_importable(package.module):
        return Finding(if_missing, name, f"not installed, and needed for {package.purpose}", remedy)
    version = _version(name)
    if version and _release(version) < _release(least):
        text = f"{version} is too old for {package.purpose}; ferl needs {least} or later"
        return Finding("error" if if_missing == "error" else "warning", name, text, remedy)
    return Finding("ok", name, version or "installed")


def _is_importable(module: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    spec = importlib.util.find_spec(module)
    # A folder of logs, such as `wandb`, is found too, as a package without a file.
    return spec is not None and spec.origin is not None


def _version(name: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
