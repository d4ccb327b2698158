"""Builds transformers' model for a config, without weights, the hub or the model's own code."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging import CRITICAL
from typing import Any
from unittest.mock import patch

import huggingface_hub.constants
import torch
import transformers
from torch import nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING_NAMES,
)
from transformers.utils import import_utils

from .refusals import Refusal, failing

Json = dict[str, Any]

IMPLEMENTATION = "ferl"
"""The name under which ferl's attention and experts are registered."""

_CODE_FIELDS = {"auto_map", "custom_pipelines", "fusion_config"}
"""With those that end in `_implementation`, the fields through which a config chooses code."""

_TASKS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification")
_LANGUAGE_HEADS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "WithLMHeadModel")


@contextmanager
def offline() -> Iterator[None]:
    """Keeps transformers from fetching kernels or configs, and from printing."""
    logging = transformers.logging
    with ExitStack() as undo:
        undo.enter_context(patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True))
        undo.callback(_set_hub_kernels, os.environ.get("USE_HUB_KERNELS"))
        _set_hub_kernels("NO")
        # Importing some families would otherwise load flash attention from the hub's cache.
        undo.enter_context(patch.object(import_utils, "is_kernels_available", lambda: False))
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(CRITICAL)
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _set_hub_kernels(value: str | None) -> None:
    if value is None:
        os.environ.pop("USE_HUB_KERNELS", None)
    else:
        os.environ["USE_HUB_KERNELS"] = value


@contextmanager
def without_timm() -> Iterator[None]:
    """A vision tower from timm becomes a placeholder, whose weights mark its place as unused."""
    from_config: Any = AutoModel.from_config

    def part(config: PreTrainedConfig, **options: Any) -> Any:
        if MODEL_MAPPING_NAMES.get(config.model_type) == "TimmWrapperModel":
            return nn.Linear(1, 1)
        return from_config(config, **options)

    with patch.object(AutoModel, "from_config", part):
        yield


def parse(fields: Json) -> PreTrainedConfig:
    """The contents of a `config.json`, as transformers' own class for its `model_type`."""
    fields = _without_code(fields)
    if fields.get("model_type") == "mistral" and "layer_types" in fields:
        fields["model_type"] = "ministral"  # As AutoConfig has it.
    if fields.get("model_type") == "kimi_k2":
        fields["model_type"] = "deepseek_v3"  # Its configs name that family's class.
    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        raise Refusal(
            f"transformers {transformers.__version__} does not have it, "
            "and ferl never runs a model's own code",
            "upgrade transformers, or choose a family that it has",
        )
    with failing("transformers cannot read its config"):
        config: PreTrainedConfig
        kind = transformers.CONFIG_MAPPING[fields["model_type"]]
        config = kind.from_dict(kind._decode_special_floats(fields))
    return config


def family(model: type[PreTrainedModel]) -> str:
    """The name with which the family's classes begin."""
    name = model.__name__
    return min((name.removesuffix(head) for head in _LANGUAGE_HEADS), key=len)


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that predicts tokens for this config, with any vision tower that it describes."""
    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    with failing("transformers cannot import it"):
        classes: list[Any] = [
            mapping[type(config)] for mapping in mappings if type(config) in mapping
        ]
    if not classes:
        raise Refusal("transformers has no causal language model for it")
    named = config.architectures or []
    stems = [*map(family, classes), type(config).__name__.removesuffix("Config")]
    known = [c.__name__ for c in classes] + [stem + task for stem in stems for task in _TASKS]
    for name in named:
        if name.lower() not in map(str.lower, known):
            raise Refusal(f"its class {name} is not transformers' {classes[0].__name__}")
    classes.sort(key=lambda c: (c.__name__ not in named, _takes_text_part(c, config)))
    chosen: type[PreTrainedModel] = classes[0]
    return chosen


def construct(config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The model as transformers computes it eagerly, on the default device."""
    chosen = model_class(config)
    if _takes_text_part(chosen, config):
        config = config.get_text_config(decoder=True)
    with failing("transformers cannot build it"), without_timm():
        model: PreTrainedModel = chosen._from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    model.eval()
    return model


def build(fields: Json, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The model that calls ferl's attention and experts. What a checkpoint holds is on the meta
    device, and the other buffers are on the CPU.
    """
    with offline():
        with torch.device("meta"):
            model = construct(parse(fields), dtype)
        with failing("transformers cannot fill its buffers"):
            _fill_buffers(model)
        choose_attention(model, IMPLEMENTATION)
        choose_experts(model, IMPLEMENTATION)
    return model


def choose_attention(model: PreTrainedModel, name: str) -> None:
    # The setter on the model would refuse families that it does not know to support the interface.
    for config in _configs(model):
        config._attn_implementation_internal = name


def choose_experts(model: PreTrainedModel, name: str) -> None:
    for config in _configs(model):
        config._experts_implementation_internal = name


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The modules that transformers would recompute, or in the oldest families the longest list."""
    lists = [list(module) for module in model.modules() if isinstance(module, nn.ModuleList)]
    layers: list[nn.Module]
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    return layers or max(lists, key=len, default=[])


def _configs(model: PreTrainedModel) -> list[PreTrainedConfig]:
    configs = (getattr(module, "config", None) for module in model.modules())
    return [config for config in configs if isinstance(config, PreTrainedConfig)]


def _fill_buffers(model: PreTrainedModel) -> None:
    """Computes what no checkpoint holds, such as RoPE's frequencies, as `from_pretrained` does."""
    for tensor in model.state_dict(keep_vars=True).values():
        vars(tensor)["_is_hf_initialized"] = True
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, torch.zeros(buffer.shape, dtype=buffer.dtype))
    model.initialize_weights()


def _takes_text_part(model: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    return any(type(getattr(config, name)) is model.config_class for name in config.sub_configs)


def _without_code(fields: Json) -> Json:
    return {
        name: _without_code(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _CODE_FIELDS and not str(name).endswith("_implementation")
    }
