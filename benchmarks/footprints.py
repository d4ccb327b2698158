"""What each layout keeps resident, beside the plan's estimate. `scaling.py --memory` runs this.

A run has two steps, with one group for each replica. The first has short prompts, so its peak is
that of the weights and their state. The second has long ones, and adds their activations.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import random_models
from layouts import Layout, optimiser_gb, peak_gb, show
from measure import Trial
from transformers import AutoTokenizer
from workloads import Workload, random_prompts

LAYOUTS = [
    "2x1",
    "1x2",
    "1x4",
    "1x2,sampler=1",
    "2x1,shards=2",
    "4x1,shards=4",
    "4x1,shards=2",
    "2x1,expert=2",
    "1x1,context=2",
    "1x1,context=4",
    "1x2,context=2,expert=2,shards=2",
]
# With a reference model. Its experts give it many weights for little arithmetic.
WORKLOAD = Workload(
    1, 1900, samples=8, response_tokens=16, model="random-narrow-moe", kl_coefficient=0.001
)
SHORT_PROMPT_TOKENS = 40


@dataclass(frozen=True)
class Footprint:
    """In GB, of the largest worker."""

    estimate: float
    optimiser: float
    after_short: float
    peak: float


def measure(layout: Layout, workload: Workload, folder: Path, args) -> Footprint:
    trial = Trial("memory", replace(workload, prompts=layout.data), 2, folder)
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    short, long = (
        random_prompts(layout.data, tokens, tokenizer)
        for tokens in (SHORT_PROMPT_TOKENS, workload.prompt_tokens)
    )
    trial.write_prompts(short + long)
    output = folder / f"{layout.name}-{workload.prompt_tokens}"
    # A prompt's last word may take it a few tokens past its length.
    limit = f"data.max_prompt_length={workload.prompt_tokens + 4}"
    estimate, steps = layout.run([*trial.ferl_command(args.ferl, output), limit, *args.set], output)
    return Footprint(estimate, optimiser_gb(steps[0]), *map(peak_gb, steps))


def written(model: str, folder: Path) -> str:
    if model not in random_models.CONFIGS:
        return model
    random_models.write(model, folder / model)
    return str(folder / model)


def report(layouts: list[Layout], folder: Path, args) -> bool:
    """Prints a row for each layout. Returns whether every estimate was honest."""
    workload = replace(WORKLOAD, model=written(args.model or WORKLOAD.model, folder))
    empty = replace(workload, model=written("random-empty", folder), prompt_tokens=50)
    idle = measure(Layout(2, 1), empty, folder, args).after_short
    print(f"For each replica, {workload}. In GB, of the largest worker.")
    print(f"A worker with next to no model takes {idle:.2f}, which `state` leaves out.")
    names = ["peak", "estimate", "over by", "optimiser", "state", "x workers", "activations"]
    show("layout", *names, "x context")
    is_honest = True
    for layout in layouts:
        found = measure(layout, workload, folder, args)
        state, activations = found.after_short - idle, found.peak - found.after_short
        parts = [found.optimiser, state, state * layout.workers]
        parts += [activations, activations * layout.context]
        over = found.estimate / found.peak - 1
        totals = f"{found.peak:.2f}", f"{found.estimate:.1f}", f"{over:+.0%}"
        show(str(layout), *totals, *(f"{gb:.2f}" for gb in parts))
        is_honest &= 0 <= over <= 0.15
    return is_honest
