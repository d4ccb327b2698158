"""Times full-parameter GRPO on the CPU with ferl and with TRL, and sets ferl beside its goals."""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import psutil
import random_models
from goals import GOALS
from measure import Figures, Trial
from transformers import AutoProcessor, AutoTokenizer
from turns import Job, run_in_turns
from workloads import WORKLOADS, random_prompts, word_problems

TOOLS = ["ferl", "trl"]
FORMATS = {
    "first_token": "{:.1f} s to the first token",
    "step": "{:.1f} s a step",
    "sampling": "{:.1f} s of it sampling",
    "peak_gb": "{:.1f} GB",
    "tokens": "{:.0f} tokens a response",
    "mfu": "{:.0%} of the peak",
    "micro_batch": "{} sequences a pass",
}


class Results:
    """A file of measurements, rewritten after each. It keeps earlier runs' if they compare."""

    def __init__(self, path: Path, conditions: dict):
        self.path, self.conditions, self.measurements = path, conditions, {}
        self.run = datetime.now().isoformat(timespec="seconds")
        if path.exists():
            earlier = json.loads(path.read_text())
            if earlier["conditions"] != conditions:
                sys.exit(
                    f"error: {path} was measured with {earlier['conditions']}\n"
                    "  hint: delete it, or name another file with --results"
                )
            self.measurements = earlier["measurements"]

    def add(self, key: str, figures: Figures) -> None:
        self.measurements[key] = figures | {"run": self.run}
        content = {"conditions": self.conditions, "measurements": self.measurements}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(content, indent=2))
        partial.replace(self.path)


def prepare(name: str, folder: Path, args) -> Trial:
    workload = replace(WORKLOADS[name], model=args.model or WORKLOADS[name].model)
    if workload.model in random_models.CONFIGS:
        random_models.write(workload.model, folder / workload.model)
        workload = replace(workload, model=str(folder / workload.model))
    trial = Trial(name, workload, min(args.steps, workload.most_steps or args.steps), folder)
    count = workload.prompts * trial.steps
    if workload.is_natural:
        trial.write_prompts(word_problems(count, args.questions))
    else:
        tokenizer = AutoTokenizer.from_pretrained(workload.model)
        if workload.pictures:
            tokenizer.chat_template = AutoProcessor.from_pretrained(workload.model).chat_template
        trial.write_prompts(random_prompts(count, workload.prompt_tokens, tokenizer))
    return trial


# A trial, and the tool that takes it.
Entry = tuple[Trial, str]


def measure(entries: dict[str, Entry], results: Results, args) -> None:
    """The entries take turns, and each is saved as it ends."""
    jobs, settings = {}, {key: {} for key in entries}
    for key, (trial, tool) in entries.items():
        if trial.name == "startup":
            results.add(key, trial.first_token(args.ferl, args.set))
        elif tool == "ferl":
            jobs[key] = trial.ferl(args.ferl, args.set)
        else:
            settings[key]["micro_batch"] = args.trl_micro_batch or trial.choose_micro_batch()
            jobs[key] = trial.trl(settings[key]["micro_batch"])

    def save(job: Job) -> None:
        (key,) = (key for key in jobs if jobs[key] is job)
        trial, _ = entries[key]
        others = [other for other in jobs if other != key]
        results.add(key, trial.figures(job) | settings[key] | {"took_turns_with": others})

    run_in_turns(list(jobs.values()), save)


def can_take_turns(entries: dict[str, Entry], args) -> bool:
    if args.no_turns or len(entries) < 2:
        return False
    needed_gb = sum(trial.workload.tools[tool].memory_gb for trial, tool in entries.values())
    if args.model:
        obstacle = "the memory that --model takes is not known"
    elif needed_gb * 1e9 > psutil.virtual_memory().available:
        obstacle = f"taking turns needs {needed_gb} GB of free memory"
    else:
        return True
    print(f"  One after the other, since {obstacle}.", flush=True)
    return False


def compare(names: list[str], results: Results, args) -> None:
    entries = {}
    print()
    with ExitStack() as folders:
        for name in names:
            folder = folders.enter_context(tempfile.TemporaryDirectory(prefix="ferl-bench-"))
            trial = prepare(name, Path(folder), args)
            print(f"{name}: {trial.workload}", flush=True)
            tools = (tool for tool in trial.workload.tools if tool in args.tools)
            entries |= {f"{name} {tool}": (trial, tool) for tool in tools}
        done = results.measurements if args.resume else {}
        wanted = {key: entry for key, entry in entries.items() if key not in done}
        for keys in [wanted] if can_take_turns(wanted, args) else [[key] for key in wanted]:
            measure({key: wanted[key] for key in keys}, results, args)
    for key in entries:
        figures = results.measurements[key]
        parts = (text.format(figures[f]) for f, text in FORMATS.items() if f in figures)
        print(f"  {key:<19}{', '.join(parts)}", flush=True)


def cpu_field(name: str) -> str:
    found = re.search(rf"^{name}\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: all that suit this CPU")
    add("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    add("--steps", type=int, default=4, help="steps to run; the first is not timed (default: 4)")
    add("--threads", type=int, default=2, help="cores that each tool may use (default: 2)")
    add("--results", type=Path, default=Path("target/bench.json"), help="default: %(default)s")
    add("--resume", action="store_true", help="skip what the results file already holds")
    add("--no-turns", action="store_true", help="run each tool to its end before the next")
    add("--questions", type=Path, help="GSM8K's JSON Lines, for `natural` (default: made-up ones)")
    add("--model", help="a model to use in every workload")
    add("--trl-micro-batch", type=int, choices=[1, 2, 4, 8, 16], help="default: found by trial")
    add("--ferl", default="ferl", help="the ferl command")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more settings for ferl")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be 2 or more, since the first step is not timed")
    if args.threads < 1:
        parser.error("--threads must be 1 or more")
    if args.questions and not args.questions.is_file():
        parser.error(f"--questions: {args.questions} is not a file")
    has_bf16 = "avx512_bf16" in cpu_field("flags").split()
    args.workloads = args.workloads or [name for name in WORKLOADS if name != "bf16" or has_bf16]
    return args


def main() -> None:
    args = parse_arguments()
    cores = sorted(os.sched_getaffinity(0))[: args.threads]
    os.sched_setaffinity(0, cores)
    os.environ.update(OMP_NUM_THREADS=str(len(cores)), HF_HUB_DISABLE_TELEMETRY="1")
    cpu = cpu_field("model name") or platform.machine()
    conditions = {
        "machine": f"{len(cores)} threads of {cpu}, family {cpu_field('cpu family')}",
        "versions": f"torch {version('torch')}, TRL {version('trl')}",
        "timing": f"medians of steps 2 to {args.steps}",
        "changes": " ".join(filter(None, [args.model, *args.set])),
    }
    print("; ".join(filter(None, conditions.values())))
    results = Results(args.results, conditions)
    rounds = {}
    for name in dict.fromkeys(args.workloads):
        rounds.setdefault(WORKLOADS[name].beside or name, []).append(name)
    try:
        for names in rounds.values():
            compare(names, results, args)
    except KeyboardInterrupt:
        sys.exit(f"\nInterrupted. --resume goes on from what is in {args.results}.")
    finally:
        lines = (goal.line(results.measurements, results.run) for goal in GOALS)
        print("\nGoals", *lines, sep="\n")


if __name__ == "__main__":
    main()
