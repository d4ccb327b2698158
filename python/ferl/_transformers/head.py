"""Measures what a model does to its logits after the product of its head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .refusals import Refusal


def token_scales(head: nn.Linear) -> tuple[str | None, float]:
    """The name of any vector [V] by which a head scales its product, and its constant factor."""
    others = sorted(head.state_dict().keys() - {"weight", "bias"})
    if not others:
        return None, 1.0
    name, rows = others[0], head.out_features
    if len(others) == 1 and head.state_dict()[name].shape == (rows,):
        scales = torch.linspace(1, 2, rows)
        probe = {"weight": torch.ones(rows, 1), name: scales}
        if head.bias is not None:
            probe["bias"] = torch.zeros(rows)
        factors = torch.func.functional_call(head, probe, torch.ones(1, 1))[0] / scales
        if factors[0] > 0 and torch.allclose(factors, factors[0]):
            return name, float(factors[0])
    raise Refusal(f"its head has `{name}`, which is not a scale for each token's logit")


def scale_and_cap(
    finish: Callable[[Tensor], Tensor], vocabulary: int
) -> tuple[float, float | None]:
    """The constants for which `finish` [2, V] -> [2, V] is `cap * tanh(scale * logits / cap)`."""
    small, large = 2.0**-30, 2.0**60
    logits = torch.linspace(-60, 60, 2 * vocabulary, dtype=torch.float64).view(2, vocabulary)
    logits[0, 0], logits[0, 1] = small, large
    found = finish(logits.clone()).double()
    if found.shape != logits.shape:
        raise Refusal("it gives logits for other tokens than its head has rows")
    scale, largest = float(found[0, 0]) / small, float(found[0, 1])
    cap = largest if largest < scale * large / 2 else None
    expected = scale * logits if cap is None else cap * torch.tanh(scale * logits / cap)
    if scale <= 0 or not torch.allclose(found, expected, rtol=1e-5, atol=0):
        raise Refusal("it changes its logits by more than a scale and a soft cap")
    return scale, cap
