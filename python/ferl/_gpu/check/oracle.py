"""A step's log-probs and gradients, redone in transformers from ferl's rollout file."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForTokenClassification,
)

# torch's first choice on Hopper is cuDNN.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
EXPERT = re.compile(r"(.*\.experts)\.\d+\.down_proj\.weight")

Sample = dict[str, Any]
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    """The folders of the weights that a step began with, and what it sampled."""

    # Lines of the rollout file, each with the `tower_inputs` of its row.
    samples: list[Sample]
    actor: Path
    adapter: Path | None = None
    critic: Path | None = None
    reference: Path | None = None
    kl_coef: float = 0.0


def load(folder: Path, dtype: torch.dtype, device: str, kind: Any = AutoModelForCausalLM) -> Any:
    return kind.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa").to(device).eval()


def read_weights(folder: Path, device: str) -> Tensors:
    """A model's or an adapter's, under the names that they have in the optimiser's file."""
    files = [load_file(file, device) for file in folder.glob("*.safetensors")]
    return {name.removeprefix("base_model.model."): file[name] for file in files for name in file}


def stack_experts(stored: Tensors) -> Tensors:
    """A file has three tensors for each expert, and transformers two for all of a layer's."""
    tensors = dict(stored)
    for prefix, count in Counter(m[1] for name in stored if (m := EXPERT.fullmatch(name))).items():
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{n}.{part}_proj.weight") for n in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return tensors


def redo(step: Step, dtype: torch.dtype, device: str) -> tuple[Tensor, dict[str, Tensors]]:
    """The log-probs of all responses end to end, and the gradients of each role that learns."""
    with sdpa_kernel(WITHOUT_CUDNN):
        gradients = {}
        if step.critic:
            critic = load(step.critic, dtype, device, AutoModelForTokenClassification)
            advantages, gradients["critic"] = _redo_critic(critic, step.samples)
        else:
            advantages = _grpo_advantages(step.samples, device)
        sees = any(sample["tower_inputs"] for sample in step.samples)
        kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        actor = load(step.actor, dtype, device, kind)
        trained = _adapt(actor, step.adapter) if step.adapter else dict(actor.named_parameters())
        reference = step.reference and load(step.reference, dtype, device).requires_grad_(False)
        gradient, every = _Gradient(trained, step.samples), []
        for sample, advantage in zip(step.samples, advantages, strict=True):
            log_probs = _log_probs(actor, sample)
            # With one update a step, the policy is the one that sampled, and nothing is clipped.
            losses = -advantage * log_probs
            if reference:
                gap = _log_probs(reference, sample) - log_probs
                losses = losses + step.kl_coef * (gap.exp() - gap - 1).clamp(-10, 10)
            gradient.add(losses)
            every.append(log_probs.detach())
    return torch.cat(every), gradients | {"actor": gradient.sums}


@torch.no_grad()
def versioned_log_probs(
    samples: list[Sample], actors: list[Path], dtype: torch.dtype, device: str
) -> Tensor:
    """The log-probs of all responses end to end, each from the actor of its token's version."""
    by_version = []
    with sdpa_kernel(WITHOUT_CUDNN):
        for folder in actors:
            actor = load(folder, dtype, device)
            by_version.append(torch.cat([_log_probs(actor, sample) for sample in samples]))
    versions = [version for sample in samples for version in sample["weight_versions"]]
    return torch.stack(by_version).gather(0, torch.tensor([versions], device=device))[0]


class _Gradient:
    """Of a mean over all tokens. It is summed in f32, so that only the passes round to bf16."""

    def __init__(self, weights: Tensors, samples: list[Sample]) -> None:
        self._weights = list(weights.values())
        self._tokens = sum(len(sample["response_ids"]) for sample in samples)
        self.sums = {name: torch.zeros_like(w, dtype=torch.float32) for name, w in weights.items()}

    def add(self, losses: Tensor) -> None:
        # A row of text leaves a tower out.
        parts = torch.autograd.grad(
            losses.sum() / self._tokens, self._weights, materialize_grads=True
        )
        for total, part in zip(self.sums.values(), parts, strict=True):
            total += part


def _outputs(model: Any, sample: Sample, **options: int) -> Tensor:
    """[response tokens, outputs], each from the position before its token."""
    ids = torch.tensor([sample["prompt_ids"] + sample["response_ids"][:-1]], device=model.device)
    inputs = {name: tensor.to(ids.device) for name, tensor in sample["tower_inputs"].items()}
    if inputs:
        inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    else:
        # Given a mask, transformers repeats the shared heads. Otherwise no fused kernel takes them
        # in f32, and the scores of one layer would fill 8 GB on the longest prompt.
        size = (1, 1, ids.numel(), ids.numel())
        inputs["attention_mask"] = torch.ones(size, dtype=torch.bool, device=ids.device).tril()
    logits: Tensor = model(ids, **inputs, use_cache=False, **options).logits
    return logits[0, -len(sample["response_ids"]) :].float()


def _log_probs(model: Any, sample: Sample) -> Tensor:
    response = torch.tensor(sample["response_ids"], device=model.device)
    logits = _outputs(model, sample, logits_to_keep=len(response))
    return logits.log_softmax(1).gather(1, response[:, None])[:, 0]


def _grpo_advantages(samples: list[Sample], device: str) -> list[Tensor]:
    advantages: list[Tensor] = []
    for _, group in groupby(samples, key=lambda sample: sample["uid"]):
        scores = torch.tensor([sample["score"] for sample in group], device=device)
        advantages.extend((scores - scores.mean()) / (scores.std() + 1e-6))
    return advantages


def _redo_critic(critic: Any, samples: list[Sample]) -> tuple[list[Tensor], Tensors]:
    """GAE's whitened advantages, and the gradient. With gamma = lambda = 1, returns are scores."""
    gradient, gains = _Gradient(dict(critic.named_parameters()), samples), []
    for sample in samples:
        gain = sample["score"] - _outputs(critic, sample)[:, 0]
        gradient.add(0.5 * gain**2)
        gains.append(gain.detach())
    every = torch.cat(gains)
    return [(gain - every.mean()) / (every.var() + 1e-8).sqrt() for gain in gains], gradient.sums


def _adapt(model: Any, adapter: Path) -> Tensors:
    """Applies a LoRA adapter as PEFT does, which need not be installed. Returns its weights."""
    config = json.loads((adapter / "adapter_config.json").read_text())
    stored = read_weights(adapter, str(model.device))
    weights = {name: weight.to(model.dtype).requires_grad_() for name, weight in stored.items()}

    def add_update(layer: str, _: Any, inputs: Iterable[Tensor], output: Tensor) -> Tensor:
        [x], a, b = inputs, weights[f"{layer}.lora_A.weight"], weights[f"{layer}.lora_B.weight"]
        return output + x @ a.T @ b.T * float(config["lora_alpha"] / config["r"])

    for layer in {name.partition(".lora_")[0] for name in weights}:
        model.get_submodule(layer).register_forward_hook(functools.partial(add_update, layer))
    return weights
