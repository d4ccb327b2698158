"""transformers' module for a config, with ferl's parameters, linear layers and attention in it."""

import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .adoption import adopt
from .building import build
from .capture import HostWatch
from .description import describe
from .embedding import adopt_embedding
from .mixer import attend
from .network import Network
from .parameters import Parameter, bind
from .passes import Pass
from .routers import adopt_router
from .visual import Visual, entering

if TYPE_CHECKING:
    from .._native import Operators

# The tokens [T], their positions [T] or [3, T], the rows whose hidden states are wanted, and
# any visual tokens.
Input = tuple[Tensor, Tensor, Tensor, Visual | None]


class Runtime:
    """The Python half of `ferl_model::TorchModule`."""

    def __init__(self, config: str, like: Tensor, for_logits: bool) -> None:
        """The module computes in the dtype and on the device of `like`."""
        model, description = build(json.loads(config), like.dtype), json.loads(describe(config))
        self._network, self._current, self._for_logits = Network(model), Pass(), for_logits
        parameters: dict[str, Parameter] = {}
        for bucket, modules in enumerate(description["tensors"]):
            for index, module in enumerate(modules):
                parameters |= adopt(model, self._current, (bucket, index), module)
        bind(model, parameters, like.device)
        self._embedding = model.get_input_embeddings()
        adopt_embedding(self._embedding, self._current)
        for bucket, path in enumerate(description["routers"]):
            if path is not None:
                adopt_router(model.get_submodule(path), self._current, bucket)
        self._layers = list(map(model.get_submodule, description["layers"]))
        for layer in self._layers:
            layer.forward = partial(self._run_layer, layer.forward)

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._current.recomputes and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        first_mixer = self._network.calls

        def run(*args: Any) -> Any:
            self._network.calls = first_mixer
            return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

    def _hidden_states(self, input: Input) -> Tensor:
        tokens, positions, outputs, visual = input
        mixer = partial(attend, self._current)
        with entering(visual, self._embedding, self._layers):
            hidden = self._network.hidden_states(tokens, positions, mixer, self._for_logits)
        return hidden.index_select(0, outputs)

    def forward(self, operators: "Operators", input: Input) -> Tensor:
        with self._current.running(operators, records=False):
            return self._hidden_states(input)

    def forward_with_tape(
        self, operators: "Operators", input: Input, recompute: bool
    ) -> tuple[Tensor, Callable[["Operators", Tensor], None]]:
        return self._current.recorded(operators, partial(self._hidden_states, input), recompute)

    def stays_on_device(self, operators: "Operators", input: Input) -> bool:
        # A module may set itself up in its first pass, which is never the one that is captured.
        self.forward(operators, input)
        with HostWatch() as watch:
            self.forward(operators, input)
        return not watch.has_seen_host
