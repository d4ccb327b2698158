"""ferl's linear layer in place of `nn.Linear`: the tuned products, f32 gradients and LoRA."""

from torch import Tensor

from .layers import apply_layer
from .passes import ModuleId, Pass


def linear(current: Pass, id: ModuleId, x: Tensor) -> Tensor:
    y = apply_layer(current, "linear", id, x.reshape(-1, x.shape[-1]))
    return y.view(*x.shape[:-1], y.shape[1])
