"""Runs the driver's commands on standard input, one JSON message a line, until it closes.

The messages are defined in `crates/cluster/src/ray/process.rs`. Ray has a process to itself
because it takes over signals and logging, and ends the process that loses its cluster.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from .._errors import describe
from . import private

# How long a cluster that we only joined has to confirm that the actors have ended.
LEAVE_S = 4
# Parts of a runtime environment that install packages, perhaps with a token from `env_vars`.
INSTALLERS = {"pip", "uv", "conda"}
# Variables that an actor's Python needs in order to start, and that Ray may add to.
SEARCH_PATHS = {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"}


class Driver:
    """The connection to the driver, and what must be undone once it has gone."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(0))
        self._sending = threading.Lock()
        self.commands: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.clean_up: Callable[[], None] = lambda: None
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: dict[str, Any]) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _listen(self) -> NoReturn:
        with contextlib.suppress(OSError, ValueError):
            for line in self._socket.makefile("rb"):
                self.commands.put(json.loads(line))
        # Ray would now complain of the deaths that we cause.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        cleaner = threading.Thread(target=self.clean_up, daemon=True)
        cleaner.start()
        cleaner.join(LEAVE_S)
        os._exit(0)


def ignore_signals() -> None:
    """`ray job stop` signals every process of a job, and the driver needs this one to save."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def divide(runtime_env: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Splits a runtime environment into Ray's part and the variables sent straight to workers.

    Ray writes a runtime environment to its logs, so it gets no variable that it can do without.
    In settings null means unset, and a variable's value may have been read as a number.
    """
    given = {key: value for key, value in runtime_env.items() if value is not None}
    if not isinstance(variables := given.get("env_vars"), dict):
        return given, {}
    direct = {name: str(value) for name, value in variables.items() if value is not None}
    needed = list(direct) if INSTALLERS & given.keys() else SEARCH_PATHS & direct.keys()
    return given | {"env_vars": {name: direct.pop(name) for name in needed}}, direct


def serve(driver: Driver) -> NoReturn:
    connect = driver.commands.get()["connect"]
    options = {"address": connect["address"]}
    environment: dict[str, str] = {}
    if own := connect["private"]:
        driver.clean_up = lambda: private.remove(own["folder"])
        options, environment = private.prepare(**own)

    from .cluster import Cluster  # Ray reads the environment as it is imported.

    runtime_env, variables = divide(connect["runtime_env"])
    cluster = Cluster(options | {"runtime_env": runtime_env}, environment | variables, driver.send)
    ignore_signals()
    if not own:
        driver.clean_up = cluster.leave
    driver.send({"connected": cluster.describe()})
    while True:
        ((name, arguments),) = driver.commands.get().items()
        driver.send(getattr(cluster, name)(**arguments))


def main() -> None:
    ignore_signals()
    driver = Driver()
    try:
        serve(driver)
    except BaseException as error:
        driver.send({"failed": describe(error)})
        threading.Event().wait()


if __name__ == "__main__":
    main()
