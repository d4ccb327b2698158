"""Puts ferl between a router's choice of experts and its use of them, for replay and the load."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .passes import Pass

# From the logits [T, E], whether their sigmoids are the scores, and the router's own choice [T, k],
# to the experts that it must use.
Choose = Callable[[Tensor, bool, Tensor], Tensor]


class _Choosing(TorchFunctionMode):
    """Takes a router's linear product for its logits, and a top-k over as many for its choice."""

    def __init__(self, choose: Choose) -> None:
        self._choose = choose
        self._has_sigmoid = False
        self.logits: list[Tensor] = []
        self.choices: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is nn.functional.linear:
            self.logits.append(result)
        elif func in (torch.sigmoid, Tensor.sigmoid) and self._are_scores(args[0]):
            self._has_sigmoid = True
        elif func in (torch.topk, Tensor.topk) and self._are_scores(args[0]):
            ids = self._choose(self.logits[0], self._has_sigmoid, result.indices)
            self.choices.append(ids)
            return type(result)((args[0].gather(1, ids), ids))
        return result

    def _are_scores(self, x: Tensor) -> bool:
        return x.ndim == 2 and bool(self.logits) and x.shape == self.logits[0].shape


class Router(NamedTuple):
    path: str
    spec: dict[str, int]
    """A `RoutingSpec`."""


def find_router(model: nn.Module, weights: list[str]) -> Router | None:
    """The one module that has these weights, if it makes one choice from one product of its own,
    and returns that choice. Other routers still work, but out of ferl's sight.
    """
    paths = {name.rpartition(".")[0] for name in weights}
    if len(paths) != 1:
        return None
    router = model.get_submodule(path := paths.pop())
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    tensors = {name: random(it.shape) / 100 for name, it in router.state_dict().items()}

    def worst(logits: Tensor, _: bool, own: Tensor) -> Tensor:
        return logits.argsort(1)[:, : own.shape[1]]

    try:
        hidden = random(16, tensors["weight"].shape[-1])
        with _Choosing(worst) as seen:
            outputs = torch.func.functional_call(router, tensors, hidden)
        (logits,), (ids,) = seen.logits, seen.choices
    except (KeyError, RuntimeError, TypeError, ValueError):
        return None
    if not (isinstance(outputs, tuple) and any(output is ids for output in outputs)):
        return None
    # A router that zeroes scores outside its best groups would give a replayed expert no weight.
    if not all(it.all() for it in outputs if torch.is_tensor(it) and it.is_floating_point()):
        return None
    return Router(path, {"experts": logits.shape[1], "top_k": ids.shape[1]})


def adopt_router(router: nn.Module, current: Pass, bucket: int) -> None:
    """For a module that `find_router` has found."""
    forward = router.forward

    def add_balance_gradient(values: Tensor, is_sigmoid: bool, gradient: Tensor) -> Tensor:
        extra = current.operators.balance_gradient(bucket, values)
        if extra is None:
            return gradient
        # The slope of log(sigmoid(x)) is 1 - sigmoid(x).
        return gradient + (extra * -values.expm1() if is_sigmoid else extra).to(gradient.dtype)

    def choose(logits: Tensor, is_sigmoid: bool, own: Tensor) -> Tensor:
        values = logits.detach().float()
        if is_sigmoid:
            # The softmax of these is the normalised sigmoids, which are Megatron's probabilities.
            values = nn.functional.logsigmoid(values)
        if logits.requires_grad:
            logits.register_hook(partial(add_balance_gradient, values, is_sigmoid))  # type: ignore[no-untyped-call]
        return current.operators.choose_experts(bucket, values, own)

    def run(*args: Any, **kwargs: Any) -> Any:
        with _Choosing(choose):
            return forward(*args, **kwargs)

    router.forward = run
