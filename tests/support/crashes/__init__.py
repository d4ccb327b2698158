"""Runs that are killed, or whose disk fills, at a chosen change to their folder."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

HERE = Path(__file__).parent


class Victims:
    """Forks of one process that has imported torch, so that each starts at once."""

    def __init__(self, parent: subprocess.Popen, log: Path) -> None:
        self._parent, self._log = parent, log

    def seen_from_outside(self, path: Path) -> Path:
        """A path of the victims' own mount namespace."""
        return Path(f"/proc/{self._parent.pid}/root{path}")

    def run(self, arguments: Sequence, fault: Sequence = ()) -> tuple[int, str]:
        """The exit status and the output of `ferl ARGUMENTS`."""
        order = {"arguments": [*map(str, arguments)], "fault": fault, "log": str(self._log)}
        print(json.dumps(order), file=self._parent.stdin, flush=True)
        status, output = int(self._parent.stdout.readline()), self._log.read_text()
        assert "panicked" not in output and "Traceback" not in output, output
        return status, output


def kill(folder: Path, change: int, delay_s: float = 0.0) -> list:
    """SIGKILL, `delay_s` after the run begins its `change`th change to `folder`."""
    return [str(folder.resolve()), change, False, int(delay_s * 1e9)]


def fill(folder: Path, change: int) -> list:
    """ENOSPC for every change from that one on."""
    return [str(folder.resolve()), change, True, 0]


@contextlib.contextmanager
def start(scratch: Path, launcher: Sequence[str] = ()) -> Iterator[Victims]:
    library = scratch / "disk.so"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC"]
    subprocess.run([*compiler, HERE / "disk.cpp", "-o", library, "-ldl", "-lrt"], check=True)
    command = [*launcher, "env", f"LD_PRELOAD={library}", sys.executable, HERE / "parent.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as parent:
        try:
            yield Victims(parent, scratch / "output.txt")
        finally:
            parent.kill()
