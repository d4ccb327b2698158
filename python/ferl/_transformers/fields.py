"""Which fields of a config enter the arithmetic, and which would be silently passed over."""

import dataclasses

import transformers
from transformers import PreTrainedConfig

from .building import Json, parse
from .refusals import Refusal

_NO_ARITHMETIC = {
    *("architectures", "dtype", "torch_dtype", "transformers_version", "_name_or_path"),
    *("id2label", "label2id", "num_labels", "problem_type", "classifier_dropout", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config"),
}
"""The fields in which a model and its checkpoints may differ."""

_READ_BY_ALL = {"model_type", "auto_map", "rope_scaling", "rope_theta", "per_layer_config"}


def constants(fields: Json) -> list[tuple[str, object]]:
    return sorted(
        (str(name), constants(value) if isinstance(value, dict) else value)
        for name, value in fields.items()
        if name not in _NO_ARITHMETIC
    )


def refuse_unread(fields: Json) -> None:
    """Refuses the fields on which the installed transformers, or ferl's loader, would not act."""
    if fields.get("transformers_weights") not in (None, "model.safetensors"):
        raise Refusal(
            "its `transformers_weights` names another file than ferl reads",
            "save the model again in transformers, without that field",
        )
    written_by = fields.get("transformers_version")
    is_newer = _release(written_by) > _release(transformers.__version__)
    if is_newer and (unknown := _unknown(fields, parse(fields))):
        raise Refusal(
            f"transformers {written_by} wrote its field `{unknown[0]}`, "
            f"which {transformers.__version__} does not know",
            "upgrade transformers, or remove the field if you know that it changes no result",
        )


def _release(version: object) -> list[int]:
    return [int(number) for number in str(version).split(".")[:2] if number.isdecimal()]


def _unknown(fields: Json, config: PreTrainedConfig) -> list[str]:
    known = {field.name for field in dataclasses.fields(config)} | config.attribute_map.keys()
    known |= _NO_ARITHMETIC | _READ_BY_ALL | type(config)().to_dict().keys()
    unknown = [name for name in fields if name not in known]
    if isinstance(text := fields.get("text_config"), dict):
        unknown += _unknown(text, config.get_text_config())
    return unknown
