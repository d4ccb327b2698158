"""A cluster of one run's own, which sends nothing off the machine and leaves nothing behind."""

import contextlib
import importlib.metadata
import os
import re
import secrets
import shutil
import signal
import site
from pathlib import Path
from typing import Any

from . import SET_CHILD_SUBREAPER, prctl

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without it, Ray swaps the loopback address for one that the network can reach.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# About the least that Ray accepts. No tensor passes through it.
OBJECT_STORE_BYTES = 80 << 20
# Without tokens, any user of this machine could run code through the cluster.
FIRST_WITH_TOKENS = "2.52"


def lacks_tokens(version: str) -> bool:
    def release(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)[:2]]

    return release(version) < release(FIRST_WITH_TOKENS)


def version_without_tokens() -> str | None:
    """The version of Ray that is installed, if it is too old. Ray is not imported."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if lacks_tokens(version := importlib.metadata.version("ray")):
            return version
    return None


def prepare(folder: str, workers: int, gpus: int) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the arguments of `ray.init`, and the variables that workers get back."""
    prctl(SET_CHILD_SUBREAPER, 1)
    # Ray opens its own folder, with its sockets and logs, to every user. So that lies inside.
    os.chmod(folder, 0o700)
    # A head asks the clouds' metadata addresses where it runs, unless its home has this file.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    restored = {"HOME": os.path.expanduser("~")}
    os.environ.update(QUIET, PYTHONUSERBASE=site.getuserbase(), HOME=folder)
    # Ray then admits no other user of this machine.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())

    import ray  # It reads the environment as it is imported.

    # The plan went by the installed package, and another may come first on the path.
    if lacks_tokens(ray.__version__):
        raise RuntimeError(
            f"Ray {ray.__version__} has no token authentication, which came in {FIRST_WITH_TOKENS}"
        )
    options = {
        "address": "local",
        "num_cpus": workers,
        "num_gpus": gpus,
        "include_dashboard": False,
        "object_store_memory": OBJECT_STORE_BYTES,
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": os.path.join(folder, "ray"),
    }
    return options, restored


def remove(folder: str) -> None:
    """Ends the cluster. Orphans become our children, so killing those repeatedly ends all."""
    while children := _children():
        for child in children:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(OSError):
                os.waitpid(child, 0)
    shutil.rmtree(folder, ignore_errors=True)


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            parent = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.append(int(pid))
    return found
