"""How long a text may be: what a model is meant for, and what ferl can compute exactly."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from .positions import uncounted_id

_FIELDS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "model_max_length")
_UNSTATED = 2048


def max_positions(model: PreTrainedModel) -> int:
    config = model.config.get_text_config()
    stated = [getattr(config, name, None) or 0 for name in _FIELDS]
    pad = uncounted_id(model)
    first = 0 if pad is None else pad + 1
    return next((length for length in stated if length > 0), _UNSTATED) - first


def rope_limits(model: nn.Module) -> Iterator[tuple[int, str]]:
    """Past these lengths RoPE depends on the longest text of a batch, so no one result is right."""
    for module in model.modules():
        types = getattr(module, "rope_type", {})
        for layer_type, kind in (types if isinstance(types, dict) else {None: types}).items():
            cause = f"beyond that, `{kind}` RoPE changes with the length of the whole text"
            if "dynamic" in kind:
                yield vars(module)["original_max_seq_len"], cause
            elif kind == "longrope":
                parameters = vars(module)["config"].rope_parameters
                own = parameters.get(layer_type, parameters)
                yield own["original_max_position_embeddings"], cause
