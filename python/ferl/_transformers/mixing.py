"""Finds the module in which a model lets tokens see each other outside its attention function."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .building import IMPLEMENTATION, choose_attention
from .network import Network
from .refusals import Refusal, failing

_ROWS = 19


@torch.no_grad()
def refuse_mixing(model: PreTrainedModel) -> None:
    """With attention that shows a token only itself, rows may be put in any order."""
    model = copy.deepcopy(model)
    choose_attention(model, IMPLEMENTATION)
    network = Network(model)
    tokens, positions = torch.arange(_ROWS) + 3, torch.arange(_ROWS)
    others = torch.cat([tokens[:1] + _ROWS, tokens[1:]])
    order = positions.roll(1)
    with failing("its forward pass fails on a pack"):
        plain = _outputs(network, tokens, positions)
        changed = _outputs(network, others, positions)
        rolled = _outputs(network, tokens[order], order)
    if path := _first_difference(plain, changed, slice(1, None), slice(1, None)):
        raise Refusal(f"it mixes tokens outside attention, as the output of `{path}` shows")
    if path := _first_difference(plain, rolled, order, slice(None)):
        raise Refusal(f"`{path}` takes the rows of a pack for positions")


def _first_difference(
    one: dict[str, Tensor], other: dict[str, Tensor], rows: Tensor | slice, other_rows: slice
) -> str | None:
    """The first module whose rows differ, if the last one's do."""
    differing = [
        path
        for path in one
        if path in other
        and not torch.allclose(one[path][rows], other[path][other_rows], rtol=1e-3, atol=1e-4)
    ]
    return differing[0] if differing and differing[-1] == list(one)[-1] else None


def _outputs(network: Network, tokens: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """Each module's output [T, ...], in the order in which they end."""
    paths = {module: path for path, module in network.model.named_modules()}
    outputs = {}

    def record(module: nn.Module, _: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, Tensor) and first.shape[:2] == (1, _ROWS):
            outputs[paths[module]] = first[0].clone()

    with ExitStack() as hooks:
        for module in paths:
            hooks.enter_context(module.register_forward_hook(record))
        network.hidden_states(tokens, positions, _own_value)
    return outputs


def _own_value(_: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """A stand-in for attention, which reads each token's own query, key and value."""
    group = query.shape[1] // key.shape[1]
    score = (query * key.repeat_interleave(group, 1)).mean(-1, keepdim=True)
    return value.repeat_interleave(group, 1) * score.sigmoid() + query[..., :1].tanh()
