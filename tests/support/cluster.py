"""Ray clusters that send nothing off this machine.

A head asks the clouds' metadata addresses where it runs unless its home has a bootstrap file, so
each node gets a scratch home with one. Where that is permitted, it also gets a network namespace.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# Far more than anything here takes. It only turns a hang into a failure.
PATIENCE_S = 300
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
# For nodes and for drivers. A version of Ray that has no tokens ignores them.
SHARED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}
LOOPBACK = SHARED | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function, *arguments) -> None:
    if function(*arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Namespace:
    """A network with only a loopback device. It has no name, and goes with its last process."""

    def __init__(self) -> None:
        if shutil.which("ip") is None:
            raise OSError("the `ip` command, from iproute2, is missing")
        with self._coming_back():
            _call(_libc.unshare, _CLONE_NEWNET)
            self._descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.ip("link set lo up")

    def ip(self, command: str) -> None:
        with self.entered():
            subprocess.run(["ip", *command.split()], check=True)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread there, and so the threads and processes that it starts."""
        with self._coming_back():
            _call(_libc.setns, self._descriptor, _CLONE_NEWNET)
            yield

    @staticmethod
    @contextlib.contextmanager
    def _coming_back() -> Iterator[None]:
        with open("/proc/thread-self/ns/net") as home:
            _call(_libc.setns, home.fileno(), _CLONE_NEWNET)
            try:
                yield
            finally:
                _call(_libc.setns, home.fileno(), _CLONE_NEWNET)


class Node:
    """`ray start --block`, in the network of the thread that makes it."""

    def __init__(self, address: str, *options: str, environment: dict[str, str], prefix=()) -> None:
        # Ray keeps sockets there, whose paths must be short.
        self.home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            "HOME": str(self.home),
            "PYTHONUSERBASE": site.getuserbase(),
            **SHARED,
            # The machine may be full for reasons that are not the test's.
            "RAY_memory_monitor_refresh_ms": "0",
            # At Ray's usual low priority, any other work would starve the workers.
            "RAY_worker_niceness": "0",
            **environment,
        }
        self._log = self.home / "start.log"
        command = [*prefix, *RAY, "start", "--block", f"--node-ip-address={address}"]
        command += ["--num-cpus=2", "--num-gpus=0", "--object-store-memory=80000000"]
        command += ["--min-worker-port=0", "--max-worker-port=0", *options]
        if "--head" in options:
            command.append(f"--temp-dir={self.home}")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=os.environ | self.environment | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.home,
            )

    def __enter__(self) -> "Node":
        try:
            wait_until(lambda: "--block" in self._log.read_text() or self.process.poll())
            assert self.process.poll() is None, self._log.read_text()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_) -> None:
        self.kill()
        shutil.rmtree(self.home, ignore_errors=True)

    def kill(self) -> None:
        if self.process.poll() is None:
            kill_tree(self.process)


def loopback_head() -> tuple[Node, str]:
    """A node that is not yet up, and the address that it will have."""
    port = free_port()
    options = [f"--port={port}", "--include-dashboard=false", "--dashboard-agent-listen-port=0"]
    return Node("127.0.0.1", "--head", *options, environment=LOOPBACK), f"127.0.0.1:{port}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition: Callable[[], object]):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def _status(pid: int | str) -> list[str]:
    """The fields of `/proc/PID/stat` from the state on, or none."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    return []


def is_alive(pid: int) -> bool:
    return _status(pid)[:1] not in ([], ["Z"], ["X"])


def descendants(pid: int) -> list[int]:
    parents = {int(it): _status(it)[1:2] for it in os.listdir("/proc") if it.isdigit()}
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == [str(ancestor)]]
    return found[1:]


def kill_tree(process: subprocess.Popen) -> None:
    for pid in [process.pid, *descendants(process.pid)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()
