"""Watches one forward pass at the model's real size, to learn what it asks of ferl."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from .building import Json, choose_attention, choose_experts, layers_of
from .head import scale_and_cap, token_scales
from .hollow import Hollow, address
from .masks import pass_on_rule, reach_of, traced_mask
from .network import AttentionCall, Network, attention_function
from .positions import is_uncounted_attention
from .refusals import Refusal

TOKENS = 23
"""The length of the traced text: a prime that is no model's count of anything else."""

_IMPLEMENTATION = "ferl_trace"

_KNOWN_OPTIONS = {
    *("scaling", "softcap", "s_aux", "sliding_window", "is_causal", "dropout"),
    *("position_ids", "use_cache", "output_attentions", "output_router_logits", "return_dict"),
    *("output_hidden_states", "logits_to_keep"),
}
"""What an attention function may be given: what ferl implements, and what changes nothing."""

_OTHER_OPTIONS = {
    "indices": "a sparse choice of keys",
    "block_indices": "a sparse choice of keys",
    "position_bias": "a bias on its scores",
}


@dataclass
class Stage:
    """What happens in one layer, or before or after the layers."""

    weights: dict[str, None] = field(default_factory=dict)
    """The names of the weights that it reads, in order."""
    saved: dict[int, int] = field(default_factory=dict)
    """The bytes at each address that autograd keeps."""
    largest: int = 0
    """The bytes of its largest tensor."""
    runs: int = 0


