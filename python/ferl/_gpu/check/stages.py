"""The stages of the check. Each is given a size and a scratch folder."""

import json
import math
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ... import _native
from . import Outcome, plain
from .workload import Size

# Dense bf16 operations a second, as NVIDIA gives them for the SXM boards.
PEAKS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}
# In nats a token. Beyond it, a run warns that its sampler and its learner disagree.
MOST_GAP = 0.01


def kernels(size: Size, _: Path) -> Outcome:
    outcome = Outcome(True, ["Errors are shares of the largest value."])
    for is_bf16, heads in size.kernel_shapes:
        gpu = 0 if size.device == "cuda" else None
        verdicts = json.loads(_native.check_kernels(gpu, is_bf16, heads))
        dtype = "bf16" if is_bf16 else "f32"
        outcome.lines.append("{}, {} and {} heads of width {}".format(dtype, *heads))
        for name, verdict in verdicts.items():
            failed = isinstance(verdict, str)
            outcome.lines.append(
                f"  {name:24}" + (f"FAILED: {verdict}" if failed else f"{verdict:.0e}")
            )
            outcome.passed &= not failed
    return outcome


def _any_score(response: str) -> float:
    """It differs within every group, so no sequence is skipped."""
    return zlib.crc32(response.encode()) / 2**32


def parity(size: Size, folder: Path) -> Outcome:
    """One step in bf16, done again by transformers in f32 from the same tokens."""
    folder, workload, rate = folder / "parity", size.small, 1e-3
    workload.write_model(folder, size.device)
    kept = [f"trainer.rollout_data_dir={json.dumps(str(folder))}", "trainer.save_last=true"]
    [metrics] = workload.train(folder, size.device, 1, _any_score, f"actor.optim.lr={rate}", *kept)
    samples = [json.loads(line) for line in (folder / "1.jsonl").read_text().splitlines()]
    actor = folder / "run" / "global_step_1" / "actor"
    moments = load_file(actor / "optimizer.safetensors")
    trained = load_file(actor / "huggingface" / "model.safetensors")

    model = plain.load(folder, torch.float32, "cpu")
    weights = dict(model.named_parameters())
    ids = torch.tensor([sample["prompt_ids"] + sample["response_ids"] for sample in samples])
    with torch.no_grad():
        expected = plain.log_probs(model, ids, workload.response_tokens)
    gaps = expected - torch.tensor([sample["log_probs"] for sample in samples])
    plain.backward(model, ids, torch.tensor([sample["score"] for sample in samples]), workload)
    norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).item()
    start, gradient = _joined(weights.values()), _joined(w.grad for w in weights.values())
    torch.optim.AdamW(weights.values(), lr=rate, weight_decay=0.01).step()
    # After one step, Adam's first moment is a tenth of the clipped gradient.
    own_gradient = 10 * _joined(moments[f"{name}.exp_avg"] for name in weights)
    change, own_change = (
        _joined(weights.values()) - start,
        _joined(map(trained.get, weights)) - start,
    )

    errors = [
        ("the largest error of a sampled log-prob", gaps.abs().max().item(), 0.15),
        ("the gradient norm's relative error", abs(metrics["actor/grad_norm"] / norm - 1), 0.03),
        ("the gradient's relative error", _relative_error(own_gradient, gradient), 0.05),
        # Adam's first step is the gradient's sign, which rounding flips where it is near zero.
        ("the relative error of the weights' change", _relative_error(own_change, change), 0.3),
    ]
    lines = [f"{name}: {error:.2g} (at most {most})" for name, error, most in errors]
    return Outcome(all(error <= most for _, error, most in errors), lines)


def _joined(tensors: Iterable[Tensor | None]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors if tensor is not None])


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def learning(size: Size, folder: Path) -> Outcome:
    """The model is rewarded for even tokens, which are half of what it writes at first."""

    def even_share(response: str) -> float:
        return sum(word[-1] in "02468" for word in response.split()) / size.small.response_tokens

    folder, steps = folder / "learning", size.learning_steps
    size.small.write_model(folder, size.device)
    metrics = size.small.train(folder, size.device, steps, even_share, "actor.optim.lr=3e-3")
    first, last = (step["critic/score/mean"] for step in (metrics[0], metrics[-1]))
    line = f"the mean score went from {first:.2f} to {last:.2f} in {steps} steps (at least 0.75)"
    return Outcome(last >= 0.75, [line])


def _too_small(size: Size) -> Outcome | None:
    if size.device == "cuda" and torch.cuda.mem_get_info()[1] < size.least_memory:
        return Outcome(True, [f"skipped: it needs a GPU of {size.least_memory / 1e9:.0f} GB"])
    return None


def _large_model(size: Size, folder: Path) -> Path:
    folder /= "large"
    if not (folder / "tokenizer_config.json").exists():
        size.large.write_model(folder, size.device)
    return folder


def speed(size: Size, folder: Path) -> Outcome:
    """The second of two steps."""
    if skipped := _too_small(size):
        return skipped
    large = size.large
    metrics = large.train(_large_model(size, folder), size.device, 2, _any_score)[-1]
    step, sampling, update = (metrics[f"timing_s/{n}"] for n in ("step", "gen", "update_actor"))
    rate = large.update_operations() / update
    lines = [
        f"{large.prompts} prompts of {large.prompt_tokens} tokens x {large.samples} samples x "
        f"{large.response_tokens} tokens, {large.layers} layers of width {large.hidden}",
        f"{step:.1f} s: sampling {sampling:.1f} s, update {update:.1f} s",
        f"the update ran at {rate / 1e12:.0f} TFLOP/s",
    ]
    if size.device == "cuda" and (peak := PEAKS.get(torch.cuda.get_device_name())):
        lines.append(f"that is {rate / peak:.0%} of the bf16 peak; the aim is 40%")
    gap = metrics["rollout_corr/k3_kl"]
    lines.append(f"the KL divergence between sampler and learner: {gap:.0e} (at most {MOST_GAP})")
    return Outcome(gap <= MOST_GAP and 0 < metrics["actor/grad_norm"] < math.inf, lines, step)


def baseline(size: Size, folder: Path) -> Outcome:
    """The second of two steps, so that no shape is new to torch's kernels."""
    if skipped := _too_small(size):
        return skipped
    model = plain.load(_large_model(size, folder), torch.bfloat16, size.device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    plain.step(model, optimiser, size.large)
    start = time.perf_counter()
    plain.step(model, optimiser, size.large)
    seconds = time.perf_counter() - start
    return Outcome(True, [f"{seconds:.1f} s, in bf16 with generate, SDPA and fused AdamW"], seconds)
