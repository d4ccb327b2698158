"""The pass that is running, through which a module's parts reach ferl's operators."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .._native import Operators

# A module's bucket in the spec, and its index there.
ModuleId = tuple[int, int]


class Pass:
    """One for each module, shared by all its parts."""

    operators: "Operators"
    """Valid only while Rust waits for the present call."""

    def __init__(self) -> None:
        self.recomputes = False
        # ferl's layers keep their weights from autograd, which would skip a layer whose input
        # needs no gradient, as after a frozen embedding. So they take this as an input too.
        self.anchor = torch.empty(0, requires_grad=True)

    @contextmanager
    def running(self, operators: "Operators", *, records: bool) -> Iterator[None]:
        """Autograd would call back on another thread for a GPU, where the worker is unknown."""
        self.operators = operators
        try:
            with torch.set_grad_enabled(records), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            del self.operators

    def recorded(
        self, operators: "Operators", forward: Callable[[], Tensor], recompute: bool
    ) -> tuple[Tensor, Callable[["Operators", Tensor], None]]:
        """The output of `forward`, and its backward pass from the gradient of that."""
        self.recomputes = recompute
        with self.running(operators, records=True):
            output = forward()

        def backward(operators: "Operators", d_output: Tensor) -> None:
            with self.running(operators, records=False):
                torch.autograd.backward(output, d_output)

        return output.detach(), backward
