"""ferl's fused RMS norm, in place of a module that computes the same in many operators."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .passes import ModuleId, Pass


def adopt_norm(module: nn.Module, current: Pass, id: ModuleId) -> None:
    """Leaves the module alone unless it is the plain RMS norm, with the weight of module `id`."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if (
        type(module).__name__.endswith("RMSNorm")
        and isinstance(eps, float)
        and _is_plain(module, eps)
    ):
        module.forward = partial(_norm, current, id, eps)


def _is_plain(module: nn.Module, eps: float) -> bool:
    """Names do not tell: some such modules add 1 to the weight, or take a gate, or have groups."""
    tensors = module.state_dict()
    if list(tensors) != ["weight"] or tensors["weight"].ndim != 1:
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    width = len(tensors["weight"])
    values = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    # One row is small enough for `eps` to matter, and one large enough to meet any clamp.
    weight, x = values[0], values[1:] * torch.tensor([[eps**0.5], [1.0], [1e4]])
    actual = torch.func.functional_call(module, {"weight": weight}, x[None])[0]
    expected = nn.functional.rms_norm(x, [width], weight, eps)
    return actual.shape == expected.shape and torch.allclose(actual, expected, 1e-5, 1e-6)


def _norm(current: Pass, id: ModuleId, eps: float, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        y: Tensor = _Norm.apply(rows, current.anchor, current, id, eps)  # type: ignore[no-untyped-call]
    else:
        y = current.operators.rms_norm(id, rows, eps)
    return y.view(x.shape)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor, current: Pass, id: ModuleId, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.current, ctx.id, ctx.eps = current, id, eps
        return current.operators.rms_norm(id, x, eps)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return (
            ctx.current.operators.rms_norm_backward(ctx.id, d_y, x, ctx.eps),
            None,
            None,
            None,
            None,
        )
