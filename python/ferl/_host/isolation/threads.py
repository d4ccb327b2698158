"""Carries a call's scope into the threads that it starts or gives work to."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from . import folders, forks
from .scope import current, within

_T = TypeVar("_T")


@functools.cache
def follow_into_threads() -> None:
    """Tasks inherit context variables by themselves, and threads do not."""
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_in_scope(thread: Any) -> None:
        if current.get() is not None:
            thread.run = _carried(thread.run)
        start(thread)

    @functools.wraps(submit)
    def submit_in_scope(pool: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return submit(pool, _carried(function), *arguments, **options)

    threading.Thread.start = start_in_scope  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_in_scope  # type: ignore[method-assign]


def _carried(function: Callable[..., _T]) -> Callable[..., _T]:
    """Not the whole context, since libraries expect a new thread to have none of theirs."""
    scope = current.get()

    def run(*arguments: Any, **options: Any) -> _T:
        with within(scope), folders.entered(), forks.ending_children():
            return function(*arguments, **options)

    return run
