"""A stage in a process of its own, which has all of the GPU and may hang or crash alone.

The parent writes one byte to start the stage. The child answers with a line of JSON for each
result. All else that it prints goes to a log.
"""

import contextlib
import dataclasses
import faulthandler
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ..._startup import module_command
from ..._torch import load_native
from .sizes import Size
from .stages import STAGES, Result, guarded

COMMAND = module_command(__package__)
# The first has a child print the Python stack of each thread, and the second its native stack.
PYTHON_STACKS, NATIVE_STACK = signal.SIGUSR1, signal.SIGUSR2
# The seconds that a late child gets after each signal. They are part of the stage's time.
STOPPING = {PYTHON_STACKS: 0.2, NATIVE_STACK: 1.8, signal.SIGKILL: 2.0}


@dataclasses.dataclass
class Ending:
    seconds: float
    # Why the process did not finish its stage.
    cause: str | None
    log: list[str]


class StageProcess:
    def __init__(self, name: str, scratch: Path) -> None:
        self.name, self._folder, self._log = name, scratch / name, scratch / f"{name}.log"
        self._folder.mkdir()
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                [*COMMAND, name, scratch],
                # With no verdicts of self-checks from earlier runs.
                env=os.environ | {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(scratch / "cache")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                # Ctrl-C goes to the parent alone, and the child follows it.
                start_new_session=True,
            )

    def run(self, seconds: float, on_result: Callable[[Result], None]) -> Ending:
        """Returns within `seconds`, or as soon as a child can be stopped."""
        start, allowed = time.monotonic(), max(seconds - sum(STOPPING.values()), 0)
        reader = threading.Thread(target=self._read, args=(on_result,), daemon=True)
        reader.start()
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):  # It died early, and its status says how.
            self._child.stdin.write(b"\n")
        if self.ends_within(allowed):
            cause = _cause(self._child.returncode)
        else:
            cause = f"it did not end within {allowed:.0f} s"
            for number, patience in STOPPING.items():
                self._child.send_signal(number)
                self.ends_within(patience)
        # A process that is stuck in the driver outlives SIGKILL, and keeps its pipe open.
        reader.join(0 if self._child.returncode is None else None)
        shutil.rmtree(self._folder, ignore_errors=True)
        log = self._log.read_text(errors="replace").splitlines()
        return Ending(time.monotonic() - start, cause, log)

    def ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)
        return self._child.returncode is not None

    def _read(self, on_result: Callable[[Result], None]) -> None:
        for line in self._child.stdout or []:
            try:
                result = Result(**json.loads(line))
            except ValueError:  # Printed while Python started, or cut short by a crash.
                continue
            on_result(result)

    def close(self) -> None:
        self._child.kill()
        self.ends_within(STOPPING[signal.SIGKILL])
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            pipe.close()


def _cause(status: int) -> str | None:
    if status < 0:
        return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"its process ended with status {status}" if status else None


def serve(name: str, scratch: Path, size: Size) -> NoReturn:
    """The child's half. It leaves the GPU alone until its turn."""
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    faulthandler.register(PYTHON_STACKS)
    load_native()
    from ... import _native

    _native.print_stack_on(NATIVE_STACK)
    stage = getattr(importlib.import_module(f".{STAGES[name].module}", __package__), name)
    if not os.read(0, 1):
        _end_with_parent(scratch)
    threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()
    for result in guarded("error", stage(size, scratch / name)):
        print(json.dumps(dataclasses.asdict(result)), file=results, flush=True)
    sys.stdout.flush()
    # Tearing down Python and CUDA takes seconds.
    os._exit(0)


def _end_with_parent(scratch: Path) -> NoReturn:
    """The pipe closes however the parent ends, and gigabytes of models should not stay behind."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)
