"""Runs torch on the threads that decode, which Rust has started and Python does not know."""

import atexit
import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._errors import problem

# The OpenMP runtime that torch has loaded. Its count of threads belongs to the calling thread,
# where `torch.set_num_threads` would set the whole process's.
_OPENMP = ctypes.CDLL(torch._C.__file__)


class _Calls:
    """Python's exit ends any other thread where it is, and inside torch that aborts the process."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = 0
        self._is_closed = False

    def begin(self) -> None:
        with self._changed:
            if self._is_closed:
                raise problem("image", "the program is ending", "keep it running")
            self._running += 1

    def end(self) -> None:
        with self._changed:
            self._running -= 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._running, timeout=30)


_CALLS = _Calls()
atexit.register(_CALLS.close)


@contextmanager
def on_one_core() -> Iterator[None]:
    """Items are processed side by side, so none takes a team of threads from the sampler.

    Use it as a decorator, so that the function's tensors are also freed inside it.
    """
    _CALLS.begin()
    # Asking also makes torch set this thread's count, which it does only once.
    usual = torch.get_num_threads()
    _OPENMP.omp_set_num_threads(1)
    try:
        yield
    finally:
        _OPENMP.omp_set_num_threads(usual)
        _CALLS.end()
