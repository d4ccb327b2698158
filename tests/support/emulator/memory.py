"""The emulated GPU's memory: every tensor that is made while it is installed, unless pinned."""

import contextlib
import ctypes
import itertools
from pathlib import Path

import torch

FIELDS = "capacity allocated reserved peak_allocated peak_reserved capturing exempt"


class State(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in FIELDS.split()]


class Memory:
    """The Python half of allocator.cpp."""

    def __init__(self, library: Path):
        self._library = ctypes.CDLL(str(library))
        self._library.belongs_to.restype = ctypes.c_bool
        self._graphs = itertools.count(1)
        self.state = State.in_dll(self._library, "state")

    @contextlib.contextmanager
    def installed(self):
        self._library.install()
        try:
            yield
        finally:
            self._library.uninstall()

    def forget_tensors(self) -> None:
        self._library.install()

    def take_peaks(self) -> tuple[int, int]:
        state = self.state
        peaks = state.peak_allocated, state.peak_reserved
        state.peak_allocated, state.peak_reserved = state.allocated, state.reserved
        return peaks

    @contextlib.contextmanager
    def exempt(self):
        """For temporaries that the emulator needs and a GPU does not."""
        self.state.exempt += 1
        try:
            yield
        finally:
            self.state.exempt -= 1

    def start_graph(self) -> int:
        self.state.capturing = next(self._graphs)
        return self.state.capturing

    def drop_graph(self, graph: int) -> None:
        self._library.drop_graph(ctypes.c_int64(graph))

    def borrowed(self, tensor: torch.Tensor) -> torch.Tensor:
        """If the capture made `tensor`, a view of it that lets it be freed as on a GPU."""
        storage = tensor.untyped_storage()
        address, graph = ctypes.c_void_p(storage.data_ptr()), ctypes.c_int64(self.state.capturing)
        if not self._library.belongs_to(address, graph):
            return tensor
        alias = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), tensor.device, storage.nbytes()
        )
        return tensor.new_empty(0).set_(
            alias, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
