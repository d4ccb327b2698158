"""Loads torch and the native module in a process of their own, which may crash or hang."""

import json
import signal
import subprocess
import warnings
from dataclasses import asdict, dataclass, field
from typing import Any

from .. import _torch
from .._errors import FerlError, describe
from .._startup import module_command

# A first import from a network file system can take minutes.
TIMEOUT_S = 300


@dataclass
class Torch:
    version: str | None = None
    """None unless it was imported."""
    cuda: str | None = None
    """The version of CUDA that it was built for."""
    cpu: str | None = None
    """The widest vector instructions that it finds."""
    gpus: list[dict[str, Any]] = field(default_factory=list)
    """The `name`, `memory` and `major` compute capability of each."""
    complaint: str = ""
    """What it said while it looked for GPUs."""
    problem: tuple[str, str, str] | None = None


def ask_torch() -> Torch:
    if wrong := _torch.wrong_version():
        return Torch(problem=wrong)
    try:
        process = subprocess.run(
            module_command("ferl._doctor"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        cause = f"it did not load and list the GPUs in {TIMEOUT_S} s"
        return Torch(problem=("torch", cause, "check its disk, and that nvidia-smi answers"))
    if (status := process.returncode) == 0:
        return Torch(**json.loads(process.stdout.splitlines()[-1]))
    how = signal.strsignal(-status) if status < 0 else f"status {status}"
    cause = "\n".join([f"loading it ended Python ({how})", *process.stderr.splitlines()[-3:]])
    return Torch(problem=("torch", cause, f"{_torch.INSTALL} --force-reinstall"))


def answer() -> None:
    """Runs in the other process."""
    found = Torch()
    try:
        _torch.load_torch()
        _look(found)
        _torch.load_native()
    except FerlError as error:
        found.problem = error.problems[0]
    print(f"\n{json.dumps(asdict(found))}")


def _look(found: Torch) -> None:
    import torch

    found.version, found.cuda = torch.__version__, torch.version.cuda
    found.cpu = torch.backends.cpu.get_cpu_capability()
    try:
        with warnings.catch_warnings():
            # A driver that is too old for this torch is only a warning to it.
            warnings.simplefilter("error", UserWarning)
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        for gpu in map(torch.cuda.get_device_properties, range(count)):
            found.gpus.append({"name": gpu.name, "memory": gpu.total_memory, "major": gpu.major})
    except Exception as error:
        found.complaint = describe(error)
