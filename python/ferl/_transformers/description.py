"""Describes a causal language model of transformers to the planner, from its config alone."""

import functools
import json

import torch

from .building import Json, build, family, offline
from .checkpoint import Weight, carried, parts_of
from .fields import constants, refuse_unread
from .interception import has_attention
from .lengths import max_positions, rope_limits
from .modules import Bucket, buckets_of, embedding_of
from .refusals import Refusal, explaining, failing, naming
from .splits import splits_of
from .tracing import TOKENS, Trace
from .visual import describe_visual

_TRACED_DTYPE = torch.bfloat16
"""An activation that stays in f32 then counts twice, so the memory plan holds in either dtype."""


@functools.lru_cache(maxsize=8)
def describe(config_json: str) -> str:
    """A JSON object of the `spec`, a `ModelSpec`; the `tensors` in memory for each of its modules;
    the path of each of its `layers`, and of each bucket's entry in `routers`; and
    the `constants` of its arithmetic.
    """
    fields = json.loads(config_json)
    with naming(fields.get("model_type")), offline():
        refuse_unread(fields)
        with explaining(fields.get("model_type")):
            trace = trace_of(fields)
        buckets = buckets_of(trace)
        spec = _spec(trace, buckets, splits_of(trace, fields))
        description = {
            "spec": spec | describe_visual(trace.model, fields),
            "tensors": [[module.tensors() for module in bucket.modules] for bucket in buckets],
            "layers": [bucket.layer for bucket in buckets[1:-1]],
            "routers": [bucket.router and bucket.router.path for bucket in buckets],
            "constants": json.dumps(constants(trace.model.config.to_dict()), default=str),
        }
    return json.dumps(description)


def trace_of(fields: Json) -> Trace:
    """Traces just past the model's longest text, or at its end if the model can go no further."""
    model = build(fields, _TRACED_DTYPE)
    if not has_attention(model):
        raise Refusal("it has no ordinary attention, and mixes tokens by other means")
    longest, limits = max_positions(model), dict(rope_limits(model))
    with failing("its forward pass fails on text alone"):
        try:
            trace = Trace(model, longest + TOKENS)
        except (IndexError, RuntimeError, ValueError):
            trace = Trace(build(fields, _TRACED_DTYPE), max(longest - TOKENS, 0))
            limits[longest] = "its table of positions ends there"
    if trace.reads_last_position and not limits:
        raise Refusal("what it computes for a token depends on the length of the whole text")
    if not trace.attentions:
        raise Refusal("it has no attention that ferl can take over")
    trace.limits |= limits
    return trace


def _spec(trace: Trace, buckets: list[Bucket], splits: dict[str, str]) -> Json:
    model, head = trace.model, trace.paths[trace.head]
    weights = [weight for b in buckets for module in b.modules for weight in module.weights()]
    of_head = [
        Weight(name, tuple(tensor.shape))
        for own, tensor in trace.head.named_parameters(head)
        for name in next(names for names in trace.tied.values() if own in names)
        if name not in (weight.name for weight in weights)
    ]
    parts = parts_of(model, weights + of_head)
    stored = {name: [f["name"] for part in parts[name] for f in part["forms"]] for name in parts}
    unused = [name for name in trace.tied if name not in parts]
    # Workers would divide each part of a weight, and the module expects one run of its rows.
    if splits and all(len(parts[name]) == 1 for name in splits.keys() & parts.keys()):
        splits = splits | {embedding_of(trace): "Rows"}
    else:
        splits = {}
    limit = min(trace.limits, default=None)
    return {
        "family": family(type(model)),
        "vocabulary": trace.head.out_features,
        "hidden": trace.head.in_features,
        "max_positions": min(max_positions(model), *trace.limits, 1 << 40),
        "position_limit": limit and {"positions": limit, "cause": trace.limits[limit]},
        "tied_embeddings": f"{head}.weight" in trace.tied[embedding_of(trace)],
        "head": {
            "name": head,
            "bias": trace.head.bias is not None,
            "scale": trace.scale,
            "token_scales": trace.token_scales and f"{head}.{trace.token_scales}",
            "soft_cap": trace.soft_cap,
        },
        "mixers": [{"Attention": attention} for attention in trace.attentions],
        "buckets": [_bucket_spec(bucket, parts, splits) for bucket in buckets],
        "prefixes": _prefixes(trace, {weight.name: stored[weight.name] for weight in of_head}),
        "carried": carried(model, unused, (name for names in stored.values() for name in names)),
    }


def _prefixes(trace: Trace, of_head: dict[str, list[str]]) -> list[tuple[str, str]]:
    """The head's other names, and those in a checkpoint of the decoder alone."""
    head = trace.paths[trace.head]
    pairs = [
        (f"{head}.{name.rpartition('.')[2]}", other)
        for name, stored in of_head.items()
        for other in stored
    ]
    pairs.append((f"{trace.model.base_model_prefix}.", ""))
    return [(name, other) for name, other in pairs if name != other]


def _bucket_spec(bucket: Bucket, parts: dict[str, list[Json]], splits: dict[str, str]) -> Json:
    def width(size: int) -> Json:
        return {"Replicated": size // (TOKENS * _TRACED_DTYPE.itemsize)}

    return {
        "modules": [module.spec(parts, splits) for module in bucket.modules],
        "saved": [width(sum(bucket.stage.saved.values()))],
        # An operation's input, its output, and the gradient of one.
        "transient": [width(3 * bucket.stage.largest)],
        "routing": bucket.router and bucket.router.spec,
    }
