"""A processor's outputs for one item, as the safetensors file that travels to the workers.

Normalised pixels take only 256 values in each channel. They are stored as one byte each, with a
table of the values under `NAME.table`. A mask that is the same everywhere is stored as one element,
with its shape under `NAME.shape`.
"""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import safetensors.numpy
import torch

_TABLE, _SHAPE = ".table", ".shape"
# The bytes of a tensor that is too small to gain by either.
_SMALL = 8192

_Array = TypeVar("_Array", np.ndarray, torch.Tensor)


def pack(tensors: Mapping[str, torch.Tensor], ramps: np.ndarray | None = None) -> bytes:
    """`ramps` is [channels, 2]: roughly what the processor makes of levels 0 and 255."""
    stored = {}
    for name, tensor in tensors.items():
        stored[name] = values = np.ascontiguousarray(tensor.numpy())
        if values.nbytes < _SMALL:
            continue
        if not tensor.is_floating_point():
            if values.min() == values.max():
                stored[name], stored[name + _SHAPE] = values.ravel()[:1], np.array(values.shape)
        elif ramps is not None and (tabulated := _tabulate(values, ramps)):
            stored[name], stored[name + _TABLE] = tabulated
    return safetensors.numpy.save(stored)


def unpack(file: bytes, like: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
    """Exactly the tensors that `pack` was given.

    With `like`, pixels go to its device as levels, and are looked up there in its dtype.
    """
    stored = {name: torch.from_numpy(it) for name, it in safetensors.numpy.load(file).items()}
    for name in list(stored):
        if name + _TABLE in stored:
            table = stored.pop(name + _TABLE)
            stored[name] = _look_up(stored[name], table if like is None else table.to(like))
        elif name + _SHAPE in stored:
            stored[name] = stored[name].expand(stored.pop(name + _SHAPE).tolist()).contiguous()
    return stored


def _tabulate(values: np.ndarray, ramps: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The levels and their table, [channels, 256], if they give `values` again."""
    channels = len(ramps)
    if values.ndim < 2 or values.shape[_channel_axis(values)] % channels:
        return None
    levels = np.empty(values.shape, np.uint8)
    table = np.zeros((channels, 256), values.dtype)
    for channel, (black, white) in enumerate(ramps.tolist()):
        wanted = _by_channel(values, channels)[:, channel].ravel()
        level = wanted - np.float32(black)
        level *= np.float32(255 / (white - black))
        level = np.rint(level, out=level).clip(0, 255, out=level).astype(np.uint8)
        table[channel][level] = wanted
        if not np.array_equal(table[channel][level], wanted):
            return None
        plane = _by_channel(levels, channels)[:, channel]
        plane[:] = level.reshape(plane.shape)
    return levels, table


def _look_up(levels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """On the device of `table`."""
    planes = _by_channel(levels.to(table.device), len(table))
    values = table.new_empty(planes.shape)
    for channel, row in enumerate(table):
        indices = planes[:, channel].int()
        values[:, channel] = row.index_select(0, indices.flatten()).view(indices.shape)
    return values.view(levels.shape)


def _channel_axis(array: _Array) -> int:
    """Pixels are [patches, channels x rest] or [..., channels, height, width]."""
    return -1 if array.ndim == 2 else -3


def _by_channel(array: _Array, channels: int) -> _Array:
    """A view as [outer, channels, inner]."""
    outer = math.prod(array.shape[: _channel_axis(array)])
    return array.reshape(outer, channels, -1)
