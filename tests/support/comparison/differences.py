"""Says where two folders differ, in any bit but those of times, memory use and process ids."""

import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

from support.data import read_lines

UNREPEATABLE_FILES = {"workers.json"}
UNREPEATABLE_KEYS = (
    "ferl_version",
    "perf/cpu_memory_used_gb",
    "perf/mfu",
    "perf/throughput",
    "perf/time_per_step",
    "perf/worker_cpu_memory_used_gb",
    "template_date",
    "timing_s/",
)
# Warnings about the memory and the disk space that are free.
UNREPEATABLE_LINE = re.compile(r"is free now|the disk of .* free")
LINES_PER_FILE = 4

READERS = {
    ".json": lambda path: json.loads(path.read_bytes()),
    ".jsonl": read_lines,
    ".safetensors": load_file,
    ".yaml": lambda path: yaml.safe_load(path.read_bytes()),
}


def differences(old: Path, new: Path) -> Iterator[str]:
    old_files, new_files = (
        {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}
        for folder in (old, new)
    )
    assert old_files, f"the case left nothing in {old}"
    for file in sorted(old_files ^ new_files):
        yield f"{file}: only in the {'old' if file in old_files else 'new'} build"
    # Samples come first, since all else follows from them.
    for file in sorted(old_files & new_files, key=lambda it: ("rollouts" not in it.parts, it)):
        found = list(in_file(old / file, new / file))
        # Every line of a plan is shown, since none follows from another.
        shown = found if file.suffix == ".txt" else found[:LINES_PER_FILE]
        yield from (f"{file}: {difference}" for difference in shown)
        if len(found) > len(shown):
            yield f"{file}: and {len(found) - len(shown)} more"


def in_file(old: Path, new: Path) -> Iterator[str]:
    if old.name in UNREPEATABLE_FILES or old.read_bytes() == new.read_bytes():
        return
    if read := READERS.get(old.suffix):
        yield from in_value(read(old), read(new), "")
    else:
        texts = (path.read_text(errors="backslashreplace").splitlines() for path in (old, new))
        lines = ([line for line in text if not UNREPEATABLE_LINE.search(line)] for text in texts)
        yield from (line for line in difflib.ndiff(*lines) if line[0] in "+-")


def in_value(old, new, place: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key not in old or key not in new:
                yield f"{place}[{key}] is only in the {'old' if key in old else 'new'} build"
            elif not key.startswith(UNREPEATABLE_KEYS):
                yield from in_value(old[key], new[key], f"{place}[{key}]")
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield f"{place} had {len(old)} items, and has {len(new)}"
        for index, pair in enumerate(zip(old, new, strict=False)):
            yield from in_value(*pair, f"{place}[{index}]")
    elif isinstance(old, torch.Tensor):
        yield from in_tensor(old, new, place)
    # Unlike ==, this tells 0.0 from -0.0 and 1 from 1.0.
    elif repr(old) != repr(new):
        yield f"{place} was {old!r}, and is {new!r}"


def in_tensor(old: torch.Tensor, new: torch.Tensor, place: str) -> Iterator[str]:
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        yield f"{place} was {old.dtype} {list(old.shape)}, and is {new.dtype} {list(new.shape)}"
        return
    old_bytes, new_bytes = (it.reshape(-1, 1).view(torch.uint8) for it in (old, new))
    changed = (old_bytes != new_bytes).any(1).reshape(old.shape).nonzero().tolist()
    if changed:
        first = tuple(changed[0])
        yield (
            f"{place} differs in {len(changed)} of {old.numel()} values, by up to "
            f"{(old.double() - new.double()).abs().max():.1e}. "
            f"{changed[0]} was {old[first].item()!r}, and is {new[first].item()!r}"
        )
