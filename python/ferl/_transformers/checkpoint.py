"""Where checkpoints keep each weight, whose name and form may differ from those in memory.

transformers converts weights when it saves them. To learn what its conversions do without knowing
each of them, they are run on small tensors whose every value names its weight and its place.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightTransform,
    revert_weight_conversion,
)

from .building import Json
from .refusals import Refusal, failing


class Weight(NamedTuple):
    """A parameter or a persistent buffer. ferl holds it as [experts?, rows, columns...]."""

    name: str
    shape: tuple[int, ...]
    """In memory."""
    has_experts: bool = False
    is_transposed: bool = False
    """Whether memory has the last two dimensions the other way round."""

    @property
    def held_shape(self) -> tuple[int, ...]:
        """Of one expert."""
        shape = self.shape[self.has_experts :] or (1,)
        return shape[::-1] if self.is_transposed else shape

    def stored_as(self, name: str, rows: range) -> Json:
        """Some of its rows, in a file that has it as memory does."""
        layout = "Transposed" if self.is_transposed else "Plain" if self.shape else "Scalar"
        return _stored(name, self.held_shape[0], [rows], layout)


Parts = dict[range, Json]
"""For runs of a weight's rows, in order, the stored tensor that has them."""


def parts_of(model: PreTrainedModel, weights: list[Weight]) -> dict[str, list[Json]]:
    """Each weight's parts, with every form in which a checkpoint may have them."""
    current = get_model_conversion_mapping(model, add_legacy=False)
    current = [step for step in current if not isinstance(step, PrefixChange)]
    with failing("ferl cannot follow how its checkpoints store its weights"):
        saved = _locate(model, current, weights)
    try:
        older = _locate(model, get_model_conversion_mapping(model), weights)
    except Exception:
        older = saved  # Not every old spelling can be reversed. Files that use one are refused.
    parts = defaultdict(list)
    for weight in weights:
        for rows, form in saved[weight.name].items():
            forms = [weight.stored_as(weight.name, rows), form, older[weight.name].get(rows, form)]
            distinct = [form for index, form in enumerate(forms) if form not in forms[:index]]
            parts[weight.name].append({"rows": len(rows), "forms": distinct})
    return parts


def carried(model: PreTrainedModel, unused: list[str], used: Iterable[str]) -> list[str]:
    """Patterns for the stored tensors that text does not need, such as a vision tower's."""
    meta = {name: torch.empty(t.shape, device="meta") for name, t in model.state_dict().items()}
    with failing("ferl cannot follow how its checkpoints store its weights"):
        stored = revert_weight_conversion(model, {name: meta[name] for name in unused})
    taken = {prefix for name in used for prefix in _prefixes(name)}
    prefixes = {next((p for p in _prefixes(n) if p not in taken), n) for n in [*unused, *stored]}
    base = re.escape(f"{model.base_model_prefix}.")
    own = sorted({re.escape(prefix).removeprefix(base) for prefix in prefixes})
    ignored = sorted(model._keys_to_ignore_on_load_unexpected or [])
    # Rust's patterns have no look-around.
    ignored = [pattern for pattern in ignored if not re.search(r"\(\?<?[=!]", pattern)]
    return [*(rf"^({base})?{prefix}(\.|$)" for prefix in own), *ignored, r"\.position_ids$"]


def _prefixes(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("."), "{}.{}".format)


def _locate(
    model: PreTrainedModel, conversions: list[WeightTransform], weights: list[Weight]
) -> dict[str, Parts]:
    converters = [step for step in conversions[::-1] if isinstance(step, WeightConverter)]
    reverse: list[Any] = [converter.reverse_transform() for converter in converters]
    converted = {
        weight.name
        for weight in weights
        if any(it.rename_source_key(weight.name)[1] for it in reverse)
    }
    labels = {
        weight.name: _label(index, weight) if weight.name in converted else torch.tensor(index)
        for index, weight in enumerate(weights)
    }
    vars(model)["_weight_conversions"] = conversions
    try:
        stored = revert_weight_conversion(model, labels)
    finally:
        del vars(model)["_weight_conversions"]
    found: dict[str, Parts] = defaultdict(dict)
    for name, tensor in stored.items():
        if tensor.dim() == 0:
            weight = weights[int(tensor)]
            rows = range(weight.held_shape[0])
            found[weight.name][rows] = weight.stored_as(name, rows)
        else:
            for weight, rows, form in _decode(name, tensor, weights):
                found[weight.name][rows] = form
    for weight in weights:
        parts = found[weight.name] = dict(sorted(found[weight.name].items(), key=_first_row))
        if sum(map(len, parts)) != weight.held_shape[0]:
            raise Refusal(f"its checkpoints store `{weight.name}` in a form that ferl cannot read")
    return found


def _first_row(part: tuple[range, Json]) -> int:
    return part[0].start


def _label_shape(weight: Weight) -> list[int]:
    """All rows, and up to two of everything else, which is enough to see where they go."""
    rows, *columns = weight.held_shape
    return [min(weight.shape[0], 2)] * weight.has_experts + [rows, *(min(n, 2) for n in columns)]


def _label(index: int, weight: Weight) -> Tensor:
    shape = torch.Size(_label_shape(weight))
    label = (torch.arange(shape.numel()) + (index << 32)).view(shape)
    return label.mT if weight.is_transposed else label


def _decode(
    name: str, label: Tensor, weights: list[Weight]
) -> Iterator[tuple[Weight, range, Json]]:
    """The runs of weights' rows that a stored tensor has, if it is made of whole rows."""
    first = weights[int(label.min()) >> 32]
    shape = _label_shape(first)
    rows, width = first.held_shape[0], torch.Size(shape[first.has_experts + 1 :]).numel()
    if first.has_experts and label.dim() == len(shape):
        label = label[0]
    elif first.has_experts:
        if int(label.min()) & 0xFFFFFFFF >= rows * width:
            return  # The second expert's.
        name = ".*.".join(name.rsplit(".0.", 1))
    for layout, table in {"Plain": label, "Transposed": label.transpose(0, -1)}.items():
        table = table.reshape(len(table), -1)
        if table.equal(table[:, :1] + torch.arange(width)):
            owners, places = table[:, 0] >> 32, (table[:, 0] & 0xFFFFFFFF) // width
            for owner in dict.fromkeys(owners.tolist()):
                own = (owners == owner).nonzero()[:, 0]
                held, order = places[own].sort()
                stored_rows = own[order]
                for run in _runs(held):
                    runs = _runs(stored_rows[(held >= run.start) & (held < run.stop)])
                    yield weights[owner], run, _stored(name, len(table), runs, layout)
            return


def _runs(values: Tensor) -> list[range]:
    """A vector of integers as runs that each count up by one."""
    cuts = [0, *((values.diff() != 1).nonzero()[:, 0] + 1).tolist()]
    lengths = [end - cut for cut, end in itertools.pairwise([*cuts, len(values)])]
    return [range(n, n + length) for n, length in zip(values[cuts].tolist(), lengths, strict=True)]


def _stored(name: str, rows: int, runs: list[range], layout: str) -> Json:
    ranges = [{"start": run.start, "end": run.stop} for run in runs]
    return {"name": name, "rows": rows, "runs": ranges, "layout": layout}
