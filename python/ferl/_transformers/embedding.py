"""ferl's token embedding, whose rows tensor-parallel workers divide, inside the model's module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .passes import Pass


def adopt_embedding(embedding: nn.Module, current: Pass) -> None:
    """Only the look-up is replaced, since a subclass may go on to scale or normalise the rows."""
    forward = embedding.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        with _LookingUp(current):
            return forward(*args, **kwargs)

    embedding.forward = run


class _LookingUp(TorchFunctionMode):
    def __init__(self, current: Pass) -> None:
        self._current = current

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.embedding:
            return func(*args, **(kwargs or {}))
        ids, current = args[0], self._current
        rows = _Embedding.apply(ids.flatten(), current.anchor, current, kwargs["padding_idx"])  # type: ignore[no-untyped-call]
        return rows.unflatten(0, ids.shape)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, anchor: Tensor, current: Pass, pad: int | None) -> Tensor:
        ctx.ids, ctx.current, ctx.pad = ids, current, pad
        return current.operators.embed(ids)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[None, ...]:
        if ctx.pad is not None:
            # As in torch, the pad's row gets no gradient.
            d_rows = d_rows.masked_fill((ctx.ids == ctx.pad)[:, None], 0)
        ctx.current.operators.embed_backward(ctx.ids, d_rows)
        return None, None, None, None
