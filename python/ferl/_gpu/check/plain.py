"""GRPO in transformers and torch alone: the oracle, and the baseline for speed."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

from .workload import Workload

# Sequences in one forward and backward pass.
MICRO_BATCH = 8


def load(folder: Path, dtype: torch.dtype, device: str) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="sdpa"
    )
    return model.to(device)


def log_probs(model: Any, ids: Tensor, response_tokens: int) -> Tensor:
    """Of the last tokens of each row of `ids`."""
    logits = model(ids[:, :-1], logits_to_keep=response_tokens, use_cache=False).logits
    chosen: Tensor = logits.float().log_softmax(2).gather(2, ids[:, -response_tokens:, None])
    return chosen.squeeze(2)


def backward(model: Any, ids: Tensor, scores: Tensor, workload: Workload) -> None:
    """Adds the gradient of the on-policy loss, a mean over tokens. Groups are consecutive rows."""
    groups = scores.view(-1, workload.samples)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    weights = advantages.view(-1, 1) / (len(ids) * workload.response_tokens)
    for start in range(0, len(ids), MICRO_BATCH):
        rows = slice(start, start + MICRO_BATCH)
        loss = -(weights[rows] * log_probs(model, ids[rows], workload.response_tokens)).sum()
        torch.autograd.backward(loss)


def step(model: Any, optimiser: torch.optim.Optimizer, workload: Workload) -> None:
    """Samples, and learns from random scores. It returns once the device has finished."""
    prompts = torch.tensor(workload.prompt_ids(), device=model.device)
    # cuDNN, torch's first choice on Hopper, would make a plan for every length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        ids = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            num_return_sequences=workload.samples,
            max_new_tokens=workload.response_tokens,
            min_new_tokens=workload.response_tokens,
            pad_token_id=0,
        )
    backward(model, ids, torch.rand(len(ids), device=ids.device), workload)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    norm.item()
