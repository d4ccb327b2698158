"""A host's parent, and its subreaper. It forwards the output, and kills what the host leaves.

Linux makes it the parent of every orphan below it, so no process gets away by a new session or a
double fork. It ends as the host did, so the driver can take it for the host.
"""

import contextlib
import ctypes
import io
import os
import resource
import select
import signal
import sys
import threading
import time
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
# For processes that cannot be killed, and then for a reader that takes no more output.
_PATIENCE_S = 2.0


def fork_host() -> None:
    """Returns in the host, which is a child of this process."""
    # A handler, unlike SIG_IGN, is not passed on to the programs that a plug-in runs.
    signal.signal(signal.SIGHUP, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, no status would be kept.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    printed, output = os.pipe()
    sys.stdout.flush()
    if host := os.fork():
        os.close(output)
        _reap(host, printed)
    os.close(printed)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(output, descriptor)
        # With no buffer below the text, whose lock another thread may hold during a fork.
        raw, old = io.FileIO(descriptor, "w", closefd=False), getattr(sys, name)
        stream = io.TextIOWrapper(raw, old.encoding, old.errors, line_buffering=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.close(output)


def _reap(host: int, printed: int) -> NoReturn:
    os.setsid()  # Out of the process group that the driver kills.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: _signal(host, number))
    copier = threading.Thread(target=_copy, args=[printed], daemon=True)
    copier.start()
    threading.Thread(target=_kill_when_abandoned, daemon=True).start()
    while (ended := os.wait())[0] != host:
        pass
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    deadline = time.monotonic() + _PATIENCE_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _kill_children()
                time.sleep(0.002)
    copier.join(_PATIENCE_S)

    if (status := os.waitstatus_to_exitcode(ended[1])) < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _copy(printed: int) -> None:
    """Output that nobody can read any more is dropped, so that printing never fails."""
    while text := os.read(printed, 1 << 16):
        with contextlib.suppress(OSError):
            while text:
                select.select([], [2], [])
                with contextlib.suppress(BlockingIOError):
                    text = text[os.write(2, text) :]


def _kill_when_abandoned() -> None:
    """The driver kills the host's process group, but a plug-in may have left it."""
    driver = select.poll()
    driver.register(0, select.POLLHUP)
    driver.poll()
    _kill_children()


def _kill_children() -> None:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                _signal(int(pid), signal.SIGKILL)


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)
