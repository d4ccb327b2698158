"""Standard output and standard error, which a run must outlive."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, Literal, TextIO

Name = Literal["stdout", "stderr"]


class Stream:
    """`sys.stdout` or `sys.stderr` as it is at each moment, which in a notebook is the cell."""

    def __init__(self, name: Name) -> None:
        self._name = name

    def write(self, text: str) -> None:
        stream = getattr(sys, self._name)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()

    def is_terminal(self) -> bool:
        return bool(getattr(sys, self._name).isatty())


class Surviving:
    """A stream that turns into `/dev/null` once its pipe is closed or its terminal has hung up."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def surviving(name: Name) -> Iterator[None]:
    """Wraps the standard streams, so that no plug-in in this process fails because it prints."""
    stream = getattr(sys, name)
    if stream is None or isinstance(stream, Surviving):
        yield
        return
    wrapper = Surviving(stream)
    setattr(sys, name, wrapper)
    try:
        yield
    finally:
        with contextlib.suppress(OSError, ValueError):  # A full disk, or a stream that is closed.
            wrapper.flush()
        if getattr(sys, name) is wrapper:
            setattr(sys, name, stream)
