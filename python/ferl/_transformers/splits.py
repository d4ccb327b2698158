"""Tensor parallelism, from a config's `base_model_tp_plan`.

A block, such as attention or an MLP, is split if its plan is Megatron's: column-parallel layers
that feed a row-parallel one. Every worker holds the whole of any other block.
"""

import math
import re
from collections import defaultdict

from torch import nn
from transformers import PreTrainedModel

from .building import Json, build
from .tracing import Trace

_SPLITS = {"colwise": "Rows", "rowwise": "Columns", "replicated_with_grad_allreduce": "Summed"}


def splits_of(trace: Trace, fields: Json) -> dict[str, str]:
    """The `Split` of each parameter that is not replicated. Empty if the model cannot be split."""
    common = math.gcd(*(attention["kv_heads"] for attention in trace.attentions))
    workers = next((n for n in range(2, common + 1) if common % n == 0), None)
    splits = _planned(trace.model)
    if workers is None or not splits:
        return {}
    # A worker's share must run as it is, and give attention its share of the heads.
    expected = [
        it | {heads: it[heads] // workers for heads in ("query_heads", "kv_heads")}
        for it in trace.attentions
    ]
    try:
        share = Trace(_share(build(fields), splits, workers), 0)
    except Exception:  # A module that counts on having all its heads fails in many ways.
        return {}
    return splits if share.attentions == expected else {}


def _planned(model: PreTrainedModel) -> dict[str, str]:
    blocks: dict[str, dict[str, str | None]] = defaultdict(dict)
    for path, _ in model.named_modules():
        if _style(model, path) == "rowwise":
            block = path.rpartition(".")[0]
            for name, _ in model.get_submodule(block).named_parameters(block):
                blocks[block][name] = _split(model, name)
    return {
        name: split
        for block in blocks.values()
        if None not in block.values() and "Rows" in block.values()
        for name, split in block.items()
        if split is not None
    }


def _style(model: PreTrainedModel, path: str) -> str:
    return (model.tp_plan or {}).get(re.sub(r"\.\d+\.", ".*.", path), "")


def _split(model: PreTrainedModel, name: str) -> str | None:
    path, _, leaf = name.rpartition(".")
    split = _SPLITS.get(_style(model, path))
    if split != "Summed" and type(model.get_submodule(path)) is not nn.Linear:
        return None
    return "Replicated" if (split, leaf) == ("Columns", "bias") else split


def _share(model: PreTrainedModel, splits: dict[str, str], workers: int) -> PreTrainedModel:
    for name, split in splits.items():
        if (dimension := {"Rows": 0, "Columns": 1}.get(split)) is not None:
            path, _, leaf = name.rpartition(".")
            own = model.get_parameter(name).detach().chunk(workers, dimension)[0]
            setattr(model.get_submodule(path), leaf, nn.Parameter(own))
    return model
