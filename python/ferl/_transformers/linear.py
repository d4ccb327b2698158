"""ferl's linear layer in place of `nn.Linear`: the tuned products, f32 gradients and LoRA."""

from typing import Any

import torch
from torch import Tensor

from .passes import ModuleId, Pass


def linear(current: Pass, id: ModuleId, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        y: Tensor = _Linear.apply(rows, current.anchor, current, id)  # type: ignore[no-untyped-call]
    else:
        y = current.operators.linear(id, rows)
    return y.view(*x.shape[:-1], y.shape[1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, current: Pass, id: ModuleId) -> Tensor:
        ctx.save_for_backward(x)
        ctx.current, ctx.id = current, id
        return current.operators.linear(id, x)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return ctx.current.operators.linear_backward(ctx.id, d_y, x), None, None, None
