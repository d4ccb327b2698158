"""XLM, which is older than transformers' conventions for masks, padding and caches."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .refusals import Refusal


class _NoCache:
    """Given none, XLM makes a cache, to which a layer that is recomputed would add twice."""

    def get_seq_length(self) -> int:
        return 0

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


def whole_text(model: PreTrainedModel, tokens: Tensor) -> dict[str, Any]:
    """The arguments with which any model reads `tokens` [T] as one text, and caches nothing."""
    arguments = {"input_ids": tokens[None], "use_cache": False}
    if model.config.model_type != "xlm":
        return arguments
    # With no mask, it blanks one row at the end for each padding id anywhere in the text.
    return arguments | {"attention_mask": torch.ones_like(tokens)[None], "cache": _NoCache()}


def take_over_mask(model: PreTrainedModel) -> bool:
    """Keeps XLM from building its causal mask, which is [T, T]. Returns whether it is XLM."""
    if model.config.model_type != "xlm":
        return False
    if not model.config.causal:
        raise Refusal("its attention lets a token see later ones", "choose an XLM that is `causal`")
    vars(model.base_model)["causal"] = False
    return True
