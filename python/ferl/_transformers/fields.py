"""Which fields of a config enter the arithmetic, and which would be silently passed over."""

import dataclasses
import inspect
import re
import sys

import transformers
from transformers import PreTrainedConfig

from .building import Json, model_class, parse
from .refusals import Refusal

_NO_ARITHMETIC = {
    *("architectures", "dtype", "torch_dtype", "transformers_version", "_name_or_path"),
    *("id2label", "label2id", "num_labels", "problem_type", "classifier_dropout", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config"),
}
"""The fields in which a model and its checkpoints may differ."""

_READ_BY_ALL = {
    *("model_type", "auto_map", "per_layer_config", "rope_scaling", "rope_theta"),
    *("partial_rotary_factor", "original_max_position_embeddings"),
}

_HARMLESS = (
    r"_.*|unsloth.*|transformers\.js_config|.*(dropout|pdrop).*|initializer_range|pretraining_tp"
    r"|ep_size|num_nextn_predict_layers|aux_loss_alpha|seq_aux"
    r"|use_mtp|num_mtp_modules|mtp_transformer_layers"
)
"""Fields that a model's own code may have, and that change none of its logits."""

_ASSUMED = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
}
"""Fields that transformers' families do not read, since they always act on this value."""

_ASSUMED_BY: dict[str, Json] = {
    "deepseek_v2": {"scoring_func": "softmax"},
    "minimax_m2": {
        "attn_type_list": 1,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "layernorm_full_attention_beta": 1,
        "layernorm_linear_attention_beta": 1,
        "layernorm_mlp_beta": 1,
        # Its released configs have these two, though no layer is dense or has a shared expert.
        "mlp_intermediate_size": 8192,
        "shared_moe_mode": "sigmoid",
    },
}
"""The same, for one family. A list must have the value for every layer."""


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
    own_classes = fields.get("auto_map") or ()
    has_own_code = any(name.startswith("AutoModel") for name in own_classes)
    if has_own_code and (unread := _left_to_own_code(fields, parse(fields))):
        raise Refusal(
            f"transformers does not read its field `{unread[0]}`, and its own code, "
            "which ferl never runs, may",
            "if transformers' code is right for it, set +model.override_config.auto_map=null",
        )


def _left_to_own_code(fields: Json, config: PreTrainedConfig) -> list[str]:
    """The fields that are on, and that the family's code in transformers never mentions."""
    modules = (sys.modules[kind.__module__] for kind in (type(config), model_class(config)))
    words = set(re.findall(r"\w+", "".join(map(inspect.getsource, modules))))
    assumed = _ASSUMED | _ASSUMED_BY.get(config.model_type, {})
    values = fields | (fields.get("text_config") or {})
    return [
        name
        for name in _unknown(fields, config)
        if values[name] and not _is_all(values[name], assumed.get(name))
        if name not in words and not re.fullmatch(_HARMLESS, name)
    ]


def _is_all(value: object, assumed: object) -> bool:
    return all(entry == assumed for entry in (value if isinstance(value, list) else [value]))


def _release(version: object) -> list[int]:
    return [int(number) for number in str(version).split(".")[:2] if number.isdecimal()]


def _unknown(fields: Json, config: PreTrainedConfig) -> list[str]:
    known = {field.name for field in dataclasses.fields(config)} | config.attribute_map.keys()
    known |= _NO_ARITHMETIC | _READ_BY_ALL | type(config)().to_dict().keys()
    unknown = [name for name in fields if name not in known]
    if isinstance(text := fields.get("text_config"), dict):
        unknown += _unknown(text, config.get_text_config())
    return unknown
