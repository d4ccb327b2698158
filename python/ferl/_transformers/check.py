"""The start-up check: a shrunken random copy of a model, in ferl and in transformers alone.

transformers saves the copy. A worker loads it, samples through the paged cache, and scores and
trains on the packed samples. transformers then does the same, one sequence at a time.
"""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from ferl import _native
from ferl._errors import FerlError

from .building import Json, offline
from .description import describe
from .mixing import refuse_mixing
from .refusals import Refusal, failing, naming
from .shrinking import Sizes, shrunken_model
from .verdicts import Verdict, remembered
from .xlm import whole_text

if TYPE_CHECKING:
    from .._media.layouts import Layout

SIZES = Sizes()
_LONGEST_RESPONSE = 13
"""Of those that the worker samples."""

_LOG_PROB_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-3
"""Of a weight's gradient, by norm."""

_SEEDS = (0, 1)
"""Rounding may tip a tie between two experts. Unlike a fault, it does not do so for both seeds."""


class Prompt(NamedTuple):
    ids: list[int]
    inputs: Mapping[str, Tensor] = {}
    """What else the processor gives transformers."""


class Trial(NamedTuple):
    prompts: list[Prompt]
    images: Sequence[tuple["Layout", bytes]] = ()
    """Each with its tower's inputs. They take the prompts' placeholders in order."""
    unsampled: Sequence[int] = ()


def check(config_json: str) -> None:
    """Refuses a model that `describe` accepts, if ferl's results would not be transformers'."""
    fields, constants = json.loads(config_json), json.loads(describe(config_json))["constants"]
    with naming(fields.get("model_type")), offline():
        if cause := remembered(constants, lambda: _verdict(fields)):
            raise Refusal(cause)


def _verdict(fields: Json) -> Verdict:
    def small_model(seed: int) -> PreTrainedModel:
        refuse_mixing(model := shrunken_model(fields, SIZES, seed))
        return model

    return compare(small_model, _text_trial)


def compare(
    small_model: Callable[[int], PreTrainedModel],
    trial_for: Callable[[PreTrainedModel, Path], Trial],
) -> Verdict:
    """`small_model` takes a seed, and `trial_for` takes that model and its saved folder."""
    difference = None
    for seed in _SEEDS:
        model = small_model(seed)
        with tempfile.TemporaryDirectory(prefix="ferl-check-") as scratch:
            folder = Path(scratch, "model")
            with failing("transformers cannot save a small copy of it"):
                model.generation_config = type(model.generation_config)()
                model.save_pretrained(folder)
            difference = _difference(model, folder, trial_for(model, folder))
        if difference is None:
            return None
    return f"on a small random copy, {difference}"


def _difference(model: PreTrainedModel, folder: Path, trial: Trial) -> Verdict:
    trained = folder.with_name("trained")
    responses = _try_in_ferl(folder, trained, trial)

    tokens, expected = sum(len(response["tokens"]) for response in responses), []
    with torch.enable_grad(), failing("transformers cannot train a small copy of it"):
        for response in responses:
            log_probs = _log_probs(model, trial.prompts[response["prompt"]], response["tokens"])
            torch.autograd.backward(-log_probs.sum() / tokens)
            expected += log_probs.tolist()
    for column, what in (("packed", "learner's"), ("paged", "sampler's")):
        # JSON has no NaN, so the worker gives a null for one.
        found = [torch.nan if value is None else value for r in responses for value in r[column]]
        error = float((torch.tensor(found) - torch.tensor(expected)).abs().max())
        if not error <= _LOG_PROB_TOLERANCE:
            return f"the {what} log-probs differ from transformers' by {error:.2g}"
    return _compare_gradients(model, load_file(trained / "optimizer.safetensors"))


def _try_in_ferl(folder: Path, trained: Path, trial: Trial) -> Any:
    prompts = [prompt.ids for prompt in trial.prompts]
    try:
        return json.loads(_native.trial(folder, trained, prompts, trial.images, trial.unsampled))
    except FerlError as error:
        raise Refusal(f"ferl fails on a small copy of it: {error.problems[0].cause}") from error


def _text_trial(model: PreTrainedModel, folder: Path) -> Trial:
    spec = json.loads(describe((folder / "config.json").read_text()))["spec"]
    if any((mixer["Attention"]["window"] or 0) > 2 * SIZES.window for mixer in spec["mixers"]):
        raise Refusal("ferl cannot shorten its window, and so cannot check it")
    limit = spec["position_limit"]
    longest = limit and max(limit["positions"] - _LONGEST_RESPONSE, 1)
    config = model.config.get_text_config()
    # A model may treat some ids apart: that of padding, and those that shrinking puts last.
    special = [getattr(config, "pad_token_id", None) or 0, -1, -2, -3, -4]
    text = [token % config.vocab_size for token in [7, *special, *range(9, 9 + 37 * 58, 37)]]
    # Two prompts branch within a KV block, and the third shares nothing.
    prompts = (text[:37], text[:19] + text[40:47], text[50:53])
    return Trial([Prompt(ids[:longest]) for ids in prompts])


def _log_probs(model: PreTrainedModel, prompt: Prompt, response: list[int]) -> Tensor:
    inputs = dict(prompt.inputs)
    for name, tensor in inputs.items():
        if name.endswith("token_type_ids"):  # Text is of type 0.
            inputs[name] = torch.nn.functional.pad(tensor, (0, len(response)))
    logits = model(**inputs, **whole_text(model, torch.tensor(prompt.ids + response))).logits[0]
    log_probs: Tensor = logits[len(prompt.ids) - 1 : -1].log_softmax(-1)
    return log_probs[range(len(response)), response]


def _compare_gradients(model: PreTrainedModel, moments: dict[str, Tensor]) -> Verdict:
    """`moments` has ferl's gradients, in the forms in which the weights were stored."""
    named = model.named_parameters(remove_duplicate=False)
    gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in named}
    stored = revert_weight_conversion(model, gradients)
    whole = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
    # Tied weights share one gradient, which ferl has under any one of their names.
    matched = set()
    for name, expected in stored.items():
        if (found := moments.get(f"{name}.exp_avg")) is not None:
            # Some gradients, such as that of the keys' bias, are nothing but rounding.
            error = (found - expected).norm() / (expected.norm() + 1e-3 * whole)
            if not error <= _GRADIENT_TOLERANCE:
                return f"the gradient of `{name}` differs from transformers' by {error:.1%}"
            matched.add(expected.data_ptr())
    for name, expected in stored.items():
        if expected.data_ptr() not in matched and expected.any():
            return f"`{name}` gets a gradient in transformers and none in ferl"
    return None
