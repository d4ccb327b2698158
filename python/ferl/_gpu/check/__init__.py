"""`ferl gpu-check`: tries the GPU path on this machine, and writes a report of it."""

import contextlib
import importlib.metadata
import platform
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from ..._errors import problem
from .process import StageProcess
from .report import Report
from .stages import STAGES, choose

# Of all stages together. It leaves half a minute of the eight for starting the command.
SECONDS = 450


def check_gpu(path: Path, names: Sequence[str]) -> bool:
    """Runs the stages named, or else all, whatever becomes of each. Returns whether all passed."""
    deadline, chosen = time.monotonic() + SECONDS, choose(names)
    machine = describe_gpu() | _versions()
    with contextlib.ExitStack() as stack:
        report = stack.enter_context(contextlib.closing(Report(path, machine, chosen)))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ferl-gpu-check-")))
        # All import their libraries now, side by side. Each then waits for its turn.
        processes = [
            stack.enter_context(contextlib.closing(StageProcess(name, scratch))) for name in chosen
        ]
        for turn, (name, process) in enumerate(zip(chosen, processes, strict=True)):
            report.begin(name)
            report.end(
                process.run(time_for(chosen[turn:], deadline - time.monotonic()), report.add)
            )
        passed = report.conclude()
    print(f"Wrote {' and '.join(map(str, report.paths))}", file=sys.stderr)
    return passed


def time_for(names: Sequence[str], seconds_left: float) -> float:
    """The first stage's part of the time that is left. Using it all leaves the others theirs."""
    shares = [STAGES[name].seconds for name in names]
    return max(seconds_left, 0) * shares[0] / sum(shares)


def describe_gpu() -> dict[str, str]:
    if not torch.cuda.is_available():
        raise problem(
            "gpu-check",
            "no GPU found",
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, and that torch is a CUDA build "
            f"(this is {torch.__version__})",
        )
    gpu = torch.cuda.get_device_properties(0)
    return {"GPU": f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)"}


def _versions() -> dict[str, str]:
    try:
        versions = {name: importlib.metadata.version(name) for name in ("ferl", "transformers")}
    except importlib.metadata.PackageNotFoundError as error:
        remedy = f"run {sys.executable} -m pip install {error.name}"
        raise problem("gpu-check", f"it needs {error.name}", remedy) from None
    return versions | {"torch": str(torch.__version__), "Python": platform.python_version()}
