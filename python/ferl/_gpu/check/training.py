"""The stages `step` and `learner`. Neither times a first step, which compiles and allocates."""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from ..._api import sft
from . import limits
from .sizes import Size
from .stages import Result
from .workload import read_metrics, run_settings, words

# In nats a token. Beyond it, a run warns that its sampler and its learner disagree.
MOST_GAP = 0.01
# Tokens a second that prime-rl publishes for Qwen3-0.6B on one H100, in sequences of 16,384.
PRIME_RL = 11_900
LEARNER_SEQUENCES, LEARNER_STEPS = 4, 3


def step(size: Size, folder: Path) -> Iterator[Result]:
    if skipped := limits.lack_of_memory(size):
        yield skipped
        return
    workload = size.step
    yield Result("workload", str(workload))
    metrics = workload.train(workload.write_model(folder, size.device), size.device, 2)[-1]
    whole, sampling, update = (metrics[f"timing_s/{n}"] for n in ("step", "gen", "update_actor"))
    yield Result(
        "step",
        f"{whole:.1f} s: sampling {sampling:.1f} s, update {update:.1f} s",
        {"seconds": whole, "sampling_seconds": sampling, "update_seconds": update},
    )
    text, figures = limits.utilisation(size, workload.update_operations() / update)
    yield Result("update", f"{text} (the aim on an H100 is an MFU of 40%)", figures)
    gap, norm = metrics["rollout_corr/k3_kl"], metrics["actor/grad_norm"]
    text = f"a KL divergence of {gap:.0e} (at most {MOST_GAP})"
    yield Result("sampler against learner", text, {"kl": gap}, gap <= MOST_GAP)
    yield _gradient_norm(norm)


def learner(size: Size, folder: Path) -> Iterator[Result]:
    """By `ferl sft`, which has RL's learner and need not sample the sequences first."""
    if skipped := limits.lack_of_memory(size):
        yield skipped
        return
    shape, length, choose = size.learner, size.learner_tokens, random.Random(0).choices

    def message(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": words(choose(range(1, shape.vocabulary), k=tokens))}

    # The template adds one token.
    rows = [
        {"messages": [message("user", 1), message("assistant", length - 2)]}
        for _ in range(LEARNER_SEQUENCES)
    ]
    settings = run_settings(shape.write(folder, size.device), size.device, LEARNER_STEPS)
    batch = {"data.train_batch_size": len(rows), "data.max_length": length}
    sft(settings | batch | {"engine.dtype": "bfloat16"}, train_data=rows)
    steps = read_metrics(folder)[1:]
    tokens, seconds = (mean(s[n] for s in steps) for n in ("train/global_tokens", "timing_s/step"))
    rate = tokens / seconds
    yield Result(
        f"sequences of {tokens / len(rows):,.0f} tokens",
        f"{rate:,.0f} tokens a second (the aim on an H100 is {2 * PRIME_RL:,}, twice prime-rl's)",
        {"tokens_per_second": rate, "sequence_tokens": tokens / len(rows)},
    )
    query, _, width = shape.heads
    multiply_adds = shape.layers * (shape.layer_parameters + length * query * width)
    yield Result(
        "update", *limits.utilisation(size, 6 * (multiply_adds + shape.head_parameters) * rate)
    )
    yield _gradient_norm(steps[-1]["train/grad_norm"])


def _gradient_norm(norm: float) -> Result:
    return Result("gradient norm", f"{norm:.3g}", {"norm": norm}, 0 < norm < math.inf)
