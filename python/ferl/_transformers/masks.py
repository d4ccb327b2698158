"""Measures which positions an attention mask lets a token see, far beyond the traced text."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import eager_mask

from .refusals import Refusal, failing

Rule = Callable[..., Tensor]
"""Whether a query sees a key, from the indices of the batch, the head and those two."""

_HORIZON = 1 << 20
"""A window of more positions than this counts as none."""


class Reach(NamedTuple):
    window: int | None = None
    exact_for: int | None = None
    """The length beyond which the mask is something else than a sliding window."""


class _RepeatedText(TorchFunctionMode):
    """A rule may look up what is known of each token, such as its image. The traced ones repeat."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            return table[tuple(i % size for i, size in zip(indices, table.shape, strict=True))]
        return func(*args, **kwargs or {})


def pass_on_rule(mask: Tensor, copy: Tensor) -> None:
    if "rule" in vars(mask):
        vars(copy)["rule"] = vars(mask)["rule"]


def traced_mask(mask_function: Rule, **arguments: Any) -> Tensor:
    """The eager mask, which remembers its rule for as long as the model leaves it as it is."""
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Tensor = eager_mask(mask_function=mask_function, **arguments)
    vars(mask)["rule"] = mask_function
    return mask


def reach_of(masks: list[Tensor] | None) -> Reach:
    """What a token sees under all of them. The check holds any that has no rule to be causal."""
    if masks is None:
        return Reach()
    rules = [rule for rule in map(_rule_of, masks) if rule]
    if masks and not rules:
        raise Refusal("it computes its own attention mask, which may depend on the tokens")
    zero, one = torch.tensor(0), torch.tensor(1)
    with failing("its attention mask is not a function of positions alone"), _RepeatedText():
        if all(rule(zero, zero, zero, one) for rule in rules):
            raise Refusal(
                "its attention lets a token see later ones",
                "choose a decoder; in BERT's kin, `is_decoder` makes one",
            )
        return min(map(_measure, rules), key=lambda it: it.window or it.exact_for or _HORIZON)


def _rule_of(mask: Tensor) -> Rule | None:
    """Older families cut their mask from a square table, which has zeros where it hides."""
    table = mask._base
    if "rule" in vars(mask) or table is None or table.squeeze().dim() != 2:
        return vars(mask).get("rule")
    seen = table.squeeze().bool()
    last = len(seen) - 1

    def rule(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & seen[last, (last - query + key).clamp(0, last)]

    return rule if seen.shape[1] == len(seen) and not seen[0, 1] else None


@functools.lru_cache(maxsize=8)
def _measure(rule: Rule) -> Reach:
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
