"""Advantage estimators and policy losses written in PyTorch, with verl's signatures."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from ._errors import FerlError, describe, locate, problem
from ._values import Config

if TYPE_CHECKING:
    from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
# Rows, columns and the values in f64.
Matrix = tuple[int, int, bytes | bytearray]


def register_adv_est(name: str) -> Callable[[Function], Function]:
    """Makes a function available as `algorithm.adv_estimator=NAME`.

    It takes any of `token_level_rewards`, `response_mask`, `index` and `config`, and returns
    advantages and returns in the shape of the mask.
    """

    def register(function: Function) -> Function:
        REGISTRY.estimators[name] = Estimator(name, function)
        return function

    _check_name("register_adv_est", name)
    return register


def register_policy_loss(name: str) -> Callable[[Function], Function]:
    """Makes a function available as `actor.policy_loss.loss_mode=NAME`.

    It takes any of `old_log_prob`, `log_prob`, `advantages`, `response_mask`, `loss_agg_mode`,
    `config` and `rollout_is_weights`, and returns the loss and a dict of metrics.
    """

    def register(function: Function) -> Function:
        REGISTRY.losses[name] = Loss(name, function)
        return function

    _check_name("register_policy_loss", name)
    return register


def _check_name(decorator: str, name: object) -> None:
    if not isinstance(name, str):
        raise problem(decorator, "it needs a name", f'write @ferl.{decorator}("my_name")')


class Plugin:
    """A user's function, which is given only the arguments that it takes."""

    ARGUMENTS: tuple[str, ...]
    RETURNS: str

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._place = f"{code.co_filename}, line {code.co_firstlineno}" if code else name
        signature = inspect.signature(function)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        self._taken = [key for key in self.ARGUMENTS if takes_all or key in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self._taken))
        except TypeError as error:
            remedy = f"take any of {', '.join(self.ARGUMENTS)}, and give the others defaults"
            raise problem(self._place, f"`{name}` cannot be called: {error}", remedy) from None

    def _call(self, **arguments: Any) -> Any:
        """An argument that this run does not have, such as importance weights, is None."""
        with self._blaming_user():
            return self._function(**{key: arguments.get(key) for key in self._taken})

    @contextlib.contextmanager
    def _blaming_user(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise problem(
                locate(error) or self._place,
                f"`{self._name}` raised {describe(error)}",
                "fix the function; its tensors have the shape [responses, positions]",
            ) from None

    def _bad_result(self, what: str) -> FerlError:
        return problem(self._place, f"`{self._name}` returned {what}", f"return {self.RETURNS}")


class Estimator(Plugin):
    ARGUMENTS = ("token_level_rewards", "response_mask", "index", "config")
    RETURNS = "(advantages, returns), two tensors in the shape of response_mask"

    def __call__(
        self, config: str, rewards: Matrix, mask: Matrix, index: list[int]
    ) -> tuple[Matrix, Matrix]:
        import numpy
        import torch

        returned = self._call(
            token_level_rewards=_tensor(rewards),
            response_mask=_tensor(mask).long(),
            index=numpy.array(index),
            config=Config(json.loads(config)),
        )
        match returned:
            case (torch.Tensor(ndim=2) as advantages, torch.Tensor(ndim=2) as returns):
                return _matrix(advantages), _matrix(returns)
        raise self._bad_result(_outline(returned))


class Loss(Plugin):
    ARGUMENTS = (
        "old_log_prob",
        "log_prob",
        "advantages",
        "response_mask",
        "loss_agg_mode",
        "config",
        "rollout_is_weights",
    )
    RETURNS = (
        "(loss, metrics): a tensor of one number computed from log_prob, and a dict of numbers"
    )

    def __call__(
        self,
        config: str,
        mask: Matrix,
        columns: dict[str, Matrix],
        loss_agg_mode: str,
        batch_num_tokens: int,
        global_batch_size: int,
        loss_scale_factor: float,
    ) -> tuple[float, Matrix, dict[str, float]]:
        import torch

        global_batch_info = {
            "dp_size": 1,
            "batch_num_tokens": batch_num_tokens,
            "global_batch_size": global_batch_size,
            "loss_scale_factor": loss_scale_factor,
        }
        # The learner, which writes its own backward pass, may have turned autograd off.
        with torch.inference_mode(False), torch.enable_grad():
            tensors = {name: _tensor(column) for name, column in columns.items()}
            leaf = tensors.pop("log_prob").requires_grad_()
            loss, metrics = self._read(
                self._call(
                    log_prob=leaf.clone(),  # Unlike a leaf, it may be changed in place.
                    response_mask=_tensor(mask).bool(),
                    loss_agg_mode=loss_agg_mode,
                    config=Config(json.loads(config) | {"global_batch_info": global_batch_info}),
                    **tensors,
                )
            )
            with self._blaming_user():
                (gradient,) = torch.autograd.grad(loss, leaf)
        return loss.item(), _matrix(gradient), metrics

    def _read(self, returned: Any) -> tuple[Tensor, dict[str, float]]:
        import torch

        match returned:
            case torch.Tensor() as loss:
                metrics = {}
            case (torch.Tensor() as loss, Mapping() as given):
                metrics = dict(given)
            case _:
                raise self._bad_result(_outline(returned))
        if loss.numel() != 1:
            raise self._bad_result(f"{_outline(loss)} as its loss")
        if not loss.requires_grad:
            raise self._bad_result("a loss that does not depend on log_prob")
        numbers = {}
        for key, value in metrics.items():
            try:
                numbers[str(key)] = float(value.detach() if torch.is_tensor(value) else value)
            except (TypeError, ValueError, RuntimeError):
                raise self._bad_result(f"{_outline(value)} as the metric `{key}`") from None
        return loss, numbers


@dataclass(frozen=True)
class Registry:
    estimators: dict[str, Estimator] = field(default_factory=dict)
    losses: dict[str, Loss] = field(default_factory=dict)


REGISTRY = Registry()


def _tensor(matrix: Matrix) -> Tensor:
    import numpy
    import torch

    rows, columns, values = matrix
    return torch.from_numpy(numpy.frombuffer(values).reshape(rows, columns)).float()


def _matrix(tensor: Tensor) -> Matrix:
    rows, columns = tensor.shape
    return rows, columns, tensor.detach().cpu().double().numpy().tobytes()


def _outline(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_outline, value))})"
    shape = getattr(value, "shape", None)
    return type(value).__name__ + ("" if shape is None else str(list(shape)))
