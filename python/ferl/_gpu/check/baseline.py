"""The stage `baseline`: a GRPO step in transformers and torch alone, all in bf16."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from . import limits, oracle
from .sizes import Size
from .stages import Result
from .workload import Workload

# Sequences in one forward and backward pass.
MICRO_BATCH = 8


def baseline(size: Size, folder: Path) -> Iterator[Result]:
    """The second of two steps, so that no shape is new to torch's kernels."""
    if skipped := limits.lack_of_memory(size):
        yield skipped
        return
    model = oracle.load(size.step.write_model(folder, size.device), torch.bfloat16, size.device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    for name in ("first step", "step"):
        start = time.perf_counter()
        ids = _generate(model, size.step)
        sampling = time.perf_counter() - start
        _update(model, optimiser, ids, size.step)
        whole = time.perf_counter() - start
        yield Result(
            name,
            f"{whole:.1f} s: sampling {sampling:.1f} s, update {whole - sampling:.1f} s",
            {"seconds": whole, "sampling_seconds": sampling, "update_seconds": whole - sampling},
        )


def _generate(model: Any, workload: Workload) -> Tensor:
    prompts = torch.tensor(workload.prompt_ids(), device=model.device)
    # cuDNN would make a plan for every length.
    with sdpa_kernel(oracle.WITHOUT_CUDNN):
        ids: Tensor = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            num_return_sequences=workload.samples,
            max_new_tokens=workload.response_tokens,
            min_new_tokens=workload.response_tokens,
            pad_token_id=0,
        )
    return ids


def _update(model: Any, optimiser: torch.optim.Optimizer, ids: Tensor, workload: Workload) -> None:
    """Learns from random advantages, and returns once the device has finished."""
    length = workload.response_tokens
    weights = torch.randn(len(ids), 1, 1, device=ids.device) / (len(ids) * length)
    for start in range(0, len(ids), MICRO_BATCH):
        rows, weight = ids[start : start + MICRO_BATCH], weights[start : start + MICRO_BATCH]
        logits = model(rows[:, :-1], logits_to_keep=length, use_cache=False).logits
        log_probs = logits.float().log_softmax(2).gather(2, rows[:, -length:, None])
        torch.autograd.backward(-(weight * log_probs).sum())
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    norm.item()
