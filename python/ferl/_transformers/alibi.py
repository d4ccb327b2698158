"""ALiBi, a bias on attention's scores that grows with the key's position, as two more features."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_EXTRA_WIDTH = 8
"""Flash attention wants a multiple of 8."""

_DIGIT = 256
"""bf16 holds every integer up to this, so a position is two digits to this base."""


def slopes_of(model: nn.Module) -> Tensor | None:
    """Each head's bias [H] for one position, as BLOOM's or MPT's own code gives it."""
    for module in model.modules():
        if build := getattr(module, "build_alibi_tensor", None):
            bias = build(torch.ones(1, 2), module.num_heads, torch.float32)
        elif build := getattr(module, "build_mpt_alibi_tensor", None):
            bias = build(module.num_heads, 2)
        else:
            continue
        slopes: Tensor = bias.diff().flatten()
        return slopes
    return None


def with_alibi(
    query: Tensor, key: Tensor, slopes: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Wider queries and keys [1, H, T, d], whose product is greater by `slope * key's position`."""
    low = positions % _DIGIT
    digits = pad(torch.stack([low, positions - low], -1), (0, _EXTRA_WIDTH - 2))
    shape = (*query.shape[:-1], _EXTRA_WIDTH)
    query = torch.cat([query, slopes[:, None, None].to(query).expand(shape)], -1)
    return query, torch.cat([key, digits.to(key).expand(shape)], -1)
