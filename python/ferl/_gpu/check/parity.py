"""The stages `families`, `methods`, `vision` and `staleness`: bf16 against transformers in f32.

transformers also does the step in bf16, and its own error sets the tolerance.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..._doctor import packages
from . import oracle
from .oracle import Tensors
from .profile import OWN_TRACE, read_trace
from .sizes import Size
from .stages import Result, guarded
from .workload import Metrics, Workload

# Two right programs in bf16 have errors of about one size, and either may be the larger.
MOST_RATIO = 2.0
# AdamW is in f32, where a small step on a weight near 1 is rounded by a thousandth.
MOST_ADAMW_ERROR = 0.01
LEARNING_RATE, BETAS = 1e-4, (0.9, 0.999)
TOWER = "model.visual."

PPO = {"algorithm.adv_estimator": "gae"}
KL_LOSS = {"actor.use_kl_loss": True, "actor.kl_loss_coef": 0.5}
OFFLOADS = {
    "actor.fsdp_config.optimizer_offload": True,
    "critic.fsdp.optimizer_offload": True,
    "ref.fsdp_config.param_offload": True,
}
# The KV pool then has the fewest blocks that it may.
SMALLEST_POOL = {
    "rollout.gpu_memory_utilization": 1e-9,
    "trainer.profile": True,
}
ASYNCHRONOUS = {
    "trainer.v1.trainer_mode": "colocate_async",
    "trainer.v1.colocate_async.num_warmup_batches": 2,
    "actor.fsdp_config.optimizer_offload": True,
    # An update then changes log-probs by far more than bf16 does.
    "actor.optim.lr": 1e-3,
}
ASYNCHRONOUS_STEPS = 4


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    keys: Mapping[str, Any] = field(default_factory=dict)
    # The step at which each start of the run ends. The last step is the one compared.
    ends: tuple[int, ...] = (1,)


def families(size: Size, folder: Path) -> Iterator[Result]:
    return _compare_all([Case(w.shape.family, w) for w in size.families], size.device, folder)


def methods(size: Size, folder: Path) -> Iterator[Result]:
    """A value head and an adapter start at zero, so their second step is compared."""
    cases = [
        Case("preemption", size.preempted, SMALLEST_POOL),
        Case("PPO", size.methods, PPO, (2,)),
        Case("LoRA", size.methods, {"model.lora_rank": 8}, (2,)),
        Case("offloading", size.methods, PPO | KL_LOSS | OFFLOADS, (2,)),
        Case("resume", size.methods, KL_LOSS, (1, 2)),
    ]
    return _compare_all(cases, size.device, folder)


def vision(size: Size, folder: Path) -> Iterator[Result]:
    if lack := next((found for found in packages.vision() if found.level != "ok"), None):
        yield Result("skipped", f"it needs ferl[vision] ({lack.topic}: {lack.text})")
        return
    yield from _compare_all([Case(w.shape.family, w) for w in size.vision], size.device, folder)


def staleness(size: Size, folder: Path) -> Iterator[Result]:
    """The sampler has few slots and a queue, so each step ends in the middle of responses."""
    keys = ASYNCHRONOUS | {"rollout.max_num_seqs": 2 * size.methods.samples}
    _train(Case("staleness", size.methods, keys, (ASYNCHRONOUS_STEPS,)), size.device, folder)
    steps = range(1, ASYNCHRONOUS_STEPS + 1)
    samples: list[oracle.Sample] = [
        it | {"tower_inputs": {}} for step in steps for it in _rollouts(folder, step)
    ]
    count = sum(len(set(sample["weight_versions"])) > 1 for sample in samples)
    text = f"{count} of {len(samples)} span an update"
    yield Result("responses", text, {"count": count}, count > 0)
    saved = [folder / "run" / f"global_step_{step}" / "actor" / "huggingface" for step in steps]
    exact, rounded = (
        oracle.versioned_log_probs(samples, [folder, *saved[:-1]], dtype, size.device)
        for dtype in (torch.float32, torch.bfloat16)
    )
    yield _compare_log_probs("by version", samples, exact, rounded)


def _compare_all(cases: list[Case], device: str, folder: Path) -> Iterator[Result]:
    for case in cases:
        yield from guarded(case.name, _compare(case, device, folder / case.name))
        shutil.rmtree(folder / case.name, ignore_errors=True)


def _compare(case: Case, device: str, folder: Path) -> Iterator[Result]:
    metrics = _train(case, device, folder)
    if case.keys is SMALLEST_POOL:
        count = sum(event.name == "preemption" for event in read_trace(folder / OWN_TRACE))
        yield Result(case.name, f"it happened {count} times", {"count": count}, count > 0)
    before, after = (folder / "run" / f"global_step_{case.ends[-1] - back}" for back in (1, 0))
    step = _recorded_step(case, folder, before)
    exact_log_probs, exact = oracle.redo(step, torch.float32, device)
    rounded_log_probs, rounded = oracle.redo(step, torch.bfloat16, device)
    yield _compare_log_probs(case.name, step.samples, exact_log_probs, rounded_log_probs)
    for role in exact:
        name = f"{case.name}, {role}'s"
        clipped = _clipped_gradient(before / role, after / role, device)
        scale = max(metrics[f"{role}/grad_norm"] + 1e-6, 1)
        gradient = oracle.stack_experts({key: scale * part for key, part in clipped.items()})
        tower = {key: part for key, part in exact[role].items() if key.startswith(TOWER)}
        for what, error, expected in [
            ("gradient", _error, exact[role]),
            *([("tower's gradient", _error, tower)] if tower else []),
            ("worst tensor", _worst_error, exact[role]),
        ]:
            ours, theirs = error(gradient, expected), error(rounded[role], expected)
            yield _within_bf16(f"{name} {what}", ours, theirs)
        if before.exists():
            ours = _adamw_error(before / role, after / role, clipped, case.ends[-1], device)
            text = f"off by {ours:.1e} of the change (at most {MOST_ADAMW_ERROR})"
            yield Result(f"{name} AdamW step", text, {"error": ours}, ours <= MOST_ADAMW_ERROR)


def _compare_log_probs(
    name: str, samples: list[oracle.Sample], exact: Tensor, rounded: Tensor
) -> Result:
    sampled = torch.tensor([x for sample in samples for x in sample["log_probs"]]).to(exact.device)
    ours, theirs = (float((values - exact).abs().max()) for values in (sampled, rounded))
    return _within_bf16(f"{name}, worst of {len(sampled)} log-probs", ours, theirs)


def _rollouts(folder: Path, step: int) -> list[oracle.Sample]:
    return [*map(json.loads, (folder / "rollouts" / f"{step}.jsonl").read_text().splitlines())]


def _train(case: Case, device: str, folder: Path) -> Metrics:
    keys = {
        "actor.optim.lr": LEARNING_RATE,
        "trainer.save_freq": 1,
        "trainer.rollout_data_dir": str(folder / "rollouts"),
        **case.keys,
    }
    if PPO.items() <= case.keys.items():
        keys |= {"critic.model.path": str(folder), "critic.optim.lr": LEARNING_RATE}
    case.workload.write_model(folder, device)
    return [case.workload.train(folder, device, end, keys) for end in case.ends][-1][-1]


def _recorded_step(case: Case, folder: Path, checkpoint: Path) -> oracle.Step:
    """`checkpoint` is that of the step before, which a first step lacks."""

    def saved(part: str) -> Path | None:
        return checkpoint / part if (checkpoint / part).exists() else None

    samples = _rollouts(folder, case.ends[-1])
    inputs = case.workload.tower_inputs(folder)
    kl_coef = case.keys.get("actor.kl_loss_coef", 0.0)
    return oracle.Step(
        samples=[it | {"tower_inputs": inputs[int(it["gts"])]} for it in samples],
        actor=saved("actor/huggingface") or folder,
        adapter=saved("actor/lora_adapter"),
        critic=saved("critic/huggingface"),
        reference=folder if kl_coef else None,
        kl_coef=kl_coef,
    )


def _within_bf16(name: str, ours: float, theirs: float) -> Result:
    text = f"off by {ours:.2g}, and transformers in bf16 by {theirs:.2g}"
    return Result(name, text, {"error": ours, "bf16_error": theirs}, ours <= MOST_RATIO * theirs)


def _error(actual: Tensors, expected: Tensors) -> float:
    """Relative, by the norm of all tensors together."""
    gaps = torch.stack([(actual[name] - part).norm() for name, part in expected.items()])
    return float(gaps.norm() / torch.stack([part.norm() for part in expected.values()]).norm())


def _worst_error(actual: Tensors, expected: Tensors) -> float:
    """A small tensor's error is lost in that of the whole. One number may be near 0 by chance."""
    errors = [_error(actual, {name: part}) for name, part in expected.items() if part.numel() > 1]
    return float(torch.tensor(errors).max())


