"""Makes a small random model with every flag and each kind of layer of a large one.

Sizes are found by the names of their fields. One that is missed makes the copy larger, not wrong.
"""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from .building import Json, construct, layers_of, parse
from .refusals import Refusal, failing


class Sizes(NamedTuple):
    vocabulary: int = 128
    hidden: int = 64
    inner: int = 48
    """Any other width but an attention head's."""
    window: int = 6
    fewest_layers: int = 2


_HEADS, _EXPERTS = 4, 8
_WIDEST_HEAD, _DEEP = 128, 12
_MOST_PARAMETERS = 100_000_000

SPECIAL_ID = r"token_(id|index)$"
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|(num_)?decoder_layers"
_HIDDEN = r"hidden_size|d_model|n_embd|emb_dim"
_QUERY_HEADS = r"(.*_)?attention_heads(_per_layer)?|n_heads?|num_heads"
_KV_HEADS = r"(.*_)?(key_value|kv|kv_n)_heads|num_query_groups"
_WIDTH = (
    r".*(intermediate_size|ffn_|_ff|dff|_inner|_rank|embed(ding)?_(size|dim)|proj_dim).*"
    rf"|(.*_)?({_HIDDEN})(_.*)?|(.*_)?(projection|output|input|feature)_(dim|size)"
)
_PER_TOKEN = r".*(experts_per_tok(en)?|top_k_experts|moe_k|moe_top_?k)"
_EXPERT_COUNT = r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num"
_WINDOW = r"(sliding|attention|local_attention)_window(_size|_len)?|window_size|local_attention"
_BOUND = r".*(soft_?cap|_limit|clip_qkv).*"
"""Caps and clamps, which small random activations would never reach."""


def shrunken_model(fields: Json, sizes: Sizes, seed: int) -> PreTrainedModel:
    """The first of ever more cautious copies that transformers can run, with random weights."""
    first_refusal = None
    for candidate in _candidates(parse(fields).to_dict(), sizes):
        try:
            return _random_model(candidate, seed)
        except Refusal as refusal:
            first_refusal = first_refusal or refusal
    raise Refusal(
        f"ferl cannot make a small copy to check, since {first_refusal}"
    ) from first_refusal


def _candidates(fields: Json, sizes: Sizes) -> Iterator[Json]:
    for keeps_head_width in (False, True):
        narrow = _narrow(fields, sizes, keeps_head_width)
        if shallow := _shallow(narrow, sizes.fewest_layers):
            yield shallow
        yield narrow


def _random_model(fields: Json, seed: int) -> PreTrainedModel:
    if _on_meta(fields).num_parameters() > _MOST_PARAMETERS:
        raise Refusal("it does not know which fields hold its sizes")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        # Loading a model also unfreezes the tables of positions that some families build frozen.
        model = construct(parse(fields)).requires_grad_()
        unit = getattr(model.config, "initializer_range", None) or math.nan
        # transformers' own initial values would hide a forgotten norm, bias or sink.
        for weight in model.state_dict().values():
            if weight.is_floating_point() and weight.dim() > 1:
                # Narrow matrices mix residual streams, and large ones would make those chaotic.
                weight.normal_(std=weight.shape[-1] ** -0.5 if weight.shape[-1] > 8 else 0.1)
            elif weight.is_floating_point() and (weight == unit).all():
                # As in nGPT, a scale that is stored in these units, and is 1 once divided by them.
                weight.mul_(0.7 + 0.6 * torch.rand_like(weight))
            elif weight.is_floating_point():
                weight.nan_to_num_().clamp_(-1, 1).add_(0.6 * torch.rand_like(weight) - 0.3)
        _soften_attention(model)
        with failing("transformers cannot run one"):
            _soften_logits(model)
    return model


def _soften_attention(model: nn.Module) -> None:
    """Where a norm's weights take the place of the scale, as in Gemma 4, weights near 1 would make
    attention so sharp that each layer multiplies the rounding of the last.
    """
    for module in model.modules():
        weight = getattr(getattr(module, "q_norm", None), "weight", None)
        if weight is not None and getattr(module, "scaling", None) == 1:
            weight /= weight.shape[-1] ** 0.5


def _soften_logits(model: PreTrainedModel) -> None:
    """A model that is sure of each token has log-probs of 0, and gradients of mere rounding."""
    for _ in range(4):
        logits = model(input_ids=torch.arange(3, 8)[None], use_cache=False).logits
        if logits.softmax(-1).amax(-1).mean() < 0.8:
            return
        model.get_output_embeddings().weight.div_(4)


def _on_meta(fields: Json) -> PreTrainedModel:
    with torch.device("meta"):
        return construct(parse(fields))


def _find(fields: Json, pattern: str) -> Any:
    found = (value for name, value in fields.items() if re.fullmatch(pattern, name) and value)
    return next(found, None)


