"""Devices, memory and disks, as Linux describes them."""

import collections
import contextlib
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .. import _torch
from .finding import Finding, Level, size
from .probe import Torch

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
SHARED_MEMORY = Path("/dev/shm")

# Weights, gradients and AdamW's two moments, in f32.
BYTES_PER_PARAMETER = 16
# About what the demo's model, of 135M parameters, takes.
LITTLE_MEMORY = 4 * 10**9
LITTLE_DISK = 5 * 10**9
LITTLE_SCRATCH = 10**9
# Compute capability 8.0 brought bf16 and flash attention.
AMPERE = 8


def devices(torch: Torch) -> Iterator[Finding]:
    cores = len(os.sched_getaffinity(0))
    kind = ", ".join(filter(None, [platform.machine(), torch.cpu]))
    yield Finding("ok", "cpu", f"{cores} core{'s' * (cores != 1)} ({kind})")

    kinds = collections.Counter((gpu["name"], gpu["memory"], gpu["major"]) for gpu in torch.gpus)
    for (name, capacity, major), count in kinds.items():
        text = f"{count} x {name}, {size(capacity)}"
        if major >= AMPERE:
            yield Finding("ok", "gpu", f"{text}; `ferl gpu-check` tries a step on it")
        else:
            remedy = "hide it with CUDA_VISIBLE_DEVICES, or set trainer.device=cpu"
            yield Finding("warning", "gpu", f"{text}, is older than Ampere, as ferl needs", remedy)
    if not kinds:
        yield _why_no_gpu(torch)


def _why_no_gpu(torch: Torch) -> Finding:
    found = re.search(r"\b\d{3}\.\d+(\.\d+)?", _read(PROC / "driver/nvidia/version"))
    driver = f"NVIDIA's driver {found[0]}" if found else "a driver"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not found and not torch.complaint:
        return Finding("absent", "gpu", "there is no NVIDIA driver, so runs use the CPU")
    if torch.version is None:
        return Finding("warning", "gpu", f"there is {driver}", "fix torch, and ask again")
    if torch.cuda is None:
        cause = "this torch is built for CPUs only"
        remedy = f"install torch {_torch.SERIES} for CUDA, from https://pytorch.org/get-started"
    elif torch.complaint:
        cause = f"torch cannot use it: {torch.complaint}"
        remedy = f"update the driver for CUDA {torch.cuda}, or install torch for an older CUDA"
    elif visible is not None:
        cause = f"CUDA_VISIBLE_DEVICES is {visible!r}, which leaves no GPU"
        remedy = "unset it, or name a GPU that nvidia-smi lists"
    else:
        cause = "torch finds no GPU"
        remedy = "check that nvidia-smi lists one; a container needs `--gpus all` or the like"
    return Finding("warning", "gpu", f"there is {driver}, but {cause}", remedy)


def memory() -> Finding:
    lines = re.findall(r"^(\w+): +(\d+) kB", _read(PROC / "meminfo"), re.MULTILINE)
    figures = {name: int(kilobytes) * 1024 for name, kilobytes in lines}
    if "MemTotal" not in figures:
        remedy = "run ferl on Linux, with /proc mounted"
        return Finding("error", "memory", f"{PROC}/meminfo does not say how much there is", remedy)
    total = min([figures["MemTotal"], *_memory_limits()])
    free = min(total, figures.get("MemAvailable", total))
    limit = " (the limit of this container or job)" if total < figures["MemTotal"] else ""
    text = f"{size(total)}{limit}, of which at most {size(free)} is free"
    if free >= LITTLE_MEMORY:
        return Finding("ok", "memory", text)
    remedy = (
        f"full training on a CPU takes over {BYTES_PER_PARAMETER} bytes a parameter; free some, "
        "or set model.lora_rank. `ferl train --dry-run` estimates a run's need"
    )
    return Finding("warning", "memory", text, remedy)


def _memory_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup and those above it, in cgroups v1 or v2."""
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                if (limit := _read(CGROUPS / controllers / folder / name).strip()).isdigit():
                    yield int(limit)


def disks(runs: Path, gpus: int) -> Iterator[Finding]:
    yield _disk(
        "runs",
        runs,
        LITTLE_DISK,
        "choose another trainer.default_local_dir; a checkpoint takes 12 bytes a parameter",
        if_unwritable="error",
    )
    yield _disk("downloads", _hub_cache(), LITTLE_DISK, "set HF_HOME to another folder")
    yield _disk("scratch files", _scratch(), LITTLE_SCRATCH, "set TMPDIR to another folder")
    if gpus > 1:
        remedy = "give the container more, as with `docker run --shm-size=16g`"
        yield _disk("NCCL", SHARED_MEMORY, LITTLE_SCRATCH, remedy)


def _disk(
    purpose: str, folder: Path, little: int, remedy: str, if_unwritable: Level = "warning"
) -> Finding:
    folder = Path(os.path.abspath(folder))
    # A folder that is not there yet would be made inside this one.
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    try:
        with tempfile.TemporaryFile(dir=existing):
            free = shutil.disk_usage(existing).free
    except OSError as error:
        text = f"cannot write {purpose} to {folder}: {error.strerror}"
        return Finding(if_unwritable, "disk", text, remedy)
    if free < little:
        text = f"only {size(free)} is free for {purpose} in {folder}"
        return Finding("warning", "disk", text, remedy)
    return Finding("ok", "disk", f"{size(free)} is free for {purpose} in {folder}")


def _hub_cache() -> Path:
    """Where `huggingface_hub`, which may be missing, would keep models."""
    variable = os.environ.get
    home = variable("HF_HOME") or Path(variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.path.expanduser(variable("HF_HUB_CACHE") or Path(home, "hub")))


def _scratch() -> Path:
    """The scratch folder as the native module chooses it. `tempfile` would skip a bad one."""
    return Path(os.environ.get("TMPDIR") or "/tmp")


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
