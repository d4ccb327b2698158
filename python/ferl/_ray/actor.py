"""The Ray actor of one rank.

It holds the rank's resources and computes in a child process, since only a parent learns which
signal ended a process. It is sent by value and imports nothing of ferl, so it can also tell of a
node where ferl is missing.
"""

import collections
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from typing import Any

import ray

# isort: split
import psutil  # Ray brings it along.

# A large process takes a while to die after the kernel has counted its kill.
KILL_WINDOW_S = 30

# As in `ferl._startup`: no file in the working folder may hide a standard module.
PRELUDE = "import sys; sys.path.sort(key=lambda entry: not entry)"
RUN_WORKER = f"{PRELUDE}; import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
VERSIONS = (
    PRELUDE
    + """
import importlib.metadata as metadata, json
found = {"Python": "{}.{}".format(*sys.version_info)}
for name in ("ferl", "torch"):
    first = next(iter(metadata.distributions(name=name)), None)
    found[name] = first.version.partition("+")[0] if first else "none"
print(json.dumps(found))
"""
)


def versions() -> Any:
    """Package versions, from a new process, since this one has the driver's paths too."""
    return json.loads(subprocess.check_output([sys.executable, "-c", VERSIONS]).splitlines()[-1])


def kill_counters() -> list[str]:
    """The files that count this cgroup's kills, and last the whole machine's, with its tenants'."""
    files = []
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as groups:
        for _, controllers, path in (line.strip().split(":", 2) for line in groups):
            if not controllers:
                files.append(f"/sys/fs/cgroup{path}/memory.events")
            elif controllers == "memory":
                files.append(f"/sys/fs/cgroup/memory{path}/memory.oom_control")
    return [*files, "/proc/vmstat"]


def out_of_memory_kills() -> int:
    """The processes that the kernel has killed so far for lack of memory."""
    for file in kill_counters():
        with contextlib.suppress(OSError, StopIteration), open(file) as counters:
            return next(int(line.split()[1]) for line in counters if line.startswith("oom_kill "))
    return 0


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, its in interfaces if any(a.address == address for a in its)), None)


class Worker:
    def survey(self) -> dict[str, Any]:
        node = ray.get_runtime_context().get_node_id()
        return {"node": node, "name": socket.gethostname(), "versions": versions()}

    def start(self, address: str, folder: str, environment: dict[str, str]) -> dict[str, int]:
        """Starts the process, with a listening socket as its standard input."""
        # As in a runtime environment, a value may refer to the node's own variables.
        environment = {name: os.path.expandvars(value) for name, value in environment.items()}
        environment = {"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, **environment}
        # Left to itself Gloo goes by the host's name, which often stands for the loopback address.
        if interface := interface_of(address):
            environment.setdefault("GLOO_SOCKET_IFNAME", interface)
        # Some clusters tell Ray not to set this, and every worker would then take the first GPU.
        if gpus := ray.get_gpu_ids():
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as listener:
            self._process = subprocess.Popen(
                [sys.executable, "-c", RUN_WORKER, "ferl._ray.worker", str(os.getpid())],
                stdin=listener.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder if os.path.isdir(folder) else None,
                env=environment,
                errors="replace",
            )
            return {"pid": self._process.pid, "port": listener.getsockname()[1]}

    def wait(self) -> dict[str, Any]:
        """Passes on what the process prints, and says how it ended."""
        output: collections.deque[str] = collections.deque(maxlen=20)
        copier = threading.Thread(target=self._copy_output, args=(output,), daemon=True)
        copier.start()
        kills = collections.deque([out_of_memory_kills()], maxlen=KILL_WINDOW_S)
        while self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            kills.append(out_of_memory_kills())
        copier.join(1)
        return {
            "code": self._process.returncode,
            "kernel_killed_for_memory": kills[-1] > kills[0],
            "output": "".join(output.copy()),
        }

    def state(self) -> str:
        """The state of the process as psutil names it, such as `stopped`."""
        return str(psutil.Process(self._process.pid).status())

    def _copy_output(self, recent: collections.deque[str]) -> None:
        for line in self._process.stdout or ():
            recent.append(line)
            print(line, end="", file=sys.stderr, flush=True)
