"""Takes over attention that a module writes out by hand, in place of calling an attention function.

Such a module multiplies queries by keys, scales and masks the scores, takes their softmax, and
multiplies that by the values. Here the scores are a blank that takes no memory. What is done to
them is noted, and the second product becomes one call of ferl's attention.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .refusals import Refusal

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_PRODUCTS = {"matmul", "bmm", "baddbmm"}
_MASKINGS = {"add", "mul", "where", "masked_fill", "masked_fill_", "max"}
_NO_CHANGE = {"to", "float", "type_as", "dropout", "contiguous"}
_SHAPES_ONLY = {"view", "reshape", "expand_as", "size", "dim", "__get__"}


@dataclass
class Scores:
    """What is known of one attention, by the time that its values come."""

    query: Tensor
    """[1, H, T, d], as is `key`."""
    key: Tensor
    scale: float
    terms: list[Tensor] = field(default_factory=list)
    """The masks and biases that were applied."""
    is_normalised: bool = False


Finish = Callable[[nn.Module, Scores, Tensor], Tensor]
"""From the scores and values [1, H, T, dv] to the output [1, T, H, dv]."""


def run_within(mode: TorchFunctionMode, module: nn.Module) -> None:
    forward = module.forward

    def within(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return forward(*args, **kwargs)

    module.forward = within


def intercept_attention(model: nn.Module, finish: Finish) -> bool:
    """Returns whether any module attends by hand."""
    by_hand = {kind for kind in set(map(type, model.modules())) if _attends_by_hand(kind)}
    for module in model.modules():
        if type(module) in by_hand:
            run_within(_Interception(module, finish), module)
    return bool(by_hand)


def has_attention(model: nn.Module) -> bool:
    """Whether any module calls an attention function, or attends by hand."""
    kinds = set(map(type, model.modules()))
    return any(_INTERFACE in _names_in(kind) or _attends_by_hand(kind) for kind in kinds)


def _attends_by_hand(kind: type) -> bool:
    names = _names_in(kind)
    return kind.__name__.endswith("Attention") and "softmax" in names and _INTERFACE not in names


def _names_in(kind: type) -> set[str]:
    """The globals and attributes that a class's own methods use."""
    methods = map(inspect.unwrap, filter(inspect.isfunction, vars(kind).values()))
    return {name for method in methods for name in method.__code__.co_names}


class _Interception(TorchFunctionMode):
    def __init__(self, module: nn.Module, finish: Finish) -> None:
        super().__init__()
        self.module, self.finish = module, finish
        self.blank = torch.zeros((), device="cpu")
        self.scores: Scores | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        operands = [*args, *kwargs.values()]
        tensors = [x for x in operands if isinstance(x, Tensor)]
        blank = next((x for x in tensors if x._base is self.blank), None)
        if blank is None and name in _PRODUCTS:
            return self._begin(tensors, kwargs.get("alpha", 1.0))
        if blank is None and name in ("softmax", "einsum"):
            kind = type(self.module).__name__
            raise Refusal(f"the scores in {kind} are not one product of queries and keys")
        if blank is None or self.scores is None or name in _SHAPES_ONLY:
            return func(*args, **kwargs)
        others = [x for x in tensors if x is not blank]
        if name in _PRODUCTS and self.scores.is_normalised:
            scores, self.scores, (value,) = self.scores, None, others
            output = self.finish(self.module, scores, _as_one_batch(value))
            return output[0].transpose(0, 1).contiguous().view(value.shape)
        _note(self.scores, name, operands, others)
        return blank

    def _begin(self, tensors: list[Tensor], scale: float) -> Tensor:
        *terms, query, key = tensors
        self.scores = Scores(_as_one_batch(query), _as_one_batch(key.mT), scale, terms)
        self.blank = query.new_zeros(()).detach()
        return self.blank.expand(*query.shape[:-1], key.shape[-1])


def _note(scores: Scores, name: str, operands: list[Any], others: list[Tensor]) -> None:
    if name in _NO_CHANGE:
        return
    if scores.is_normalised or name not in {"softmax", "div", *_MASKINGS}:
        raise Refusal(f"its attention applies `{name}` to the scores, which ferl's does not")
    if name == "softmax":
        scores.is_normalised = True
    elif name in ("mul", "div") and not others:
        scores.scale *= operands[1] if name == "mul" else 1 / operands[1]
    else:
        scores.terms += [term for term in others if term.dim() > 0]


def _as_one_batch(heads: Tensor) -> Tensor:
    return heads.reshape(1, -1, *heads.shape[-2:])
