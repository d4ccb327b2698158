"""One of ferl's layers, whose backward pass is written out, as an operation of autograd."""

from typing import Any

import torch
from torch import Tensor

from .passes import ModuleId, Pass


def apply_layer(current: Pass, name: str, id: ModuleId, x: Tensor, *options: Any) -> Tensor:
    """Calls the operator `name` on the rows `x`, and later `name_backward` if there is a tape."""
    y: Tensor
    if torch.is_grad_enabled():
        y = _Layer.apply(x, current.anchor, current, name, id, options)  # type: ignore[no-untyped-call]
    else:
        y = getattr(current.operators, name)(id, x, *options)
    return y


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor, current: Pass, name: str, id: ModuleId, options: Any
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.current, ctx.name, ctx.id, ctx.options = current, name, id, options
        y: Tensor = getattr(current.operators, name)(id, x, *options)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        backward = getattr(ctx.current.operators, f"{ctx.name}_backward")
        return backward(ctx.id, d_y, x, *ctx.options), None, None, None, None, None
