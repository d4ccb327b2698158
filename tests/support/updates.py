"""Comparisons of a run on several workers with the same run on one."""

import pytest
import torch
from safetensors.torch import load_file

from support.runs import Run, read_tensors

# With no clipping, AdamW's first moments are a fixed sum of the raw gradients.
UNCLIPPED = ["actor.optim.clip_grad=1e9", "critic.optim.clip_grad=1e9"]
TWO_STEPS = ["trainer.total_training_steps=2", "trainer.save_freq=1"]
# The first step's rate is then 0, so all its gradients are taken at the same weights in any layout.
WARM_UP = ["actor.optim.lr_warmup_steps=1", "critic.optim.lr_warmup_steps=1"]


def resume_first_step(run: Run) -> list[str]:
    return ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.checkpoint(1)}"]


def flat(tensors: dict[str, torch.Tensor], suffix: str = "") -> torch.Tensor:
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.endswith(suffix)])


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    assert expected.norm() > 0
    return ((actual - expected).double().norm() / expected.double().norm()).item()


def assert_same_tokens(run: Run, alone: Run, step: int) -> None:
    actual, expected = ([it["response_ids"] for it in r.samples(step)] for r in (run, alone))
    assert actual == expected
    assert len(set(map(len, expected))) > 1


def assert_same_update(run: Run, alone: Run, start, role: str = "actor", step=None) -> None:
    """The gradients up to `step`, and the change from the weights in `start` to the last ones."""

    def gradient(run: Run) -> torch.Tensor:
        return flat(load_file(run.checkpoint(step) / role / "optimizer.safetensors"), ".exp_avg")

    def change(run: Run) -> torch.Tensor:
        [folder] = [path for path in (run.checkpoint() / role).iterdir() if path.is_dir()]
        return flat(read_tensors(folder)) - flat(read_tensors(start))

    gradients, changes = (distance(of(run), of(alone)) for of in (gradient, change))
    print(f"{role}: gradients differ by {gradients:.1e}, and weight changes by {changes:.1e}")
    assert gradients < 1e-5
    assert changes < 0.01


def assert_same_metrics(run: Run, alone: Run, step: int) -> None:
    def results(run: Run) -> dict[str, float]:
        figures = run.metrics[step].items()
        # While the reference equals the actor, DPO's accuracy is the sign of a rounding error.
        others = ("perf/", "timing", "actor/rewards_accuracies")
        return {name: it for name, it in figures if not name.startswith(others)}

    assert results(run) == pytest.approx(results(alone), rel=1e-4, abs=1e-5)
