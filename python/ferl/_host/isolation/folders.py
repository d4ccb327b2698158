"""Makes the working directory that an episode changes to that episode's alone.

Linux lets a thread have one of its own. Where a sandbox forbids that, the process's is changed.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .scope import Scope, current

_CLONE_FS = 0x200
_libc = ctypes.CDLL(None)
_change_folder = os.chdir
# Where all other code runs. None until an episode has left it, so that until then nothing is done.
_home: str | None = None
_thread = threading.local()


def separate_folders() -> None:
    os.chdir, os.fchdir = _remembering(os.chdir), _remembering(os.fchdir)


@contextlib.contextmanager
def entered() -> Iterator[None]:
    """Has this thread work in the current episode's folder, and go back afterwards."""
    outer = getattr(_thread, "scope", None)
    try:
        _go(current.get())
        yield
    finally:
        _go(outer)


def _go(scope: Scope | None) -> None:
    _thread.scope = scope
    if _home is not None:
        _libc.unshare(_CLONE_FS)
        try:
            _change_folder((scope and scope.episode.folder) or _home)
        except OSError:  # The episode has removed it.
            _change_folder(_home)


def _remembering(change: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(change)
    def change_for_episode(*arguments: Any, **options: Any) -> None:
        global _home
        scope = current.get()
        if scope is None or _libc.unshare(_CLONE_FS) != 0:
            return change(*arguments, **options)
        _home = _home or os.getcwd()
        change(*arguments, **options)
        scope.episode.folder = os.getcwd()

    return change_for_episode
