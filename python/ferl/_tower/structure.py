"""Finds the tower in transformers' whole model, and sorts its weights into buckets of modules."""

import inspect

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .._transformers.checkpoint import Weight
from .._transformers.modules import Module
from .._transformers.refusals import Refusal


class Structure:
    """The tower is all that the base model holds beside its parts for text and audio."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.base = model, model.base_model
        if (features := getattr(self.base, "get_image_features", None)) is None:
            raise Refusal(f"{type(self.base).__name__} has no `get_image_features`")
        self.arguments = set(inspect.signature(features).parameters)
        paths = {module: path for path, module in model.named_modules()}
        embedding = model.get_input_embeddings()
        self.roots = {
            paths[part]: part
            for name, part in self.base.named_children()
            if "audio" not in name
            and not {embedding, model.get_output_embeddings()} & {*part.modules()}
        }
        self.parts = {
            path: part
            for prefix, root in self.roots.items()
            for path, part in root.named_modules(prefix=prefix)
        }
        self.blocks = {
            path: part
            for path, part in self.parts.items()
            if isinstance(part, GradientCheckpointingLayer)
        }
        self._owners = {paths[self.base]: self.base, **self.parts}

    def buckets(self) -> list[list[Module]]:
        """The modules outside the blocks, and then those of each block."""
        buckets: dict[str, list[Module]] = {"": [], **{path: [] for path in self.blocks}}
        for path, owner in self._owners.items():
            block = next((it for it in self.blocks if f"{path}.".startswith(f"{it}.")), "")
            buckets[block] += _modules(path, owner)
        return list(buckets.values())


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward


def _modules(path: str, owner: nn.Module) -> list[Module]:
    """The modules of the spec for the tensors that `owner` itself holds."""
    held = (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
    tensors = {name: it for name, it in held if name not in owner._non_persistent_buffers_set}
    weights = {name: _weight(f"{path}.{name}".lstrip("."), it) for name, it in tensors.items()}
    if is_linear(owner):
        return [Module("linear", weights["weight"], weights.get("bias"), "Tower")]
    kinds = {
        name: "Tower" if isinstance(it, nn.Parameter) else "Buffer" for name, it in tensors.items()
    }
    return [Module("other", weight, None, kinds[name]) for name, weight in weights.items()]


def _weight(name: str, tensor: Tensor) -> Weight:
    if not tensor.is_floating_point():
        raise Refusal(f"its checkpoints hold integers (`{name}`), and ferl's weights are floats")
    return Weight(name, tuple(tensor.shape))
