"""transformers' vision modules for a config, with ferl's parameters and layers in them."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._media.tensors import unpack
from .._transformers.adoption import adopt
from .._transformers.building import build, choose_attention
from .._transformers.parameters import Parameter, bind
from .._transformers.passes import Pass
from .attention import BATCHED, PACKED
from .batches import PIXEL_VALUES, Batch, joined
from .patches import adopt_patch_embedding
from .structure import Structure

if TYPE_CHECKING:
    from .._native import Operators

# An item's modality, and its processor's outputs as a safetensors file.
Item = tuple[str, bytes]


class Runtime:
    """The Python half of `ferl_model::TorchTower`."""

    def __init__(self, config: str, like: Tensor, first_bucket: int) -> None:
        """The modules compute in the dtype and on the device of `like`."""
        model = build(json.loads(config), like.dtype)
        self._tower, self._current, self._like = Structure(model), Pass(), like
        choose_attention(model, PACKED if "image_grid_thw" in self._tower.arguments else BATCHED)
        parameters: dict[str, Parameter] = {}
        for bucket, modules in enumerate(self._tower.buckets(), first_bucket):
            for index, module in enumerate(modules):
                parameters |= adopt(model, self._current, (bucket, index), module.tensors())
        bind(model, parameters, like.device)
        for part in self._tower.parts.values():
            adopt_patch_embedding(part)
        for block in self._tower.blocks.values():
            block.forward = partial(self._run_block, block.forward)

    def _run_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._current.recomputes and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        run = partial(forward, **kwargs)
        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

    def _batches(self, modality: str, file: bytes) -> list[Batch]:
        """A tower without a method for videos reads their frames as the tiles of an image."""
        method, tensors = f"get_{modality}_features", unpack(file, self._like)
        if not hasattr(self._tower.base, method):
            method = "get_image_features"
        names = inspect.signature(getattr(self._tower.base, method)).parameters
        batch = Batch(method, {name: it for name, it in tensors.items() if name in names})
        has_tiles = "pixel_attention_mask" in names and tensors["pixel_values"].ndim == 5
        return list(batch.tiles()) if has_tiles else [batch]

    def _run(self, batch: Batch) -> Tensor:
        """The features [N, L * D]."""
        tensors = {name: tensor.to(self._like.device) for name, tensor in batch.tensors.items()}
        tensors |= {
            name: it.to(self._like) for name, it in tensors.items() if it.is_floating_point()
        }
        output = getattr(self._tower.base, batch.method)(**tensors, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.cat(list(map(_rows, levels)), 1)

    def _features(self, items: list[Item]) -> Tensor:
        batches = [batch for item in items for batch in self._batches(*item)]
        most = PIXEL_VALUES[self._like.device.type]
        return torch.cat(list(map(self._run, joined(batches, most))))

    def forward(self, operators: "Operators", items: list[Item]) -> Tensor:
        with self._current.running(operators, records=False):
            return self._features(items)

    def forward_with_tape(
        self, operators: "Operators", items: list[Item], recompute: bool
    ) -> tuple[Tensor, Callable[["Operators", Tensor], None]]:
        return self._current.recorded(operators, partial(self._features, items), recompute)


def _rows(features: Tensor | list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    """[N, D], from one tensor or from one for each image."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])
