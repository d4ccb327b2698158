"""A module's parameters, as views of ferl's that are made whenever the module reads one.

Offloading moves a parameter's storage between passes, so a view must not outlast its pass.
"""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .passes import ModuleId, Pass


@dataclass(frozen=True)
class Parameter:
    current: Pass
    id: ModuleId
    is_bias: bool
    shape: list[int]
    is_transposed: bool
    """Whether the module has the last two dimensions in the other order than ferl."""

    def value(self) -> Tensor:
        value, is_trained = self.current.operators.parameter(self.id, self.is_bias)
        if not (is_trained and torch.is_grad_enabled()):
            return self._view(value)
        leaf = self._view(value).detach().requires_grad_()
        leaf.register_post_accumulate_grad_hook(self._drain)  # type: ignore[no-untyped-call]
        return leaf

    def _view(self, held: Tensor) -> Tensor:
        if self.is_transposed:
            return held.mT
        return held if held.ndim == len(self.shape) else held.view(self.shape)

    def _drain(self, leaf: Tensor) -> None:
        """Moves the gradient into ferl's f32 buffer as soon as autograd has it."""
        gradient, leaf.grad = leaf.grad, None
        assert gradient is not None
        total = self.current.operators.gradient(self.id, self.is_bias)
        if total is None:
            self.current.operators.router_backward(self.id, gradient)
        elif gradient.is_sparse:
            self._view(total).index_add_(0, gradient._indices()[0], gradient._values().float())
        else:
            self._view(total).add_(gradient)


class _Views(MutableMapping[str, Any]):
    """Stands in for a module's `_parameters` or `_buffers`."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        return entry.value() if type(entry) is Parameter else entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __setitem__(self, name: str, entry: Any) -> None:
        self._entries[name] = entry

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def bind(model: nn.Module, parameters: dict[str, Parameter], device: torch.device) -> None:
    """Replaces the named tensors, under each name that they have, and moves the other buffers."""
    tensors = model.state_dict(keep_vars=True)
    replacements = {id(tensors[name]): parameter for name, parameter in parameters.items()}

    def replace(tensor: Tensor | None) -> Any:
        if tensor is None or id(tensor) in replacements:
            return replacements.get(id(tensor))
        if tensor.is_meta:
            # The head, or a part for images. A model may ask for its dtype or its device.
            return torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
        return tensor.to(device)

    for module in model.modules():
        for table in ("_parameters", "_buffers"):
            if entries := vars(module)[table]:
                vars(module)[table] = _Views({name: replace(it) for name, it in entries.items()})
        if isinstance(module, nn.Embedding):
            # A dense gradient would cost a whole table in each micro-batch.
            module.sparse = True
