"""Ends a forked child where it leaves the user's code, as it would at the end of a script.

It would otherwise go on into the host's own loop, and take or repeat other calls.
"""

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import thread as executor_threads
from typing import NoReturn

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
            end_child(error)
        raise
    if os.getpid() != parent:
        end_child(None)


def end_child(error: BaseException | None) -> NoReturn:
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
