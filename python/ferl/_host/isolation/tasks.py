"""Looks after each step of a plug-in's coroutines, between which other calls run."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any

from . import folders, forks


class Guarded(Coroutine[Any, Any, Any]):
    """A coroutine that runs in its episode's folder, and whose forks never reach the event loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any, /) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def __getattr__(self, name: str) -> Any:
        """asyncio and anyio look at the frame and the state of a task's coroutine."""
        return getattr(self._coroutine, name)

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        parent = os.getpid()
        try:
            with folders.entered():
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
                forks.end_child(None if isinstance(error, StopIteration) else error)
            raise


def guarded(awaitable: Awaitable[Any]) -> Awaitable[Any]:
    return Guarded(awaitable) if isinstance(awaitable, Coroutine) else awaitable


def make_task(loop: Any, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
    """An event loop's task factory."""
    return asyncio.Task(guarded(coroutine), loop=loop, **options)  # type: ignore[arg-type]
