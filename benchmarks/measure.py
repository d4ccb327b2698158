"""The command that gives a tool a workload, and the figures from what it leaves."""

import json
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pictures
from turns import Job, run, run_in_turns
from workloads import LEARNING_RATE, Workload

HERE = Path(__file__).resolve().parent
STARTS = 3

Figures = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    name: str
    workload: Workload
    steps: int
    # It holds the prompts, and takes the tools' output.
    folder: Path

    @property
    def data(self) -> Path:
        return self.folder / ("prompts.parquet" if self.workload.pictures else "prompts.jsonl")

    def write_prompts(self, prompts: list[str]) -> None:
        if self.workload.pictures:
            pictures.write(self.data, prompts, self.workload.pictures)
            return
        with self.data.open("w") as file:
            for prompt in prompts:
                messages = [{"role": "user", "content": prompt}]
                print(json.dumps({"prompt": messages, "data_source": "bench"}), file=file)

    def ferl(self, program: str, overrides: list[str], name: str = "ferl") -> Job:
        output = self.folder / name
        command = [*self.ferl_command(program, output), *overrides, "trainer.profile=true"]
        return Job(command, output, self.workload.tools["ferl"].turn_seconds)

    def first_token(self, program: str, overrides: list[str]) -> Figures:
        """From the command to the end of the sampler's first pass."""
        seconds = []
        for attempt in range(STARTS):
            job, start = self.ferl(program, overrides, f"start{attempt}"), time.time()
            run_in_turns([job])
            (passes,) = spans(job.output, "sampler's pass")
            seconds.append(passes[0][1] - start)
        return {"first_token": statistics.median(seconds)}

    def choose_micro_batch(self) -> int:
        output = self.folder / "choice"
        run([*self.trl_script, "choose"], output)
        return int(output.with_suffix(".out").read_text().split()[-1])

    def trl(self, micro_batch: int) -> Job:
        output = self.folder / "trl"
        arguments = map(str, ["train", self.data, output, micro_batch, self.steps])
        return Job([*self.trl_script, *arguments], output, self.workload.tools["trl"].turn_seconds)

    @property
    def trl_script(self) -> list[str]:
        return [sys.executable, str(HERE / "trl_grpo.py"), self.name, self.workload.model]

    def ferl_command(self, program: str, output: Path) -> list[str]:
        workload = self.workload
        settings = {
            "model.path": workload.model,
            "data.train_files": self.data,
            "data.shuffle": False,
            "data.train_batch_size": workload.prompts,
            "data.max_prompt_length": 1024,
            "data.max_response_length": workload.response_tokens,
            "rollout.n": workload.samples,
            "rollout.ignore_eos": not workload.is_natural,
            "rollout.dtype": workload.dtype,
            "algorithm.adv_estimator": "grpo",
            "actor.ppo_mini_batch_size": workload.prompts,
            "actor.optim.lr": LEARNING_RATE,
            "custom_reward_function.path": HERE / "workloads.py",
            "trainer.device": "cpu",
            "trainer.logger": "[console]",
            "trainer.val_before_train": False,
            "trainer.save_last": False,
            "trainer.total_training_steps": self.steps,
            "trainer.default_local_dir": output,
        }
        if workload.kl_coefficient:
            settings |= {"actor.use_kl_loss": True, "actor.kl_loss_coef": workload.kl_coefficient}
        overrides = (f"{key}={value}" for key, value in settings.items())
        return [program, "train", *overrides, *workload.settings]

    def figures(self, job: Job) -> Figures:
        """Of a job that has ended: medians over the steps after the first, if there are any."""
        lines = (job.output / "metrics.jsonl").read_text().splitlines()
        logged = [json.loads(line)["data"] for line in lines]
        shortest = min(step["response_length/min"] for step in logged)
        if not self.workload.is_natural and shortest != self.workload.response_tokens:
            tool = job.output.name
            sys.exit(f"error: {tool} ended a response early, so it did less than was asked")
        steps, phases = [], spans(job.output, "step", "gen")
        if any(len(phase) < len(logged) for phase in phases):
            sys.exit("error: the profile filled up before the last step\n  hint: lower --steps")
        for metrics, step, sampling in zip(logged, *phases, strict=True):
            figures = {
                "step": job.own_seconds(*step),
                "sampling": job.own_seconds(*sampling),
                "tokens": metrics["response_length/mean"],
            }
            if "perf/mfu" in metrics:
                # ferl's own clock went on through the others' turns.
                figures["mfu"] = metrics["perf/mfu"] * (step[1] - step[0]) / figures["step"]
            steps.append(figures)
        timed = steps[1:] or steps
        medians = {name: statistics.median(step[name] for step in timed) for name in timed[0]}
        return medians | {"peak_gb": job.peak_bytes / 1e9, "each_step": steps}


def spans(output: Path, *names: str) -> list[list[tuple[float, float]]]:
    """For each name, the start and end of its slices in a run's profile, by the wall clock."""
    files = output.glob("profile/*/*.json")
    events = [event for file in files for event in json.loads(file.read_text())]
    return [
        sorted((e["ts"] / 1e6, (e["ts"] + e["dur"]) / 1e6) for e in events if e["name"] == name)
        for name in names
    ]
