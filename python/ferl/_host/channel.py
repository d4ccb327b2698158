"""A host's connection to the driver: the socket on standard input, one JSON message a line."""

import contextlib
import json
import os
import socket
import threading
from typing import Any

from .results import encode


class Channel:
    """Moves the socket out of the reach of `input()` and of subprocesses."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(0))
        self._lines = self._socket.makefile("rb")
        self._sending = threading.Lock()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def receive(self) -> Any:
        """The next request, or None when the driver has no more or was killed."""
        try:
            line = self._lines.readline()
        except ConnectionError:
            return None
        return json.loads(line) if line.endswith(b"\n") else None

    def send(self, reply: object) -> None:
        line = encode(reply).encode() + b"\n"
        # If the driver is gone, the next `receive` says so.
        with self._sending, contextlib.suppress(ConnectionError):
            self._socket.sendall(line)

    def _leave_to_parent(self) -> None:
        """A forked child gets a socket whose other end is closed."""
        self._sending = threading.Lock()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            os.dup2(ours.fileno(), self._socket.fileno(), inheritable=False)
