"""Ends a forked child where it leaves the user's code, as it would at the end of a script.

It would otherwise go on into the host's own loop, and take or repeat other calls.
"""

import asyncio
import atexit
import contextlib
import gc
import io
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import thread as executor_threads
from typing import Any, NoReturn

from ..results import user_traceback

_is_host = False


def own_process() -> None:
    """Declares that all exit handlers and open files are plug-ins', so a child may finish them."""
    global _is_host
    _is_host = True


@contextlib.contextmanager
def ending_children() -> Iterator[None]:
    parent = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != parent:
            _exit(error)
        raise
    if os.getpid() != parent:
        _exit(None)


class Guarded(Coroutine[Any, Any, Any]):
    """A coroutine whose forked children never get back to the event loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any, /) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self  # type: ignore[return-value]

    def __next__(self) -> Any:
        return self.send(None)

    def __getattr__(self, name: str) -> Any:
        """asyncio and anyio look at the frame and the state of a task's coroutine."""
        return getattr(self._coroutine, name)

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        parent = os.getpid()
        try:
            awaited = resume(*arguments)
            while os.getpid() != parent:
                if awaited is None:  # `asyncio.sleep(0)`
                    awaited = self._coroutine.send(None)
                else:
                    error = RuntimeError("a forked child cannot wait on its parent's event loop")
                    awaited = self._coroutine.throw(error)
            return awaited
        except BaseException as error:
            if os.getpid() != parent:
                _exit(None if isinstance(error, StopIteration) else error)
            raise


def guarded(awaitable: Awaitable[Any]) -> Awaitable[Any]:
    return Guarded(awaitable) if isinstance(awaitable, Coroutine) else awaitable


def make_task(loop: Any, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
    """An event loop's task factory."""
    return asyncio.Task(guarded(coroutine), loop=loop, **options)  # type: ignore[arg-type]


def _exit(error: BaseException | None) -> NoReturn:
    status = 1
    try:
        code = error.code if isinstance(error, SystemExit) else error and user_traceback(error)
        if code is None or isinstance(code, int):
            status = (code or 0) & 0xFF
        else:
            print(code, file=sys.stderr)
        threading._shutdown()  # type: ignore[attr-defined]  # Waits for the child's own threads.
        files = [sys.stdout, sys.stderr]
        if _is_host:
            atexit._run_exitfuncs()
            buffered = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
            files += [thing for thing in gc.get_objects() if type(thing) in buffered]
        for file in files:
            with contextlib.suppress(Exception):
                file.flush()
    finally:
        os._exit(status)


# Older Pythons have a child of an executor's thread join that thread, which is itself. A
# `multiprocessing.Process` that a sync tool starts would therefore always end with status 1.
os.register_at_fork(after_in_child=executor_threads._threads_queues.clear)  # type: ignore[attr-defined]
