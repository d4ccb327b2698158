"""A tower's attention, in which each patch sees all of its own image, tile or window."""

import functools
import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from .._native import TwoWayAttention

BATCHED = "ferl_tower"
"""For towers whose images are the rows of a batch. They pass a mask only if it hides something."""

PACKED = "ferl_tower_flash"
"""For towers that put all patches in one row. Under a name with `flash` in it they pass the bounds
of their images or windows, in place of making one call for each."""

# cuDNN's kernel is compiled anew for each shape, and images have many.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [B, H, T, d] each to [B, T, H, d]."""
    bounds = options.get("cu_seq_lens_q")
    if query.is_cpu and attention_mask is None and _is_two_way(module, query, key, value, options):
        return _on_cpu(query, key, value, bounds, options.get("scaling")), None
    with sdpa_kernel(_KERNELS):
        if bounds is None:
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        qkv = torch.stack([x[0].transpose(0, 1) for x in (query, key, value)], 1)
        return _by_length(qkv, bounds, options.get("scaling"))[None], None


def _is_two_way(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> bool:
    """Whether it is plain self-attention. Some projectors attend from queries of their own."""
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_alike = query.shape[2:] == key.shape[2:] == value.shape[2:]
    is_plain = all(options.get(name) is None for name in ("position_bias", "softcap"))
    return is_alike and is_plain and not is_causal


def _on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor | None, scale: float | None
) -> Tensor:
    """Without `bounds`, each row of the batch is one run."""
    batch, heads, length, width = query.shape
    starts = list(range(0, batch * length + 1, length)) if bounds is None else bounds.tolist()
    kernel = TwoWayAttention((heads, key.shape[1], width), scale, starts)
    qkv = torch.cat([x.transpose(1, 2) for x in (query, key, value)], 2).view(batch * length, -1)
    y: Tensor = _Attend.apply(qkv, kernel)  # type: ignore[no-untyped-call]
    return y.view(batch, length, heads, width)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, kernel: TwoWayAttention) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.kernel = kernel
        return kernel.forward(qkv)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None]:
        return ctx.kernel.backward(d_y.contiguous(), *ctx.saved_tensors), None


def _by_length(qkv: Tensor, bounds: Tensor, scale: float | None) -> Tensor:
    """From [T, 3, H, d] to [T, H, d], with the runs of each length as one batch."""
    order, inverse, shapes = _order_by_length(bounds, qkv.device)
    outputs = []
    pieces = torch.split(qkv.index_select(0, order), [shape.numel() for shape in shapes])
    for shape, x in zip(shapes, pieces, strict=True):
        query, key, value = torch.unflatten(x, 0, shape).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(query, key, value, scale=scale)
        outputs.append(y.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, inverse)


# The blocks of a pass get the same tensor of bounds, or one of two if some have windows. A tensor
# is a key by its identity, so only the first block waits for the GPU to read it.
@functools.lru_cache(maxsize=2)
def _order_by_length(
    bounds: Tensor, device: torch.device
) -> tuple[Tensor, Tensor, list[torch.Size]]:
    """The rows sorted into batches, the order that undoes this, and each batch's [runs, length]."""
    starts = defaultdict(list)
    for start, end in itertools.pairwise(bounds.tolist()):
        starts[end - start].append(start)
    rows = [
        torch.tensor(firsts)[:, None] + torch.arange(length) for length, firsts in starts.items()
    ]
    order = torch.cat([batch.flatten() for batch in rows]).to(device)
    return order, order.argsort(), [batch.shape for batch in rows]


for _name in (BATCHED, PACKED):
    AttentionInterface.register(_name, _attention)
    AttentionMaskInterface.register(_name, sdpa_mask)
