"""Gives a model each token's position. In a pack, that is not the number of its row."""

import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .interception import run_within
from .refusals import Refusal

_MAY_COUNT_ROWS = ("Attention", "Decoder", "Embedding", "Embeddings", "Encoder", "Model")
"""How the classes end whose `arange` means positions. In a layer of experts it means rows."""


def uncounted_id(model: nn.Module) -> int | None:
    """The padding id of RoBERTa's kin. It is its own position id, and others count from it."""
    for module in model.modules():
        if hasattr(module, "create_position_ids_from_input_ids"):
            return getattr(module, "padding_idx", None)
    return None


def count_positions_in(model: nn.Module, positions: Callable[[], Tensor]) -> None:
    """Adapts each module that takes no position ids, and numbers its rows with `torch.arange`."""
    for module in model.modules():
        code = inspect.unwrap(type(module).forward).__code__
        # The owner of an embedding may leave out the position ids that it could pass.
        is_told = "position_ids" in code.co_varnames[: code.co_argcount]
        is_told = is_told and not isinstance(module, nn.Embedding)
        counts = "arange" in code.co_names and type(module).__name__.endswith(_MAY_COUNT_ROWS)
        if counts and not is_told:
            run_within(_Renumbering(type(module).__name__, code, positions), module)


def is_uncounted_attention(module: nn.Module) -> bool:
    """Whether this is an attention layer that `count_positions_in` left as it was."""
    return type(module).__name__.endswith("Attention") and "forward" not in vars(module)


class _Renumbering(TorchFunctionMode):
    """Within one function, `torch.arange` over the rows gives their positions."""

    def __init__(self, name: str, code: CodeType, positions: Callable[[], Tensor]) -> None:
        super().__init__()
        self.name, self.code, self.positions = name, code, positions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.arange or _caller() is not self.code:
            return result
        positions = self.positions()
        if len(result) != len(positions):
            raise Refusal(f"{self.name} numbers other rows than those of the tokens")
        return (result[0] + positions.to(result.device)).to(result.dtype)


def _caller() -> CodeType | None:
    """The function that made the call which torch is passing through its modes."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_code
