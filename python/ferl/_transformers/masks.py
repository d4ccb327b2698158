"""Measures which positions an attention mask lets a token see, far beyond the traced text."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import eager_mask

from .refusals import Refusal, failing

_HORIZON = 1 << 20
"""A window of more positions than this counts as none."""


class Reach(NamedTuple):
    window: int | None = None
    exact_for: int | None = None
    """The length beyond which the mask is something else than a sliding window."""


def traced_mask(mask_function: Callable[..., Tensor], **arguments: Any) -> Tensor:
    """The eager mask, which remembers its rule for as long as the model leaves it as it is."""
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Tensor = eager_mask(mask_function=mask_function, **arguments)
    vars(mask)["rule"] = mask_function
    return mask


def reach_of(mask: Tensor | None) -> Reach:
    if mask is None or _hides_nothing_ahead(mask):
        raise Refusal(
            "its attention lets a token see later ones",
            "choose a decoder; in BERT's kin, `is_decoder` makes one",
        )
    if "rule" not in vars(mask):
        raise Refusal("it computes its own attention mask, which may depend on the tokens")
    with failing("its attention mask is not a function of positions alone"):
        return _measure(vars(mask)["rule"])


def _hides_nothing_ahead(mask: Tensor) -> bool:
    return "rule" in vars(mask) and bool((mask == 0).triu(1).any())


@functools.lru_cache(maxsize=8)
def _measure(rule: Callable[..., Tensor]) -> Reach:
    zero, positions = torch.tensor(0), torch.arange(_HORIZON)
    sees_first = rule(zero, zero, positions, zero)
    if sees_first.all():
        return Reach()
    window = int(sees_first.int().argmin())
    for query in (window, window + 1, 2 * window, 3 * window - 1):
        keys = torch.arange(query + 2)
        sliding = (keys <= query) & (keys > query - window)
        if not rule(zero, zero, torch.tensor(query), keys).equal(sliding):
            return Reach(exact_for=window)
    return Reach(window)
