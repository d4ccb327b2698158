"""Finds and kills the processes that one call has started, and no other call's.

Each carries the call's tag as its soft limit on file locks, which Linux does not enforce. Unlike a
parent, a process group or an environment variable, a limit stays with all of a process's
descendants: through `setsid`, a double fork and an emptied environment.
"""

import contextlib
import functools
import multiprocessing.util
import os
import resource
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from .scope import Scope, current, within
from .threads import follow_into_threads

_RLIMIT_LOCKS = 10
_NO_TAG = resource.getrlimit(_RLIMIT_LOCKS)[0]
# The time that the code which started a killed process has to collect its status.
_REAP_AFTER_S = 1.0

# Held while this process wears a tag, so that the process which it starts inherits it. It also
# keeps a fork from inheriting the pipes of another thread's `Popen`, which would wait for its end.
_spawning = threading.RLock()


@functools.cache
def tag_new_processes() -> None:
    """Wraps each way in which Python starts a process."""
    follow_into_threads()
    subprocess.Popen.__init__ = _tagging(subprocess.Popen.__init__)  # type: ignore[method-assign]
    for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp"):
        setattr(os, name, _tagging(getattr(os, name)))
    os.system = _spawning_a_shell(os.system)
    os.system.__module__ = "os"  # Where pickle looks for it.
    os.register_at_fork(after_in_child=_renew_lock)
    _spare_shared_workers()


def kill(scope: Scope) -> None:
    if not scope.has_spawned:
        return
    killed: set[int] = set()
    # Until none is left that was forked in the meantime.
    while found := _tagged(scope.tag) - killed:
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= found
    if killed:
        reaper = threading.Timer(_REAP_AFTER_S, _reap, [scope.tag])
        reaper.daemon = True
        reaper.start()


def _tagged(tag: int) -> set[int]:
    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == tag:
                found.add(pid)
    return found - {os.getpid()}


def _reap(tag: int) -> None:
    multiprocessing.active_children()  # It takes a process that another has reaped for alive.
    for pid in _tagged(tag):
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def _wear(tag: int, pid: int = 0) -> None:
    with contextlib.suppress(OSError, ValueError):
        resource.prlimit(pid, _RLIMIT_LOCKS, (tag, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def _note_spawn() -> int:
    """The tag for the new process."""
    if (scope := current.get()) is None:
        return _NO_TAG
    scope.has_spawned = True
    return scope.tag


def _renew_lock() -> None:
    global _spawning
    _spawning = threading.RLock()


def _tagging(spawn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(spawn)
    def spawn_with_tag(*arguments: Any, **options: Any) -> Any:
        with _spawning:
            parent, own = os.getpid(), resource.getrlimit(_RLIMIT_LOCKS)[0]
            try:
                _wear(_note_spawn())
                return spawn(*arguments, **options)
            finally:
                if os.getpid() == parent:
                    _wear(own)

    return spawn_with_tag


def _spawning_a_shell(system: Callable[[Any], int]) -> Any:
    """C's `system` returns only when the command has ended: too late to take the tag off."""

    @functools.wraps(system)
    def run(command: Any) -> int:
        if current.get() is None:
            return system(command)
        return os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", command], os.environ), 0)[1]

    return run


def _spare_shared_workers() -> None:
    """Some processes start on demand, during whichever call, and then serve every call."""
    makers: weakref.WeakKeyDictionary[Any, Scope | None] = weakref.WeakKeyDictionary()
    make = ProcessPoolExecutor.__init__
    submit: Callable[..., Any] = ProcessPoolExecutor.submit
    spawn = _tagging(multiprocessing.util.spawnv_passfds)

    @functools.wraps(make)
    def make_pool(pool: Any, *arguments: Any, **options: Any) -> None:
        make(pool, *arguments, **options)
        makers[pool] = current.get()

    @functools.wraps(submit)
    def submit_to_pool(pool: Any, /, *arguments: Any, **options: Any) -> Any:
        if makers.get(pool) not in (None, current.get()):
            makers[pool] = None
            for pid in list(pool._processes or ()):
                _wear(_NO_TAG, pid)
        with within(makers.get(pool)):
            return submit(pool, *arguments, **options)

    def spawn_python(path: Any, arguments: Any, descriptors: Any) -> Any:
        # The others are the resource tracker and the fork server.
        is_worker = "--multiprocessing-fork" in arguments
        with within(current.get() if is_worker else None):
            return spawn(path, arguments, descriptors)

    ProcessPoolExecutor.__init__ = make_pool  # type: ignore[method-assign, assignment]
    ProcessPoolExecutor.submit = submit_to_pool  # type: ignore[method-assign]
    multiprocessing.util.spawnv_passfds = spawn_python  # type: ignore[assignment]