def _moments(role: Path, suffix: str, device: str) -> Tensors:
    stored = (it for file in role.glob("optimizer*.safetensors") for it in load_file(file).items())
    return {name.removesuffix(suffix): x.to(device) for name, x in stored if name.endswith(suffix)}


def _clipped_gradient(before: Path, after: Path, device: str) -> Tensors:
    """What AdamW's first moment took in between a role's two checkpoints."""
    old = _moments(before, ".exp_avg", device) if before.exists() else {}
    return {
        name: (moment - BETAS[0] * old.get(name, 0)) / (1 - BETAS[0])
        for name, moment in _moments(after, ".exp_avg", device).items()
    }


def _adamw_error(before: Path, after: Path, gradient: Tensors, step: int, device: str) -> float:
    """Of the weights' change, against torch's AdamW from the same state and gradient."""
    start, end = (
        oracle.read_weights(next(path for path in role.iterdir() if path.is_dir()), device)
        for role in (before, after)
    )
    weights: dict[str, Tensor] = {name: start[name].clone() for name in gradient}
    optimiser = torch.optim.AdamW(weights.values(), LEARNING_RATE, BETAS, weight_decay=0.01)
    moments = {key: _moments(before, f".{key}", device) for key in ("exp_avg", "exp_avg_sq")}
    for name, weight in weights.items():
        weight.grad = gradient[name]
        state = {key: tensors[name] for key, tensors in moments.items()}
        optimiser.state[weight] = state | {"step": torch.tensor(step - 1.0)}
    optimiser.step()
    ours, theirs = ({name: new[name] - start[name] for name in weights} for new in (end, weights))
    return _error(ours, theirs)