def _narrow(fields: Json, sizes: Sizes, keeps_head_width: bool) -> Json:
    """`keeps_head_width` is for families whose heads must add up to the hidden width."""
    fields = copy.deepcopy(fields)
    text = fields.get("text_config") or fields
    hidden = _find(text, _HIDDEN) or sizes.hidden
    heads = _find(text, r"num_attention_heads|(num_)?decoder_attention_heads|n_heads?|num_heads")
    heads = heads if isinstance(heads, int) else _HEADS
    if keeps_head_width:
        small = hidden // heads * min(heads, _HEADS)
    elif _find(text, r".*head_dim|kv_channels"):
        small = sizes.hidden
    else:
        small = min(hidden // heads, _WIDEST_HEAD) * min(heads, _HEADS)
    vocabulary = text.get("vocab_size") or 0
    special_ids: dict[int, int] = {}

    def shrunk(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            is_tower = "model_type" in value and value is not text and _find(value, _DEPTH)
            own = {key: shrunk(str(key), entry) for key, entry in value.items()}
            own = _as_vision_tower(own, value) if name == "vision_config" else own
            return _cut(own, [0]) if is_tower and value is not fields else own
        if isinstance(value, list):
            return [shrunk(name, entry) for entry in value]
        if isinstance(value, bool) or not isinstance(value, int | float):
            return value
        if re.fullmatch(_BOUND, name):
            return type(value)(min(value, 2))
        if re.search(SPECIAL_ID, name) and value >= sizes.vocabulary:
            return special_ids.setdefault(int(value), sizes.vocabulary - 1 - len(special_ids))
        if name == "vocab_offset":  # The last ids are those of images and sound, in this order.
            return sizes.vocabulary - math.ceil((vocabulary - value) / 64)
        if name.startswith("vision_feature_layer"):  # The tower keeps one layer.
            return -1
        if name == "mamba_d_head":  # Granite 4 checks it even where no layer is Mamba.
            return "auto"
        if "vocab" in name:
            return sizes.vocabulary if value == vocabulary else min(value, sizes.vocabulary)
        if re.fullmatch(_WIDTH, name) and value > sizes.inner:
            return small if value == hidden else sizes.inner
        if re.fullmatch(_KV_HEADS, name):
            return min(value, _HEADS if value == heads else 2)
        bounds = {
            _QUERY_HEADS: _HEADS,
            r"mamba_n_heads": _HEADS,
            _PER_TOKEN: 2,
            _EXPERT_COUNT: _EXPERTS,
            r"n_group|num_expert_group": 2,
            r"topk_group": 1,
            r"base_channels": 32,
            f"{_WINDOW}|floor_scale": sizes.window,
        }
        return min([value, *(most for key, most in bounds.items() if re.fullmatch(key, name))])

    narrow: Json = shrunk("", fields)
    return narrow


def _as_vision_tower(small: Json, full: Json) -> Json:
    """A tower's window counts pixels, and Pixtral's heads must add up to its width."""
    if "window_size" in full:
        small["window_size"] = full["window_size"]
    if small.get("head_dim") and {"hidden_size", "num_attention_heads"} <= small.keys():
        small["head_dim"] = small["hidden_size"] // small["num_attention_heads"]
    return small


def _shallow(fields: Json, fewest: int) -> Json | None:
    """A few of the layers, if they are of every kind that the model has."""
    text = fields.get("text_config") or fields
    kinds = _layer_kinds(fields)
    firsts = sorted({kinds.index(kind) for kind in kinds})
    depth = max([fewest, *(index + 1 for index in firsts)])
    # Leaving layers out works only where lists give their kinds, and not a rule on their index.
    for kept in [range(depth)] if depth <= _DEEP else [firsts, range(depth)]:
        cut = _cut(text, kept)
        shallow = cut if text is fields else fields | {"text_config": cut}
        if len(kept) < len(kinds) and set(_layer_kinds(shallow)) == set(kinds):
            return shallow
    return None


def _cut(fields: Json, kept: Sequence[int]) -> Json:
    """One model's fields with only these layers."""
    full = _find(fields, _DEPTH)

    def cut(name: str, value: Any) -> Any:
        if re.fullmatch(_DEPTH, name) and isinstance(value, int):
            return min(value, len(kept))
        if name == "num_kv_shared_layers":
            return sum(index >= full - value for index in kept)
        if name == "per_layer_config" and value:
            return {kept.index(int(key)): own for key, own in value.items() if int(key) in kept}
        if name == "attention_types":  # GPT-Neo's patterns, each with its repeats.
            return [[cut("", [kind for kinds, times in value for kind in kinds * times]), 1]]
        is_per_layer = isinstance(value, list) and len(value) == full
        return [value[index] for index in kept if index < full] if is_per_layer else value

    return {name: cut(name, value) for name, value in fields.items()}


def _layer_kinds(fields: Json) -> list[str]:
    """For each layer: its modules with their flags, and its entries in the config's lists."""
    try:
        layers = layers_of(_on_meta(fields).get_decoder())
    except Refusal:
        return []
    lists = [
        value
        for name, value in (fields.get("text_config") or fields).items()
        if isinstance(value, list) and len(value) == len(layers)
    ]
    return [
        repr((list(map(_flags, layer.modules())), [v[i] for v in lists if v != [*range(len(v))]]))
        for i, layer in enumerate(layers)
    ]


def _flags(module: nn.Module) -> tuple[str, list[Any]]:
    flags = [(name, v) for name, v in vars(module).items() if isinstance(v, bool | str | None)]
    return type(module).__name__, [*flags, *(p.shape for p in module.parameters(recurse=False))]
