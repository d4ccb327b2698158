"""A random model with a batch of random prompts, and ferl's runs on them."""

import json
import random
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..._api import train
from .shape import Shape

Metrics = dict[str, float]
Row = dict[str, Any]


def any_score(response: str) -> float:
    """It differs within every group, so no sequence is skipped."""
    return zlib.crc32(response.encode()) / 2**32


def words(ids: Iterable[int]) -> str:
    return " ".join(f"t{token}" for token in ids)


def run_settings(folder: Path, device: str, steps: int) -> dict[str, Any]:
    """What RL and SFT share. The model is in `folder`, and the run goes into `folder`/run."""
    return {
        "model.path": str(folder),
        "trainer.device": device,
        "trainer.n_gpus_per_node": 1,
        "trainer.logger": [],
        "trainer.total_epochs": steps,
        "trainer.save_last": False,
        "trainer.default_local_dir": str(folder / "run"),
    }


def read_metrics(folder: Path) -> list[Metrics]:
    """Those of each step of the run in `folder`."""
    steps: dict[int, Metrics] = {}
    for line in map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines()):
        steps.setdefault(line["step"], {}).update(line["data"])
    return list(steps.values())


@dataclass(frozen=True)
class Workload:
    shape: Shape
    # The length of each prompt of a step.
    prompt_tokens: tuple[int, ...]
    samples: int
    response_tokens: int
    # If set, responses end by chance, after this many tokens on average.
    mean_response_tokens: int | None = None

    @property
    def _stop_tokens(self) -> int:
        mean = self.mean_response_tokens
        return self.shape.vocabulary // mean if mean else 1

    @property
    def longest_prompt(self) -> int:
        return max(self.prompt_tokens)

    def __str__(self) -> str:
        prompts = f"{len(self.prompt_tokens)} prompts of up to {self.longest_prompt} tokens"
        model = f"{self.shape.layers} layers of width {self.shape.hidden}"
        return f"{prompts} x {self.samples} samples x up to {self.response_tokens} tokens, {model}"

    def write_model(self, folder: Path, device: str) -> Path:
        return self.shape.write(folder, device, self._stop_tokens)

    def prompt_ids(self) -> list[list[int]]:
        choose, ids = random.Random(0).choices, range(self._stop_tokens, self.shape.vocabulary)
        return [choose(ids, k=length) for length in self.prompt_tokens]

    def rows(self, folder: Path) -> list[Row]:
        """Each row's ground truth is its index. Any files that it names are written to `folder`."""
        return [
            {"prompt": words(ids), "reward_model": {"ground_truth": str(index)}}
            for index, ids in enumerate(self.prompt_ids())
        ]

    def tower_inputs(self, folder: Path) -> list[dict[str, torch.Tensor]]:
        """What transformers' processor for the model in `folder` makes of each row's images."""
        return [{} for _ in self.prompt_tokens]

    def train(
        self,
        folder: Path,
        device: str,
        steps: int,
        keys: Mapping[str, Any] = {},
        reward: Callable[[str], float] = any_score,
    ) -> list[Metrics]:
        """GRPO in bf16, unless `keys` say otherwise, on the model that was written to `folder`."""
        rows = self.rows(folder)
        settings = run_settings(folder, device, steps) | {
            "data.train_batch_size": len(rows),
            "data.max_prompt_length": self.longest_prompt,
            "data.max_response_length": self.response_tokens,
            "data.seed": 0,
            "rollout.n": self.samples,
            "rollout.ignore_eos": self.mean_response_tokens is None,
            "rollout.dtype": "bfloat16",
            "algorithm.adv_estimator": "grpo",
            "trainer.val_before_train": False,
        }
        # ferl plans for a card that it has to itself.
        torch.cuda.empty_cache()
        train(
            {**settings, **keys},
            train_data=rows,
            reward=lambda solution_str, **_: reward(solution_str),
        )
        return read_metrics(folder)

    def update_operations(self) -> int:
        """Floating-point operations of one forward and backward pass, each prompt counted once."""
        shape, response, total = self.shape, self.response_tokens - 1, 0
        query, _, width = shape.heads
        for prompt in self.prompt_tokens:
            # A prompt needs almost nothing of the last layer.
            rows = (shape.layers - 1) * prompt + shape.layers * self.samples * response
            pairs = prompt * (prompt + 1) // 2
            pairs += self.samples * response * (2 * prompt + response + 1) // 2
            total += rows * shape.layer_parameters + shape.layers * pairs * 2 * query * width
            total += self.samples * self.response_tokens * shape.head_parameters
        return 6 * total