class Trace(Network):
    """One pass over `TOKENS` rows, from the position `start` on. It uses the model up."""

    def __init__(self, model: PreTrainedModel, start: int) -> None:
        super().__init__(model)
        choose_attention(model, _IMPLEMENTATION)
        choose_experts(model, _IMPLEMENTATION)
        self._layers = set(layers_of(model))
        self.paths = {module: path for path, module in model.named_modules()}
        self.before, self.after = Stage(), Stage()
        self.layers: dict[str, Stage] = {}
        self.attentions: list[Json] = []
        self.experts: list[tuple[nn.Module, int]] = []
        """Each call of experts, with how many a token goes to."""
        self.limits: dict[int, str] = {}
        """Lengths beyond which the model is more than ferl computes, each with its cause."""
        self.reads_last_position = False
        self._stage = self.before
        self._running: list[nn.Module] = [model]
        self.token_scales, factor = token_scales(self.head)
        self._hollow = Hollow(model, self._observe)
        self.tied = {names[0]: names for names in self._hollow.names.values()}
        """All the names of each weight, under the first."""
        tokens, positions = torch.arange(TOKENS) + 3, torch.arange(TOKENS) + start
        self.scale, self.soft_cap = scale_and_cap(
            lambda logits: self._pass(tokens, positions, logits), self.head.out_features
        )
        self.scale *= factor

    def _pass(self, tokens: Tensor, positions: Tensor, logits: Tensor) -> Tensor:
        """Runs the model with a head that gives `logits`, and returns what becomes of them."""
        self.head.forward = lambda hidden: logits[None]  # type: ignore[assignment]
        self._positions = address(positions)
        with self._watching():
            output = self.run(self.model, tokens, positions)
        finished: Tensor = output.logits[0].detach()
        return finished

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.paths:
                stack.enter_context(module.register_forward_pre_hook(self._enter))
                stack.enter_context(module.register_forward_hook(self._leave))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, _never))
            stack.enter_context(self._hollow)
            yield

    def _is_layer(self, module: nn.Module) -> bool:
        """Whether this is a layer, and not within another."""
        return [running for running in self._running if running in self._layers] == [module]

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._running.append(module)
        if self._is_layer(module):
            # What ran since the last layer turns out not to come after them all.
            merge(self.before, self.after)
            self.after = Stage()
            self._stage = self.layers.setdefault(self.paths[module], Stage())
            self._stage.runs += 1

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._is_layer(module):
            self._stage = self.after
        self._running.pop()

    def _save(self, tensor: Tensor) -> torch.UntypedStorage:
        """Keeps the memory, so that no later tensor has its address."""
        if address(tensor) not in self._hollow.names and _has_rows(tensor):
            self._stage.saved[address(tensor)] = tensor.untyped_storage().nbytes()
        return tensor.untyped_storage()

    def _observe(self, operation: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        module = self._running[-1]
        if operation is torch.ops.aten.convolution:
            raise Refusal(f"it mixes tokens outside attention: `{self.paths[module]}` convolves")
        addresses = list(map(address, inputs))
        for names in filter(None, map(self._hollow.names.get, addresses)):
            self._stage.weights[names[0]] = None
        for output in filter(_has_rows, outputs):
            self._stage.largest = max(self._stage.largest, output.untyped_storage().nbytes())
        if operation is torch.ops.aten._to_copy:
            pass_on_rule(inputs[0], outputs[0])
        if operation is torch.ops.aten.max and self._positions in addresses:
            self.reads_last_position |= getattr(module, "rope_type", None) != "default"
        counts = operation is torch.ops.aten.arange
        if counts and len(outputs[0]) == TOKENS and is_uncounted_attention(module):
            # Its effect may begin at a position that the check's short texts never reach.
            raise Refusal(f"`{self.paths[module]}` takes the rows of a pack for positions")

    def attention(self, call: AttentionCall) -> Tensor:
        (batch, heads, rows, width), (_, kv_heads, keys, value_width) = (
            call.query.shape,
            call.value.shape,
        )
        options = {name: value for name, value in call.options.items() if value is not None}
        place = f"its attention (`{self.paths[call.module]}`)"
        if unknown := sorted(options.keys() - _KNOWN_OPTIONS):
            what = _OTHER_OPTIONS.get(unknown[0], f"`{unknown[0]}`")
            raise Refusal(f"{place} takes {what}, which ferl's attention does not")
        if (batch, rows, keys) != (1, TOKENS, TOKENS):
            raise Refusal(f"{place} does not have one query and one key for each token")
        window, exact_for = reach_of(call.masks)
        if exact_for is not None:
            self.limits[exact_for] = "its attention works in chunks of that length"
        if (asked := options.get("sliding_window")) not in (None, window):
            self.limits[asked] = "transformers' attention functions disagree on its window"
        self.attentions.append(
            {
                "query_heads": heads,
                "kv_heads": kv_heads,
                "head_width": width,
                "value_width": value_width,
                "scale": float(options.get("scaling", width**-0.5)),
                "window": window,
                "soft_cap": options.get("softcap"),
            }
        )
        output = call.query.new_zeros(1, TOKENS, heads, value_width)
        inputs = (call.query, call.key, call.value, options.get("s_aux", output))
        # ferl's attention keeps a copy of its inputs, and its output.
        return output + sum(x.clone().square().sum() for x in inputs) + output.square()


def merge(stage: Stage, other: Stage) -> None:
    stage.weights |= other.weights
    stage.saved |= other.saved
    stage.largest = max(stage.largest, other.largest)


def _never(_: object) -> NoReturn:
    raise AssertionError("a trace has no backward pass")


def _has_rows(tensor: Tensor) -> bool:
    return tensor.numel() % TOKENS == 0


def _experts_function(experts: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Sends every token through the first expert, as many times as it has routes."""
    top_k = ids.shape[-1]
    vars(experts)["_network"].experts.append((experts, top_k))

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)[0]
        y: Tensor = x @ (weight if experts.is_transposed else weight.T)
        return y + getattr(experts, f"{name}_bias")[0] if experts.has_bias else y

    rows = hidden.repeat_interleave(top_k, 0)
    if experts.has_gate:
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, ids.new_zeros(len(rows)))
    return (rows.view(len(hidden), top_k, -1) * weights[..., None]).sum(1).to(hidden.dtype)


AttentionInterface.register(_IMPLEMENTATION, attention_function)
AttentionMaskInterface.register(_IMPLEMENTATION, traced_mask)
ExpertsInterface.register(_IMPLEMENTATION, _experts_function)
