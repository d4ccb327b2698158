"""A finished command, and the files that it left."""

import contextlib
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.data import read_lines

FERL = Path(sys.executable).with_name("ferl")
REWARDS = Path(__file__).with_name("rewards.py")

# What turns the tests' default run, GRPO, into each other method.
PPO = ["algorithm.adv_estimator=gae", "critic.optim.lr=1e-3"]
LORA = ["model.lora_rank=4", "model.lora_alpha=8"]
KL_LOSS = ["actor.use_kl_loss=true", "actor.kl_loss_coef=0.5"]
SPIN = ["--recipe", "spin", "rollout.n=2", "actor.optim.lr_warmup_steps=0"]
DAPO = ["--recipe", "dapo", "actor.optim.lr_warmup_steps=0"]


def steps(count: int) -> str:
    return f"trainer.total_training_steps={count}"


@dataclass
class Output:
    out: str
    err: str


@dataclass
class Run(Output):
    folder: Path

    @property
    def metrics(self) -> dict[int, dict[str, float]]:
        steps = {}
        for line in read_lines(self.folder / "metrics.jsonl"):
            steps.setdefault(line["step"], {}).update(line["data"])
        return steps

    @property
    def latest(self) -> int:
        return int((self.folder / "latest_checkpointed_iteration.txt").read_text())

    def series(self, name: str) -> list[float]:
        return [data[name] for data in self.metrics.values() if name in data]

    def saved_steps(self) -> list[int]:
        roles = self.folder.glob("global_step_*/actor")
        return sorted(int(role.parent.name.removeprefix("global_step_")) for role in roles)

    def samples(self, step: int = 1) -> list[dict]:
        return read_lines(self.folder / "rollouts" / f"{step}.jsonl")

    def validation(self, step: int = 0) -> list[dict]:
        return read_lines(self.folder / "validation" / f"{step}.jsonl")

    def checkpoint(self, step: int | None = None) -> Path:
        return self.folder / f"global_step_{step or self.latest}"

    def model(self, step: int | None = None, role: str = "actor") -> Path:
        return self.checkpoint(step) / role / "huggingface"

    def adapter(self, step: int | None = None) -> Path:
        return self.checkpoint(step) / "actor" / "lora_adapter"


@contextlib.contextmanager
def started(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([FERL, *arguments], **options) as child:
        try:
            yield child
        finally:
            child.kill()


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    assert tensors, f"no weights in {folder}"
    return tensors


def assert_same_weights(one: Run, other: Run) -> None:
    """The last checkpoints hold the same models and adapters, bit for bit."""

    def weights(run: Run) -> dict:
        folders = [
            *run.checkpoint().glob("*/huggingface"),
            *run.checkpoint().glob("*/lora_adapter"),
        ]
        return {str(folder.relative_to(run.folder)): read_tensors(folder) for folder in folders}

    assert weights(one)
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def snapshot(folder: Path) -> dict[Path, bytes | None]:
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def tokens(run: Run, step=1) -> list[list[int]]:
    return [sample["response_ids"] for sample in run.samples(step)]


def gradient_error(run: Run, other: Run, role="actor") -> float:
    """After one step, the first moments are the gradients, scaled."""
    ours, theirs = (
        torch.cat([m.flatten() for name, m in sorted(moments.items()) if name.endswith("exp_avg")])
        for moments in (
            load_file(r.checkpoint() / role / "optimizer.safetensors") for r in (run, other)
        )
    )
    return float((ours - theirs).norm() / theirs.norm())
