"""Puts ferl's layers and parameters in the place of a module's own."""

from functools import partial
from typing import Any

from torch import nn

from .experts import adopt_experts
from .linear import linear
from .norm import adopt_norm
from .parameters import Parameter
from .passes import ModuleId, Pass


def adopt(
    model: nn.Module, current: Pass, id: ModuleId, module: dict[str, Any]
) -> dict[str, Parameter]:
    """Has ferl compute one module of the spec, if it can. Returns its parameters by name."""
    path, _, name = module["weight"]["name"].rpartition(".")
    owner = model.get_submodule(path)
    if module["kind"] == "linear":
        owner.forward = partial(linear, current, id)
    elif module["kind"] == "experts":
        adopt_experts(owner, name, current, id)
    else:
        adopt_norm(owner, current, id)
    return {
        it["name"]: Parameter(current, id, is_bias, it["shape"], it["transposed"])
        for is_bias, it in ((False, module["weight"]), (True, module["bias"]))
        if it is not None
    }
