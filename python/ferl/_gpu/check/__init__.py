"""`ferl gpu-check`: tries the GPU path on this machine, and writes a report of it."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..._errors import describe, problem
from ..._startup import module_command

# Of all stages together, so that the command ends within eight minutes.
SECONDS = 450
# Each stage's function in `stages`, and what the report calls it.
STAGES = {
    "kernels": "Each kernel against its plain twin",
    "parity": "Log-probs and one update against transformers",
    "learning": "A short learning run",
    "speed": "A GRPO step of ferl",
    "baseline": "The same step in plain transformers",
}


@dataclass
class Outcome:
    passed: bool
    lines: list[str]
    step_seconds: float | None = None


def check_gpu(report: Path) -> bool:
    if not torch.cuda.is_available():
        raise problem(
            "gpu-check",
            "no GPU found",
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, and that torch is a CUDA build "
            f"(this is {torch.__version__})",
        )
    try:
        versions = [
            f"{name} {importlib.metadata.version(name)}" for name in ("ferl", "transformers")
        ]
    except importlib.metadata.PackageNotFoundError as error:
        remedy = f"run {sys.executable} -m pip install {error.name}"
        raise problem("gpu-check", f"it needs {error.name}", remedy) from None
    versions += [f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    gpu = torch.cuda.get_device_properties(0)
    heading = f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB; {', '.join(versions)}"
    return write_report(report, heading, run_in_process)


def write_report(report: Path, heading: str, run: Callable[[str, Path, float], Outcome]) -> bool:
    """Runs every stage, whatever became of those before it. Returns whether all passed."""
    try:
        file = report.open("w", encoding="utf-8")
    except OSError as error:
        cause = f"cannot write the report: {describe(error)}"
        raise problem(str(report), cause, "choose another place with --report") from None

    def say(*lines: str) -> None:
        for stream in (sys.stdout, file):
            print(*lines, sep="\n", file=stream, flush=True)

    deadline, outcomes = time.monotonic() + SECONDS, {}
    with file, tempfile.TemporaryDirectory(prefix="ferl-gpu-check-") as folder:
        say(heading)
        for stage, title in STAGES.items():
            say("", title)
            start = time.monotonic()
            outcome = outcomes[stage] = run(stage, Path(folder), max(deadline - start, 0))
            verdict = "passed" if outcome.passed else "FAILED"
            say(*(f"  {line}" for line in outcome.lines))
            say(f"  {verdict} in {time.monotonic() - start:.0f} s")
        ours, theirs = outcomes["speed"].step_seconds, outcomes["baseline"].step_seconds
        if ours and theirs:
            say("", f"ferl's step is {theirs / ours:.1f} times as fast. The aim on an H100 is 4.")
        failed = [stage for stage, outcome in outcomes.items() if not outcome.passed]
        say("", f"FAILED: {', '.join(failed)}" if failed else "All checks passed.")
    print(f"Wrote {report}", file=sys.stderr)
    return not failed


def run_in_process(stage: str, folder: Path, seconds: float) -> Outcome:
    """A new process gives each stage all of the GPU's memory, and survives a crash in another."""
    result = folder / f"{stage}.json"
    try:
        process = subprocess.run(
            [*module_command(__name__), stage, result],
            # With no verdicts from earlier runs.
            env=os.environ | {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(folder / "cache")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
        cause, output = f"its process ended with status {process.returncode}", process.stdout
    except subprocess.TimeoutExpired as late:
        cause, output = f"it did not end in the {seconds:.0f} s that were left", late.stdout or b""
    lines = output.decode(errors="replace").splitlines()
    if not result.exists():
        return Outcome(False, [*lines[-30:], cause])
    fields: dict[str, Any] = json.loads(result.read_text())
    outcome = Outcome(**fields)
    warnings = [line for line in lines if line.startswith("warning: ")]
    outcome.lines += warnings
    outcome.passed &= not any("failed its self-check" in warning for warning in warnings)
    return outcome
