"""A processor's outputs for one item, as the safetensors file that travels to the workers.

Normalised pixels take only 256 values in each channel, and a mask takes two. Such a tensor is
stored as one byte for each element, with a table of the values under `NAME.table`.
"""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy
import torch

_TABLE = ".table"


def pack(tensors: Mapping[str, torch.Tensor], ramps: np.ndarray | None = None) -> bytes:
    """`ramps` is [channels, 2]: roughly what the processor makes of levels 0 and 255."""
    stored = {}
    for name, tensor in tensors.items():
        values = np.ascontiguousarray(tensor.numpy())
        ends = ramps if tensor.is_floating_point() else np.array([[0, 255]])
        if ends is not None and (tabulated := _tabulate(values, ends)):
            stored[name], stored[name + _TABLE] = tabulated
        else:
            stored[name] = values
    return safetensors.numpy.save(stored)


def unpack(file: bytes) -> dict[str, torch.Tensor]:
    """Exactly the tensors that `pack` was given."""
    stored = safetensors.numpy.load(file)
    for name in [name for name in stored if name + _TABLE in stored]:
        stored[name] = _look_up(stored[name], stored.pop(name + _TABLE))
    return {name: torch.from_numpy(values) for name, values in stored.items()}


def _tabulate(values: np.ndarray, ramps: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The levels and their table, [channels, 256], if they give `values` again and are smaller."""
    channels = len(ramps)
    if values.size < 4096 or values.ndim < 2 or values.shape[_channel_axis(values)] % channels:
        return None
    levels = np.empty(values.shape, np.uint8)
    table = np.zeros((channels, 256), values.dtype)
    for channel, (black, white) in enumerate(ramps.tolist()):
        wanted = _by_channel(values, channels)[:, channel]
        level = (wanted - np.float32(black)) * np.float32(255 / (white - black))
        level = np.rint(level, out=level).astype(np.intp).clip(0, 255)
        table[channel][level] = wanted
        if not np.array_equal(table[channel][level], wanted):
            return None
        _by_channel(levels, channels)[:, channel] = level
    return levels, table


def _look_up(levels: np.ndarray, table: np.ndarray) -> np.ndarray:
    values = np.empty(levels.shape, table.dtype)
    planes = _by_channel(levels, len(table))
    for channel, row in enumerate(table):
        _by_channel(values, len(table))[:, channel] = row.take(planes[:, channel])
    return values


def _channel_axis(array: np.ndarray) -> int:
    """Pixels are [patches, channels x rest] or [..., channels, height, width]."""
    return -1 if array.ndim == 2 else -3


def _by_channel(array: np.ndarray, channels: int) -> np.ndarray:
    """A view as [outer, channels, inner]."""
    outer = int(np.prod(array.shape[: _channel_axis(array)]))
    return array.reshape(outer, channels, -1)
