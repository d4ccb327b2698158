"""ferl's fused RMS norm, in place of a module that computes the same in many operators."""

import inspect
from functools import partial

import torch
from torch import Tensor, nn

from .layers import apply_layer
from .passes import ModuleId, Pass

# A norm's epsilon, and what it adds to its weight.
Constants = tuple[float, float]


def adopt_norm(module: nn.Module, current: Pass, id: ModuleId) -> None:
    """Leaves the module alone unless it is an RMS norm, with the weight of module `id`."""
    if type(module).__name__.endswith("RMSNorm") and (constants := _probe(module)):
        module.forward = partial(_norm, current, id, constants)


def _probe(module: nn.Module) -> Constants | None:
    """Names do not tell: some such modules add 1 to the weight, or take a gate, or have groups."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    tensors, arguments = module.state_dict(), inspect.signature(module.forward).parameters
    if not isinstance(eps, float) or list(tensors) != ["weight"] or len(arguments) != 1:
        return None
    shape = tensors["weight"].shape
    if len(shape) != 1:
        return None
    values = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    # One row is small enough for `eps` to matter, and one large enough to meet any clamp.
    weight, x = values[0], values[None, 1:] * torch.tensor([[eps**0.5], [1.0], [1e4]])
    actual = torch.func.functional_call(module, {"weight": weight}, x)
    for offset in (0.0, 1.0):
        expected = nn.functional.rms_norm(x, list(shape), weight + offset, eps)
        if actual.shape == x.shape and torch.allclose(actual, expected, 1e-5, 1e-6):
            return eps, offset
    return None


def _norm(current: Pass, id: ModuleId, constants: Constants, x: Tensor) -> Tensor:
    return apply_layer(current, "rms_norm", id, x.reshape(-1, x.shape[-1]), constants).view(x.shape)
