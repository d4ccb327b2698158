"""Sorts a traced model's weights into the buckets and modules of a `ModelSpec`."""

import re
from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .building import Json
from .checkpoint import Weight
from .refusals import Refusal
from .routers import Router, find_router
from .tracing import Stage, Trace, merge

_EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


class Module(NamedTuple):
    kind: str
    """`linear` or `experts`, which ferl's own products replace, or `other`."""
    weight: Weight
    bias: Weight | None
    param_kind: str
    """A `ParamKind`."""

    def weights(self) -> list[Weight]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def spec(self, parts: dict[str, list[Json]], splits: dict[str, str]) -> Json:
        """As a `ModuleSpec`."""

        def param(weight: Weight) -> Json:
            return {
                "experts": weight.shape[0] if weight.has_experts else None,
                "parts": parts[weight.name],
                "columns": weight.held_shape[1:],
                "split": splits.get(weight.name, "Replicated"),
                "kind": self.param_kind,
            }

        bias = self.bias and param(self.bias)
        is_router = self.param_kind == "Router" and len(self.weight.shape) == 2
        takes_lora = self.kind != "other" or (is_router and self.weight.name.endswith(".weight"))
        return {"weight": param(self.weight), "bias": bias, "takes_lora": takes_lora}

    def tensors(self) -> Json:
        """What a worker needs to hand ferl's tensors to transformers' module."""

        def tensor(weight: Weight) -> Json:
            return {"name": weight.name, "shape": weight.shape, "transposed": weight.is_transposed}

        bias = self.bias and tensor(self.bias)
        return {"kind": self.kind, "weight": tensor(self.weight), "bias": bias}


class Bucket(NamedTuple):
    layer: str | None
    stage: Stage
    modules: list[Module]
    router: Router | None


def buckets_of(trace: Trace) -> list[Bucket]:
    """The first bucket's gradients are complete last, so it takes whatever is used twice."""
    first = Stage({embedding_of(trace): None})
    merge(first, trace.before)
    layers: dict[str, Stage] = {}
    for path, stage in trace.layers.items():
        stage.weights |= _idle_siblings(trace, path, stage)
        if stage.runs == 1:
            layers[path] = stage
        else:
            merge(first, stage)
    stages: list[tuple[str | None, Stage]] = [(None, first), *layers.items(), (None, trace.after)]
    uses = Counter(name for _, stage in stages for name in stage.weights)
    first.weights |= {name: None for name, count in uses.items() if count > 1}

    def bucket(path: str | None, stage: Stage) -> Bucket:
        modules = _modules(trace, [n for n in stage.weights if stage is first or uses[n] == 1])
        routers = [module.weight.name for module in modules if module.param_kind == "Router"]
        return Bucket(path, stage, modules, find_router(trace.model, routers) if path else None)

    return [bucket(path, stage) for path, stage in stages]


def embedding_of(trace: Trace) -> str:
    """The first name of the token embedding's weight."""
    embedding = getattr(trace.model.get_input_embeddings(), "weight", None)
    for name, weight in trace.model.named_parameters():
        if weight is embedding:
            return name
    raise Refusal("it does not have one table of token embeddings")


def _idle_siblings(trace: Trace, layer: str, stage: Stage) -> dict[str, None]:
    """The weights of listed experts that the traced tokens did not go to."""
    used = {re.sub(r"\d+", "", name) for name in stage.weights}
    own = (name for name in trace.tied if name.startswith(f"{layer}."))
    return {name: None for name in own if re.sub(r"\d+", "", name) in used}


def _modules(trace: Trace, names: list[str]) -> list[Module]:
    modules, biases = [], set()
    for name in names:
        path, _, leaf = name.rpartition(".")
        if (
            leaf == "bias"
            and f"{path}.weight" in names
            and _is_linear(trace.model.get_submodule(path))
        ):
            biases.add(name)
    for name in names:
        if name not in biases:
            modules.append(_module(trace, name, name.removesuffix("weight") + "bias" in biases))
    return modules


def _is_linear(module: nn.Module) -> bool:
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def _module(trace: Trace, name: str, has_bias: bool) -> Module:
    path, _, leaf = name.rpartition(".")
    owner = trace.model.get_submodule(path)
    tensor = getattr(owner, leaf)
    shape = tuple(tensor.shape)
    if not tensor.is_floating_point():
        raise Refusal(f"its checkpoints hold integers (`{name}`), and ferl's weights are floats")
    param_kind = "Buffer" if _is_buffer(trace, name, tensor) else "Base"
    if param_kind == "Base" and _is_router(trace, name):
        param_kind = "Router"
    if _is_linear(owner) and leaf == "weight":
        weight = Weight(name, shape, is_transposed=isinstance(owner, Conv1D))
        bias = Weight(f"{path}.bias", weight.held_shape[:1]) if has_bias else None
        return Module("linear", weight, bias, param_kind)
    if any(owner is experts for experts, _ in trace.experts) and len(shape) > 1:
        if leaf in _EXPERT_MATRICES:
            weight = Weight(name, shape, True, vars(owner)["is_transposed"])
            return Module("experts", weight, None, param_kind)
        return Module("other", Weight(name, shape, has_experts=True), None, param_kind)
    return Module("other", Weight(name, shape), None, param_kind)


def _is_buffer(trace: Trace, name: str, tensor: Tensor) -> bool:
    """Some families keep their experts' bias as a frozen parameter that must stay in f32."""
    stays_f32 = any(re.search(key, name) for key in trace.model._keep_in_fp32_modules_strict or ())
    return not isinstance(tensor, nn.Parameter) or (stays_f32 and not tensor.requires_grad)


def _is_router(trace: Trace, name: str) -> bool:
    """Whether a weight lies beside some experts, in a module that is named as routers are."""
    blocks = (trace.paths[experts].rpartition(".")[0] for experts, _ in trace.experts)
    return any(name.startswith((f"{block}.gate.", f"{block}.router.")) for block in blocks)
