"""Finds out whether a module's forward pass can be replayed as a CUDA graph."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


class HostWatch(TorchDispatchMode):
    """Notes any operator that waits for the device, or that takes values from the host."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_seen_host = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.has_seen_host |= _involves_host(func, args, result)
        return result


def _involves_host(func: Any, args: Any, result: Any) -> bool:
    if func in _INDEXING:
        # A mask is first turned into a list of indices, whose length the host must know.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func is aten._to_copy.default:
        return bool(args[0].device != result.device)
    if func is aten.copy_.default:
        return bool(args[0].device != args[1].device)
    # `lift_fresh` follows `torch.tensor`, whose values are Python's.
    return func is aten.lift_fresh.default or not _WAITING.isdisjoint(func.tags)
