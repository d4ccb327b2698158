"""Cuts and joins the inputs of several items into those of one call of the tower each."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

PIXEL_VALUES = {"cuda": 1 << 25, "cpu": 0}
"""How large a batch may grow. A GPU takes about 40 tiles of 512 x 512 pixels. On a CPU each image
and each tile runs alone: its activations then stay in the cache, and no bit of its features depends
on the others."""


class Batch(NamedTuple):
    method: str
    """The model's method that takes these `tensors` by name. Their first axis is the batch."""
    tensors: dict[str, Tensor]

    def size(self) -> int:
        return max(tensor.numel() for tensor in self.tensors.values())

    def form(self) -> object:
        return self.method, {name: tensor.shape[1:] for name, tensor in self.tensors.items()}

    def tiles(self) -> Iterator["Batch"]:
        """Each tile of an item that has them along its second axis, as an item of its own."""
        for tile in zip(*(torch.split(it, 1, 1) for it in self.tensors.values()), strict=True):
            yield Batch(self.method, dict(zip(self.tensors, tile, strict=True)))


def joined(batches: list[Batch], most: int) -> Iterator[Batch]:
    """Joins neighbours of one form, up to a size of `most`."""
    run: list[Batch] = []
    size = 0
    for batch in batches:
        if run and (batch.form() != run[0].form() or size + batch.size() > most):
            yield _join(run)
            run, size = [], 0
        run.append(batch)
        size += batch.size()
    yield _join(run)


def _join(run: list[Batch]) -> Batch:
    method, first = run[0]
    return Batch(method, {name: torch.cat([it.tensors[name] for it in run]) for name in first})
