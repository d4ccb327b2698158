"""Loads the native module, and gives it what only Python has."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ._errors import describe, problem
from ._hub import Files, Hub
from ._interrupts import Interrupts
from ._streams import Stream, surviving
from ._torch import load_native

if TYPE_CHECKING:
    from ._custom_dataset import CustomDataset
    from ._loggers import Guarded
    from ._native import Session


@contextlib.contextmanager
def open_session(interrupts: Interrupts) -> Iterator[Session]:
    load_native()
    from . import _host, _native

    _host.use_builtins(_native.call_builtin)
    session = _native.Session(Host(interrupts), sys.executable, Stream("stdout"), Stream("stderr"))
    with (
        surviving("stdout"),
        surviving("stderr"),
        interrupts.watching(session),
        contextlib.closing(session),
    ):
        yield session


def describe_gpu(index: int) -> tuple[str, int]:
    """The GPU's name, and its memory in bytes."""
    import torch

    try:
        properties = torch.cuda.get_device_properties(index)
    except (AssertionError, RuntimeError) as error:
        raise problem(
            "trainer.device",
            f"cannot use GPU {index}: {describe(error)}",
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, or set trainer.device=cpu",
        ) from None
    return properties.name, properties.total_memory


class Host:
    """The Python half of `ferl_train::Host`. Its methods fail with `FerlError`."""

    def __init__(self, interrupts: Interrupts) -> None:
        self._interrupts = interrupts
        self._hub = Hub()

    def download(self, repository: str, files: Files, glob: str | None) -> Path:
        with self._interrupts.abandoning(repository):
            return self._hub.download(repository, files, glob)

    def gpu(self, index: int) -> tuple[str, int]:
        return describe_gpu(index)

    def ray(self) -> tuple[bool, str | None]:
        """Whether Ray is installed, and the address of the cluster that this program is in."""
        ray = sys.modules.get("ray")
        if ray is not None and ray.is_initialized():
            return True, ray.get_runtime_context().gcs_address
        return importlib.util.find_spec("ray") is not None, os.environ.get("RAY_ADDRESS") or None

    def chart_library(self) -> str:
        """The text of plotly.js, which a report embeds."""
        try:
            from plotly.offline import get_plotlyjs
        except ImportError as error:
            cause = f"a report needs plotly for its charts ({describe(error)})"
            raise problem("plotly", cause, f"run {sys.executable} -m pip install plotly") from None
        return str(get_plotlyjs())

    def logger(
        self, name: str, project: str, experiment: str, folder: str, settings: str, is_resumed: bool
    ) -> Guarded:
        from ._loggers import Guarded, Run

        return Guarded(
            name, Run(project, experiment, Path(folder), json.loads(settings), is_resumed)
        )

    def custom_dataset(
        self, path: str, name: str | None, files: list[str], tokenizer_folder: str, settings: str
    ) -> CustomDataset:
        from ._custom_dataset import CustomDataset

        with self._interrupts.abandoning("data.custom_cls"):
            return CustomDataset(path, name, files, tokenizer_folder, json.loads(settings))
