"""Runs a transformers model up to its head, on rows that see each other only through `attend`."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, activations

from .alibi import slopes_of, with_alibi
from .building import IMPLEMENTATION, choose_attention
from .interception import Scores, intercept_attention
from .positions import count_positions_in, uncounted_id
from .refusals import Refusal
from .xlm import take_over_mask, whole_text

Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From a mixer's index, queries [T, H, d], keys [T, G, d], values [T, G, dv] and any sinks [H],
to the output [T, H, dv].
"""

_WITH_BLANK_MASKS = "ferl_blank_masks"
"""Code that attends by hand expects a mask, although what it does with one is not computed."""


class AttentionCall(NamedTuple):
    """What a module asks of its attention function. Tensors are [1, heads, T, width]."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    masks: list[Tensor] | None
    """None for a call that is known to be plainly causal."""
    options: dict[str, Any]


class _ReachedHead(BaseException):
    """Ends a forward pass with the head's input."""


class Network:
    """A model from `build`, in which a pack of T tokens is one sequence of T rows."""

    attend: Attend
    positions: Tensor

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.head = head_of(model)
        self.uncounted_id = uncounted_id(model)
        self.slopes = slopes_of(model)
        self._is_plainly_causal = take_over_mask(model)
        self.calls = 0
        """The index of the next attention call. Set it before running a layer again."""
        this = weakref.proxy(self)
        for module in model.modules():
            # An activation may be one object that all models of the process share.
            if type(module).__module__ != activations.__name__:
                vars(module)["_network"] = this
        count_positions_in(model, lambda: this.positions)
        if intercept_attention(model, lambda *arguments: this._intercepted(*arguments)):
            choose_attention(model, _WITH_BLANK_MASKS)

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, for_logits: bool = True
    ) -> Tensor:
        """The input [T, D] of the head that gives logits, or else of a scalar head."""
        self.attend = attend
        if not for_logits:
            body = self.model.base_model
            body = self.model.get_decoder() if body is self.model else body
            hidden: Tensor = self.run(body, tokens, positions)[0]
            return hidden[0]
        with self.head.register_forward_pre_hook(_stop):
            try:
                self.run(self.model, tokens, positions)
            except _ReachedHead as reached:
                head_input: Tensor = reached.args[0]
                return head_input[0]
        raise Refusal("it does not compute its logits with its output embeddings")

    def run(self, module: nn.Module, tokens: Tensor, positions: Tensor) -> Any:
        self.calls, self.positions = 0, positions
        pad = self.uncounted_id
        ids = positions if pad is None else self._count_without(pad, tokens, positions)
        return module(**whole_text(self.model, tokens), position_ids=ids.unsqueeze(-2))

    def attention(self, call: AttentionCall) -> Tensor:
        """[1, T, H, dv]"""
        self.calls += 1
        query, key, value = (x[0].transpose(0, 1) for x in (call.query, call.key, call.value))
        return self.attend(self.calls - 1, query, key, value, call.options.get("s_aux"))[None]

    def _count_without(self, pad: int, tokens: Tensor, positions: Tensor) -> Tensor:
        """Position ids that pass over `pad`. Uniform attention gives its share of the text."""
        is_pad = tokens == pad
        value = is_pad.to(self.head.weight.dtype)[None, None, :, None].expand(-1, -1, -1, 16)
        zeros = torch.zeros_like(value)
        share = self.attention(AttentionCall(self.model, zeros, zeros, value, None, {}))[0, :, 0, 0]
        pads = (share.float() * (positions + 1)).round().long()
        return torch.where(is_pad, pad, pad + 1 + positions - pads)

    def _intercepted(self, module: nn.Module, scores: Scores, value: Tensor) -> Tensor:
        query, key = scores.query.to(value.dtype), scores.key.to(value.dtype)
        if self.slopes is not None:
            self.slopes = self.slopes.to(value.device)
            query, key = with_alibi(query, key, self.slopes / scores.scale, self.positions)
        options = {"scaling": scores.scale}
        masks = None if self._is_plainly_causal else scores.terms
        return self.attention(AttentionCall(module, query, key, value, masks, options))


def head_of(model: PreTrainedModel) -> nn.Linear:
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        raise Refusal("its head is not one linear layer")
    return head


def attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    masks = [] if attention_mask is None else [attention_mask]
    call = AttentionCall(module, query, key, value, masks, options)
    return vars(module)["_network"].attention(call), None


def _blank_mask(q_length: int, kv_length: int, device: torch.device, **_: Any) -> Tensor:
    return torch.zeros((), device=device).expand(1, 1, q_length, kv_length)


def _stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> NoReturn:
    raise _ReachedHead(inputs[0])


# With no mask function under this name, transformers builds no masks.
AttentionInterface.register(IMPLEMENTATION, attention_function)
AttentionInterface.register(_WITH_BLANK_MASKS, attention_function)
AttentionMaskInterface.register(_WITH_BLANK_MASKS, _blank_mask)
