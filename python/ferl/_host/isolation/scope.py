"""What belongs to one call of a plug-in, and follows it into its tasks and threads."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from . import forks

_T = TypeVar("_T")

_numbers = itertools.count()


@dataclass
class RandomState:
    """An episode's own versions of the global random generators."""

    seed: int | None = None
    """With none, it draws from the process's generators until its code seeds them."""
    generators: dict[str, Any] = field(default_factory=dict)
    """By library. Each is made at its first use."""


@dataclass(eq=False)
class Scope:
    random: RandomState = field(default_factory=RandomState)
    tag: int = field(default_factory=lambda: os.getpid() << 40 | next(_numbers))
    """Marks the processes that the call starts. No other call on this machine has it."""
    has_spawned: bool = False


current: ContextVar[Scope | None] = ContextVar("scope", default=None)
# For each standard stream, the targets of the `redirect_stdout` blocks that the code is in.
redirections: dict[str, ContextVar[tuple[Any, ...]]] = {
    name: ContextVar(name, default=()) for name in ("stdout", "stderr")
}


@contextlib.contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@functools.cache
def follow_into_threads() -> None:
    """Tasks inherit context variables by themselves, and threads do not."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_in_scope(thread: Any) -> None:
        if current.get() is not None:
            thread.run = _carried(thread.run)
        start(thread)

    @functools.wraps(submit)
    def submit_in_scope(pool: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return submit(pool, _carried(function), *arguments, **options)

    threading.Thread.start = start_in_scope  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_in_scope  # type: ignore[method-assign, assignment]


def _carried(function: Callable[..., _T]) -> Callable[..., _T]:
    """Only our variables, since libraries expect a new thread to have none of theirs."""
    variables: list[ContextVar[Any]] = [current, *redirections.values()]
    values = [(variable, variable.get()) for variable in variables]

    def run(*arguments: Any, **options: Any) -> _T:
        with contextlib.ExitStack() as stack:
            for variable, value in values:
                stack.enter_context(setting(variable, value))
            with forks.ending_children():
                return function(*arguments, **options)

    return run
