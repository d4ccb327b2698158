"""transformers' experts on ferl's grouped products: T tokens become N = T k rows, sorted by expert.

Where workers divide the experts, the rows and the biases are those of this worker's experts. The
activation, the biases and any norm stay the module's own.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._native import Dispatch
from .layers import apply_layer
from .passes import ModuleId, Pass


def adopt_experts(module: nn.Module, name: str, current: Pass, id: ModuleId) -> None:
    """Has ferl multiply by the module's tensor `name`, such as `down_proj`."""
    vars(module).setdefault("ferl_products", {})[name] = current, id


def _forward(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The sum [T, D] of the experts `ids` [T, k] of each token, times their `weights` [T, k]."""
    current, _ = module.ferl_products["down_proj"]
    dispatch = current.operators.dispatch(ids.long(), module.num_experts)

    def project(name: str, rows: Tensor) -> Tensor:
        _, id = module.ferl_products[name]
        y = apply_layer(current, "experts", id, rows, dispatch)
        if module.has_bias:
            # In f32, so that the gradient is summed in f32.
            y += getattr(module, f"{name}_bias").float().index_select(0, dispatch.row_experts())
        return y

    rows = _Permute.apply(x, current, dispatch)  # type: ignore[no-untyped-call]
    if module.has_gate:
        rows = module._apply_gate(project("gate_up_proj", rows))
    else:
        rows = module.act_fn(project("up_proj", rows))
    rows = project("down_proj", rows)
    if module.has_post_expert_norm:
        # The norm is a module of its own, so every worker has all its weights.
        rows = module._apply_post_expert_norm(rows, dispatch.row_experts() + dispatch.first_expert)
    y: Tensor = _Combine.apply(rows.contiguous(), weights.float().contiguous(), current, dispatch)  # type: ignore[no-untyped-call]
    return y.to(x.dtype)


ALL_EXPERTS_FUNCTIONS.register("ferl", _forward)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, current: Pass, dispatch: Dispatch) -> Tensor:
        ctx.current, ctx.dispatch = current, dispatch
        return current.operators.permute(dispatch, x)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.current.operators.combine(ctx.dispatch, d_rows.contiguous(), None), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, current: Pass, dispatch: Dispatch
    ) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.current, ctx.dispatch = current, dispatch
        return current.operators.combine(dispatch, rows, weights)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights = ctx.saved_tensors
        return *ctx.current.operators.combine_backward(ctx.dispatch, d_y, rows, weights), None, None
