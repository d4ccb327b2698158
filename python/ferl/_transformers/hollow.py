"""Runs a model of any size in little time and memory, on weights that are one zero each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
_COPIES = (_aten._to_copy, _aten.clone)

Observer = Callable[[Any, list[Tensor], list[Tensor]], None]
"""Is told of each operation that computes, with its inputs and outputs."""


def address(tensor: Tensor) -> int:
    """The same for a tensor and its views."""
    return tensor.untyped_storage().data_ptr()


class Hollow(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Gives a model on the meta device such weights. As a context, it skips their products.

    Unlike the meta device, it runs code that depends on values, such as a router's.
    """

    def __init__(self, model: nn.Module, observe: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observe = observe
        self.names: dict[int, list[str]] = {}
        """For the address of each weight, its name and those of the weights tied to it."""
        hollows: dict[Tensor, Tensor] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor not in hollows:
                zeros = _zeros(tensor.shape, tensor.dtype)
                is_parameter = isinstance(tensor, nn.Parameter)
                hollows[tensor] = (
                    nn.Parameter(zeros, tensor.requires_grad) if is_parameter else zeros
                )
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, hollows[tensor])
            self.names.setdefault(address(hollows[tensor]), []).append(name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func.overloadpacket in _PRODUCTS:
            left, right = args[-2:]
            result = left.new_zeros(*left.shape[:-1], right.shape[-1])
        elif func.overloadpacket in _COPIES and args[0].dim() > 1 and not any(args[0].stride()):
            result = func(args[0][(0,) * args[0].dim()], **kwargs).expand(args[0].shape)
        else:
            result = func(*args, **kwargs)
        self.observe(func.overloadpacket, _tensors((args, kwargs)), _tensors(result))
        return result


def _zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
