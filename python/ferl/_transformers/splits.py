"""Tensor parallelism, from a config's `base_model_tp_plan`.

A block, such as attention or an MLP, is split if its plan is Megatron's: column-parallel layers
that feed a row-parallel one. Every worker holds the whole of any other block.
"""

import math
import re
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from .building import Json, build
from .tracing import Trace

_SPLITS = {"colwise": "Rows", "rowwise": "Columns", "replicated_with_grad_allreduce": "Summed"}
_REDUCTION = re.compile("mean|sum|std|var|norm|softmax|topk|sort|^a?max$|^a?min$")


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
        share = _ShareTrace(_share(build(fields), splits, workers), splits)
    except Exception:  # A module that counts on having all its heads fails in many ways.
        return {}
    head_widths = {it[width] for it in expected for width in ("head_width", "value_width")}
    return splits if share.attentions == expected and share.reduced <= head_widths else {}


class _ShareTrace(Trace):
    """Finds statistics over a column-parallel layer's outputs, of which a worker has only some."""

    def __init__(self, model: PreTrainedModel, splits: dict[str, str]) -> None:
        self._widths: dict[nn.Module, set[int]] = defaultdict(set)
        for name, split in splits.items():
            if split == "Rows":
                block = model.get_submodule(name.rsplit(".", 2)[0])
                self._widths[block].add(len(model.get_parameter(name)))
        self.reduced: set[int] = set()
        """The widths of those layers' outputs that an operator of their block has reduced."""
        super().__init__(model, 0)

    def _observe(self, operation: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        super()._observe(operation, inputs, outputs)
        if _REDUCTION.search(operation.__name__):
            for module in self._running:
                self.reduced |= self._widths.get(module, set()) & set(inputs[0].shape[-1:])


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
