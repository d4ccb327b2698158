"""Records and replays work as a CUDA graph does: the same launches on the same memory."""

import contextlib
import ctypes
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .log import Call, Log, launches_nothing
from .memory import Memory

aten = torch.ops.aten

# ferl reads a value, or starts a tensor of host values, with these. CUDA allows neither.
FORBIDDEN = {aten._local_scalar_dense.default, aten.zeros.default}


class Graph(TorchDispatchMode):
    def __init__(self, driver: Path, counts: Counter, log: Log, memory: Memory):
        super().__init__()
        self._driver, self._counts = ctypes.CDLL(str(driver)), counts
        self._log, self._memory = log, memory
        self._driver.start_record.restype = ctypes.c_void_p
        # The launches and operators that a replay runs, in order.
        self.nodes: list[Call] = []
        # Each of torch's operators, after how many of ferl's launches it came.
        self._operators = []
        self._made = []

    def __enter__(self):
        self._record = ctypes.c_void_p(self._driver.start_record())
        weakref.finalize(self, self._memory.drop_graph, self._memory.start_graph())
        self._capture = contextlib.ExitStack()
        self._capture.enter_context(_disable_current_modes())
        self._capture.enter_context(self._log.into(self.nodes))
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._driver.stop_record()
        self._memory.state.capturing = 0
        self._counts["captures"] += 1
        self._spoil()
        self._capture.close()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in FORBIDDEN, f"{operator} cannot be captured"
        result = operator(*args, **(kwargs or {}))
        if not launches_nothing(operator):
            self.nodes.append(Call("operator", operator.overloadpacket.__name__, 0))
        if not operator.is_view:
            made = [] if operator._schema.is_mutable else tree_leaves(result)
            kept = tree_map_only(torch.Tensor, self._memory.borrowed, (args, kwargs or {}, made))
            self._made += kept[2]
            self._operators.append((self._driver.record_length(self._record), operator, *kept))
        return result

    def _spoil(self) -> None:
        """A capture computes nothing, and another graph may use the same memory."""
        for tensor in self._made:
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)

    def replay(self) -> None:
        self._counts["replays"] += 1
        self._log.add(Call("replay", "", len(self.nodes)))
        with _disable_current_modes(), self._memory.exempt():
            self._spoil()
            launched = 0
            for launches, operator, args, kwargs, made in self._operators:
                self._launch(range(launched, launches))
                launched = launches
                for tensor, new in zip(made, tree_leaves(operator(*args, **kwargs)), strict=False):
                    tensor.copy_(new)
            self._launch(range(launched, self._driver.record_length(self._record)))

    def _launch(self, indices: range) -> None:
        for index in indices:
            assert self._driver.run_recorded(self._record, index) == 0
