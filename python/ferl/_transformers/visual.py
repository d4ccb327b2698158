"""Whether a model can take a vision tower's output from ferl, and where that output enters it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .building import Json

Visual = tuple[Tensor, Tensor, Tensor | None]
"""The `rows`, `features` and `gradient` of a `ferl_model::Visual`."""

_TWO_WAY = "the tokens of an image see each other both ways, and ferl's attention is causal"
_CROSS = "it reads images through cross-attention, which ferl does not compute"
_DESIGNS = {
    "gemma3": _TWO_WAY,
    "gemma3n": "its vision tower comes from timm, and its layers have embeddings of their own",
    "gemma4_unified": _TWO_WAY,
    "idefics": _CROSS,
    "mllama": _CROSS,
    "molmo2": _TWO_WAY,
    "molmo3": _TWO_WAY,
    "paligemma": "the tokens of a prompt see each other both ways, and ferl's attention is causal",
}
"""Families that need no check to be refused. Their towers are then never loaded."""


def describe_visual(model: PreTrainedModel, fields: Json) -> Json:
    """The spec's `visual`, or its `visual_refusal`. A model of text alone has neither."""
    if not fields.get("vision_config"):
        return {}
    if cause := _DESIGNS.get(fields["model_type"]) or _obstacle(model):
        return {"visual_refusal": cause}
    vision = model.config.vision_config
    has_mrope = any(hasattr(module, "get_rope_index") for module in (model, model.base_model))
    mrope = {"tokens_per_second": getattr(vision, "tokens_per_second", None)}
    deepstack = getattr(vision, "deepstack_visual_indexes", None) or ()
    return {"visual": {"levels": 1 + len(deepstack), "mrope": mrope if has_mrope else None}}


def _obstacle(model: PreTrainedModel) -> str | None:
    text = model.config.get_text_config()
    placeholder = getattr(model.config, "image_token_id", None)
    if getattr(text, "use_bidirectional_attention", None):
        return _TWO_WAY
    if placeholder is None or not hasattr(model.base_model, "get_image_features"):
        return f"{type(model).__name__} puts no tower's output in place of a placeholder token"
    if placeholder >= text.vocab_size:
        return "its placeholder token has no embedding"
    return None


@contextmanager
def entering(
    visual: Visual | None, embedding: nn.Module, layers: list[nn.Module]
) -> Iterator[None]:
    """Within it, a forward pass has the features in its residual stream [1, T, D]. The hooks act
    between layers, so recomputing a layer needs none of them.
    """
    with ExitStack() as hooks:
        if visual is not None:
            rows, features, gradient = visual
            if gradient is not None and torch.is_grad_enabled():
                features = features.detach().requires_grad_()
                features.register_hook(partial(_accumulate, gradient))  # type: ignore[no-untyped-call]
            for level, module in enumerate([embedding, *layers]):
                hook = partial(_merge, rows, features, level)
                hooks.enter_context(module.register_forward_hook(hook))
        yield


def _merge(rows: Tensor, features: Tensor, level: int, _: nn.Module, __: Any, output: Any) -> Any:
    x = output[0] if isinstance(output, tuple) else output
    width = x.shape[-1]
    own = features[None, :, level * width : (level + 1) * width].to(x.dtype)
    if own.numel() == 0:
        return output
    x = x.index_copy(1, rows, own) if level == 0 else x.index_add(1, rows, own)
    return (x, *output[1:]) if isinstance(output, tuple) else x


def _accumulate(total: Tensor, gradient: Tensor) -> None:
    total += gradient
