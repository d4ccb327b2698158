"""Runs one GRPO workload in several layouts of one-thread CPU workers: speed and memory of each."""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from compare import cpu_field, prepare
from measure import Trial
from turns import run
from workloads import WORKLOADS

# ferl's metrics are in GiB, and its summary in GB.
GB_IN_GIB = 2**30 / 1e9


@dataclass(frozen=True)
class Layout:
    data: int
    tensor: int

    @classmethod
    def parse(cls, text: str) -> "Layout":
        if not (found := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
            raise argparse.ArgumentTypeError(f"{text} is not DATAxTENSOR, such as 2x1")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.data}x{self.tensor}"

    @property
    def workers(self) -> int:
        return self.data * self.tensor


@dataclass(frozen=True)
class Result:
    step_seconds: float
    sampling_seconds: float
    optimiser_gb: float
    estimate_gb: float
    peak_gb: float


def measure(layout: Layout, trial: Trial, args) -> Result:
    folder = trial.folder / str(layout)
    command = [
        *trial.ferl_command(args.ferl, folder),
        *args.set,
        f"trainer.n_workers_per_node={layout.workers}",
        f"rollout.tensor_model_parallel_size={layout.tensor}",
        "trainer.num_threads=1",
        "ray_kwargs.ray_init.address=local",
    ]
    run([*command, "--dry-run"], folder)
    plan = "".join(folder.with_suffix(suffix).read_text() for suffix in [".out", ".err"])
    if adapted := re.search(r"adapted +(rollout.tensor_model_parallel_size=.*)", plan):
        sys.exit(f"error: {trial.workload.model} does not allow {layout}. {adapted[1]}")
    [(estimate, unit)] = re.findall(r"up to about ([\d.]+) ([MG])B", plan)
    run(command, folder)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    steps = [line["data"] for line in lines if line["step"] > 1]
    return Result(
        step_seconds=statistics.median(step["timing_s/step"] for step in steps),
        sampling_seconds=statistics.median(step["timing_s/gen"] for step in steps),
        optimiser_gb=steps[-1]["perf/actor_optimizer_gb"] * GB_IN_GIB,
        estimate_gb=float(estimate) / (1000 if unit == "M" else 1),
        peak_gb=steps[-1]["perf/worker_cpu_memory_used_gb"] * GB_IN_GIB,
    )


def describe(layout: Layout, result: Result, alone: Result | None, cores: int) -> list[str]:
    # Workers that share a core say nothing about speed.
    speed = ["-"] * 3
    if layout.workers <= cores:
        speed[:2] = f"{result.step_seconds:.1f}", f"{result.sampling_seconds:.1f}"
        if alone:
            speed[2] = f"{alone.step_seconds / result.step_seconds:.2f}x"
    memory = [f"{gb:.2f}" for gb in (result.optimiser_gb, result.peak_gb, result.estimate_gb)]
    return [str(layout), *speed, *memory, f"{result.estimate_gb / result.peak_gb - 1:+.0%}"]


def show(cells: list[str]) -> None:
    print("".join(f"{cell:>14}" for cell in cells), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    usual = [Layout(1, 1), Layout(2, 1), Layout(4, 1)]
    add("--layouts", nargs="+", type=Layout.parse, default=usual, metavar="DATAxTENSOR")
    repeated = [name for name, workload in WORKLOADS.items() if workload.most_steps != 1]
    add("--workload", choices=repeated, default="short")
    add("--model", help="a model to use instead of the workload's")
    add("--steps", type=int, default=3, help="steps to run; the first is not timed (default: 3)")
    add("--ferl", default=str(Path(sys.executable).with_name("ferl")), help="the ferl command")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more settings for ferl")
    parser.set_defaults(questions=None)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be 2 or more, since the first step is not timed")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(prefix="ferl-bench-") as folder:
        trial, results = prepare(args.workload, Path(folder), args), {}
        print(f"{trial.workload}; {cores} cores of {cpu_field('model name')}")
        print(f"Medians of steps 2 to {trial.steps}. Memory is in GB, of the largest worker.")
        show(["layout", "s a step", "sampling", "speed", "optimiser", "peak", "estimate", "off by"])
        for layout in dict.fromkeys(args.layouts):
            results[layout] = measure(layout, trial, args)
            show(describe(layout, results[layout], results.get(Layout(1, 1)), cores))


if __name__ == "__main__":
    main()
