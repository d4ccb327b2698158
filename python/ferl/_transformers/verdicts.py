"""Remembers the start-up check's verdicts on disk. A cache that fails only costs time."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import ferl

Verdict = str | None
"""What differed, or None."""


def remembered(constants: str, check: Callable[[], Verdict]) -> Verdict:
    """The verdict on a model with these constants, from `check` if there is none yet."""
    key = hashlib.sha256(repr((constants, _versions())).encode()).hexdigest()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(cache, "ferl", "families", f"{key}.json")
    with contextlib.suppress(OSError, ValueError):
        match json.loads(path.read_bytes()):
            case {"key": stored, "refusal": str() | None as verdict} if stored == key:
                return verdict
    verdict = check()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_text(json.dumps({"key": key, "refusal": verdict}))
            draft.replace(path)
    return verdict


def _versions() -> list[object]:
    """With ferl's own files, which change within a version when it is built from its source."""
    patterns = ("_transformers/*.py", "_tower/*.py", "_media/*.py", "_native*.so")
    files = sorted(file for it in patterns for file in Path(__file__).parents[1].glob(it))
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return [ferl.__version__, transformers.__version__, torch.__version__, stamps]
