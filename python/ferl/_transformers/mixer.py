"""ferl's attention, over a pack or over the KV blocks, as an operation of autograd."""

from typing import Any

import torch
from torch import Tensor

from .passes import Pass


def attend(
    current: Pass, mixer: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> Tensor:
    """[T, H, dv] from `query` [T, H, d], `key` [T, G, d] and `value` [T, G, dv]."""
    if key.shape[2] == value.shape[2]:
        qkv = torch.cat([query, key, value], 1).flatten(1)
    else:
        qkv = torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], 1)
    if torch.is_grad_enabled():
        y: Tensor = _Attention.apply(qkv, sinks, current, mixer)  # type: ignore[no-untyped-call]
    else:
        y = current.operators.attend(mixer, qkv, sinks)
    return y.view(*query.shape[:2], value.shape[2])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, sinks: Tensor | None, current: Pass, mixer: int) -> Tensor:
        ctx.current, ctx.mixer = current, mixer
        y = current.operators.attend(mixer, qkv, sinks)
        # Flash attention reads `y` again. Saved here too, autograd notices if it was overwritten.
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        # Reading them has a checkpointed layer run again, so that Rust has saved its operands.
        _ = ctx.saved_tensors
        return *ctx.current.operators.attend_backward(ctx.mixer, d_y), None, None
