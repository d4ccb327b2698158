"""Gives a model each token's position. In a pack, that is not the number of its row."""

import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .refusals import Refusal

_MAY_COUNT_ROWS = ("Attention", "Decoder", "Embedding", "Embeddings", "Encoder", "Model")
"""How the classes end whose `arange` means positions. In a layer of experts it means rows."""


def first_position(model: nn.Module) -> int:
    """The position id of a text's first token. RoBERTa's kin begin after their padding id."""
    for module in model.modules():
        if hasattr(module, "create_position_ids_from_input_ids"):
            return int(getattr(module, "padding_idx", -1)) + 1
    return 0


def count_positions_in(model: nn.Module, positions: Callable[[], Tensor]) -> None:
    """Adapts each module that takes no position ids, and numbers its rows with `torch.arange`."""
    for module in model.modules():
        code = inspect.unwrap(type(module).forward).__code__
        if (
            type(module).__name__.endswith(_MAY_COUNT_ROWS)
            and "arange" in code.co_names
            and "position_ids" not in code.co_varnames[: code.co_argcount]
        ):
            module.forward = _Renumbering(code, positions).around(module.forward)


def is_uncounted_attention(module: nn.Module) -> bool:
    """Whether this is an attention layer that `count_positions_in` left as it was."""
    return type(module).__name__.endswith("Attention") and "forward" not in vars(module)


class _Renumbering(TorchFunctionMode):
    """Within one function, `torch.arange` over the rows gives their positions."""

    def __init__(self, code: CodeType, positions: Callable[[], Tensor]) -> None:
        super().__init__()
        self.code, self.positions = code, positions

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def renumbered(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        return renumbered

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.arange or _caller() is not self.code:
            return result
        positions = self.positions()
        if len(result) != len(positions):
            raise Refusal(f"`{self.code.co_name}` counts something that ferl takes for positions")
        return (result[0] + positions.to(result.device)).to(result.dtype)


def _caller() -> CodeType | None:
    """The function that made the call which torch is passing through its modes."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_code
