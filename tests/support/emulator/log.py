"""What the host asks of the emulated GPU, in order."""

import contextlib
import ctypes
from pathlib import Path
from typing import NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode


class Call(NamedTuple):
    """
    | kind             | name                  | size                                  |
    |------------------|-----------------------|---------------------------------------|
    | launch           | one of ferl's kernels | blocks along x                        |
    | operator         | one of torch's        | 0                                     |
    | replay           |                       | the graph's launches and operators    |
    | upload, download | compute or background | bytes                                 |
    | wait             | compute or background | the copies queued after the one meant |
    | pin              |                       | bytes                                 |

    ferl makes a tensor of host values with the operator `zeros`, and reads one value with
    `_local_scalar_dense`.
    """

    kind: str
    name: str
    size: int


def launches_nothing(operator) -> bool:
    name = operator.overloadpacket.__name__
    return operator.is_view or "empty" in name or name in ("_unsafe_view", "set_")


class Log:
    def __init__(self, driver: Path):
        self._hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(driver)), "on_call")
        self._calls: list[Call] | None = None

        @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t)
        def on_call(kind: bytes, name: bytes, size: int) -> None:
            self.add(Call(kind.decode(), name.decode(), size))

        self._on_call = on_call

    def add(self, call: Call) -> None:
        if self._calls is not None:
            self._calls.append(call)

    @contextlib.contextmanager
    def into(self, calls: list[Call] | None):
        """Sends the driver's calls to `calls` for a while, and no longer to the list before."""
        before = self._calls, self._hook.value
        self._calls = calls
        self._hook.value = ctypes.cast(self._on_call, ctypes.c_void_p).value
        try:
            yield calls
        finally:
            self._calls, self._hook.value = before


class Operators(TorchDispatchMode):
    """Adds torch's operators to a log."""

    def __init__(self, log: Log):
        super().__init__()
        self._log = log

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not launches_nothing(operator):
            self._log.add(Call("operator", operator.overloadpacket.__name__, 0))
        return operator(*args, **(kwargs or {}))
