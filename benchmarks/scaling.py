"""Runs one GRPO workload in several layouts of one-thread CPU workers: speed and memory of each."""

import argparse
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import footprints
from compare import cpu_field, prepare
from layouts import Layout, optimiser_gb, peak_gb, show
from measure import Trial
from workloads import WORKLOADS


@dataclass(frozen=True)
class Result:
    step_seconds: float
    sampling_seconds: float
    optimiser_gb: float
    estimate_gb: float
    peak_gb: float


def measure(layout: Layout, trial: Trial, args) -> Result:
    folder = trial.folder / layout.name
    estimate, (_, *steps) = layout.run([*trial.ferl_command(args.ferl, folder), *args.set], folder)
    return Result(
        step_seconds=statistics.median(step["timing_s/step"] for step in steps),
        sampling_seconds=statistics.median(step["timing_s/gen"] for step in steps),
        optimiser_gb=optimiser_gb(steps[-1]),
        estimate_gb=estimate,
        peak_gb=peak_gb(steps[-1]),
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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layouts", nargs="+", type=Layout.parse, metavar="DATAxTENSOR[,KIND=N]")
    add("--memory", action="store_true", help="measure memory alone, on a workload of its own")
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
    usual = footprints.LAYOUTS if args.memory else ["1x1", "2x1", "4x1"]
    args.layouts = list(dict.fromkeys(args.layouts or map(Layout.parse, usual)))
    return args


def report(folder: Path, args) -> None:
    cores = len(os.sched_getaffinity(0))
    trial, results = prepare(args.workload, folder, args), {}
    print(f"{trial.workload}; {cores} cores of {cpu_field('model name')}")
    print(f"Medians of steps 2 to {trial.steps}. Memory is in GB, of the largest worker.")
    show("layout", "s a step", "sampling", "speed", "optimiser", "peak", "estimate", "off by")
    for layout in args.layouts:
        results[layout] = measure(layout, trial, args)
        show(*describe(layout, results[layout], results.get(Layout(1, 1)), cores))


def main() -> None:
    args = parse_arguments()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
    with tempfile.TemporaryDirectory(prefix="ferl-bench-") as folder:
        if not args.memory:
            report(Path(folder), args)
        elif not footprints.report(args.layouts, Path(folder), args):
            sys.exit("error: an estimate is under its peak, or more than 15% over it")


if __name__ == "__main__":
    main()
