"""A layout of one-thread CPU workers, and what a run in it plans and logs."""

import argparse
import json
import re
import sys
from dataclasses import dataclass, fields
from pathlib import Path

from turns import run

# ferl's metrics are in GiB, and its summary in GB.
GB_IN_GIB = 2**30 / 1e9
SIZE = r"[1-9]\d*"


@dataclass(frozen=True)
class Layout:
    data: int
    tensor: int
    context: int = 1
    expert: int = 1
    shards: int = 1
    # The sampler's tensor split, if it is not the learner's.
    sampler: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Layout":
        kinds = "|".join(field.name for field in fields(cls)[2:])
        if not (found := re.fullmatch(rf"({SIZE})x({SIZE})((?:,(?:{kinds})={SIZE})*)", text)):
            raise argparse.ArgumentTypeError(
                f"{text} is not DATAxTENSOR with any of ,{{{kinds}}}=N, such as 2x1,shards=2"
            )
        others = {kind: int(size) for kind, size in re.findall(r"(\w+)=(\d+)", found[3])}
        return cls(int(found[1]), int(found[2]), **others)

    def __str__(self) -> str:
        sizes = ((field, getattr(self, field.name)) for field in fields(self)[2:])
        others = (f",{field.name}={size}" for field, size in sizes if size != field.default)
        return f"{self.data}x{self.tensor}{''.join(others)}"

    @property
    def name(self) -> str:
        """For its folder, whose path is the value of an override and so must have no comma."""
        return str(self).replace(",", "-").replace("=", "")

    @property
    def workers(self) -> int:
        return self.data * self.context * self.tensor

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "actor.tensor_model_parallel_size": self.tensor,
            "actor.ulysses_sequence_parallel_size": self.context,
            "actor.expert_model_parallel_size": self.expert,
            "actor.fsdp_config.fsdp_size": self.shards,
            "rollout.tensor_model_parallel_size": self.sampler or self.tensor,
        }

    def run(self, command: list[str], folder: Path) -> tuple[float, list[dict[str, float]]]:
        """Runs `ferl train` into `folder`. Returns its estimate in GB, and each step's metrics."""
        command = [
            *command,
            *(f"{key}={size}" for key, size in self.sizes.items()),
            f"trainer.n_workers_per_node={self.workers}",
            "trainer.num_threads=1",
            "ray_kwargs.ray_init.address=local",
        ]
        run(command, folder)
        plan = "".join(folder.with_suffix(suffix).read_text() for suffix in [".out", ".err"])
        if adapted := re.search(rf"adapted +((?:{'|'.join(self.sizes)})=.*)", plan):
            sys.exit(f"error: the model does not allow {self}. {adapted[1]}")
        [(estimate, unit)] = re.findall(r"up to about ([\d.]+) ([MG])B", plan)
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        steps = [line["data"] for line in lines if line["step"] > 0]
        return float(estimate) / (1000 if unit == "M" else 1), steps


def peak_gb(step: dict[str, float]) -> float:
    """The most that any worker has had resident, up to the end of this step."""
    return step["perf/worker_cpu_memory_used_gb"] * GB_IN_GIB


def optimiser_gb(step: dict[str, float]) -> float:
    return step["perf/actor_optimizer_gb"] * GB_IN_GIB


def show(layout: str, *cells: str) -> None:
    print(f"{layout:<24}" + "".join(f"{cell:>13}" for cell in cells), flush=True)
