"""Describes a vision tower to the planner, from the model's config files alone."""

import functools
import json
from pathlib import Path

from torch import nn
from transformers import PreTrainedConfig

from .._transformers.building import Json, build, offline
from .._transformers.checkpoint import parts_of
from .._transformers.fields import constants
from .structure import Structure

_PATCH_FIELDS = ("patch_size", "temporal_patch_size", "spatial_merge_size", "image_size")
_TOKEN_FIELDS = ("image_token_id", "video_token_id", "scale_factor", "spatial_merge_size")
_PIXEL_FIELDS = ("image_mean", "image_std")


def describe(folder: Path, config: str) -> Json:
    """The `spec`, a `TowerSpec`, and the `prefixes` that older files have for its tensors."""
    spec, prefixes = _from_config(config)
    return {
        "spec": spec | {"inputs": spec["inputs"] | _normalisation(folder)},
        "prefixes": prefixes,
    }


@functools.lru_cache(maxsize=8)
def _from_config(config_json: str) -> tuple[Json, list[tuple[str, str]]]:
    with offline():
        tower = Structure(build(json.loads(config_json)))
        buckets = tower.buckets()
        weights = [weight for bucket in buckets for module in bucket for weight in module.weights()]
        parts = parts_of(tower.model, weights)
    config = tower.model.config
    fields = {name: it for name, it in config.to_dict().items() if name != "text_config"}
    spec = {
        "buckets": [[module.spec(parts, {}) for module in bucket] for bucket in buckets],
        "per_token": _cost(tower),
        "inputs": _inputs(tower),
        "constants": json.dumps(constants(fields), default=str),
    }
    return spec, [(f"{path}.", f"{path.rpartition('.')[2]}.") for path in tower.roots]


def _inputs(tower: Structure) -> dict[str, str]:
    config = tower.model.config
    values = {name: getattr(config, name, None) for name in _TOKEN_FIELDS}
    values |= {
        f"vision_config.{it}": getattr(config.vision_config, it, None) for it in _PATCH_FIELDS
    }
    values["inputs"] = sorted(tower.arguments - {"kwargs"})
    return {name: json.dumps(value) for name, value in values.items()}


def _normalisation(folder: Path) -> dict[str, str]:
    def read(name: str) -> Json:
        return json.loads(file.read_bytes()) if (file := folder / name).exists() else {}

    fields = read("processor_config.json").get("image_processor") or read(
        "preprocessor_config.json"
    )
    return {name: json.dumps(fields.get(name)) for name in _PIXEL_FIELDS}


def _cost(tower: Structure) -> Json:
    """A `TowerCost`. A block saves about the inputs and outputs of its linear layers, and a third
    as much again for its norms and its activation. Outside the blocks a token has one row.
    """
    patches = _patches_per_token(tower.model.config)
    blocks = [_linear_layers(block) for block in tower.blocks.values()]
    in_blocks = {layer for layers in blocks for layer in layers}
    others = [
        it for root in tower.roots.values() for it in _linear_layers(root) if it not in in_blocks
    ]

    def saved(layers: list[nn.Linear]) -> int:
        return 4 * sum(layer.in_features + layer.out_features for layer in layers) // 3

    of_blocks = [patches * saved(layers) for layers in blocks]
    inputs = [patches * layers[0].in_features for layers in blocks if layers]
    products = patches * sum(layer.weight.numel() for layer in in_blocks)
    embeddings = (it for it in tower.parts.values() if isinstance(it, nn.Conv2d | nn.Conv3d))
    return {
        "pixels": patches * next((it.weight[0].numel() for it in embeddings), 0),
        "block": max(saved(others), *of_blocks, 0),
        "saved": saved(others) + sum(of_blocks),
        "saved_with_recompute": saved(others) + sum(inputs),
        "flops": 2 * (products + sum(layer.weight.numel() for layer in others)),
    }


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def _patches_per_token(config: PreTrainedConfig) -> int:
    """A family has one of these fields for the side of the square of patches that it merges."""
    vision = config.vision_config
    sides = [
        getattr(vision, "spatial_merge_size", 1),
        getattr(config, "spatial_merge_size", 1),
        getattr(config, "scale_factor", 1),
        getattr(config, "downsample_factor", 1),
        1 / getattr(config, "downsample_ratio", 1),
    ]
    return round(float(max(sides)) ** 2)
