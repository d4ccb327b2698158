"""Compares asynchronous with synchronous training, on episodes whose tool is slow now and then.

Both sides train on the same prompts, with turns of the same length and the same delays. Further
arguments are settings for the asynchronous side.

    .venv/bin/python benchmarks/asynchronous.py
"""

import argparse
import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from episodes import ferl
from measure import spans
from workloads import LEARNING_RATE, MODEL, WORDS

PROMPTS, SAMPLES, TURNS, TURN_TOKENS = 2, 4, 4, 16
BATCHES_AHEAD, MAX_STALENESS = 3, 4
ASYNCHRONOUS = [
    "trainer.v1.trainer_mode=colocate_async",
    f"trainer.v1.colocate_async.num_warmup_batches={BATCHES_AHEAD}",
    f"trainer.v1.sampler.max_off_policy_threshold={MAX_STALENESS + 1}",
]
BACKLOG = ["fully_async/monitor/active_tasks_size", "fully_async/monitor/queue/mq_queue_size"]
# An interaction answers every turn, so the model need not be taught to call it.
SANDBOX = """
import asyncio, random, zlib
from verl.interactions.base import BaseInteraction

MEDIAN_S, SIGMA, TIMEOUT_S = 1.0, 1.25, 30.0

class Sandbox(BaseInteraction):
    async def generate_response(self, instance_id, messages, **_):
        # ferl seeds `random` for each episode, from its prompt's place in the run and its sample.
        seconds = min(MEDIAN_S * random.lognormvariate(0, SIGMA), TIMEOUT_S) * self.config["scale"]
        await asyncio.sleep(seconds)
        return False, "Done.", seconds, {}

def compute_score(solution_str, extra_info, **_):
    # It varies within every group, so that no sample is skipped for its zero advantage.
    score = zlib.crc32(solution_str.encode()) / 2**32
    return {"score": score, "delay": sum(extra_info["turn_scores"])}
"""


@dataclass(frozen=True)
class Result:
    # The start and end of each step, by the wall clock.
    steps: list[tuple[float, float]]
    # Those that the model sampled and was trained on.
    tokens: int
    # Each episode's prompt, and the seconds of its delays.
    episodes: list[tuple[str, float]]
    metrics: list[dict[str, float]]

    @property
    def seconds(self) -> float:
        return self.steps[-1][1] - self.steps[0][0]

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    def __str__(self) -> str:
        waits = [step["timing_s/gen"] for step in self.metrics]
        return (
            f"{self.speed:6.1f} tokens a second: {self.tokens} in {self.seconds:.1f} s, of which "
            f"{sum(waits):.1f} s went on sampling and waiting"
        )

    def backlog(self) -> str:
        """What filling and draining the backlog cost, and how stale it was."""
        sizes = [sum(step[name] for name in BACKLOG) for step in self.metrics]
        full = max(range(len(sizes)), key=lambda index: (sizes[index], index))
        (start, filled), drained = self.steps[0], self.steps[-1][1] - self.steps[full][1]
        worst = max(s["training/off_policy/trajectory_staleness_worst/max"] for s in self.metrics)
        return (
            f"the first step took {filled - start:.1f} s, and the last {len(sizes) - 1 - full} "
            f"drained the backlog in {drained:.1f} s; the largest staleness was {worst:.0f}"
        )


def read_lines(*files: Path) -> list[dict]:
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def train(model: str, steps: int, scale: float, settings: list[str]) -> Result:
    rng = random.Random(0)
    rows = [{"prompt": " ".join(rng.sample(WORDS.split(), 12))} for _ in range(steps * PROMPTS)]
    sandbox = {"name": "sandbox", "class_name": "sandbox.Sandbox", "config": {"scale": scale}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "sandbox.py").write_text(SANDBOX)
        (folder / "sandbox.yaml").write_text(json.dumps({"interaction": [sandbox]}))
        ferl(
            folder,
            "train",
            rows,
            f"model.path={model}",
            "data.shuffle=false",
            f"data.train_batch_size={PROMPTS}",
            f"actor.ppo_mini_batch_size={PROMPTS}",
            f"actor.optim.lr={LEARNING_RATE}",
            "algorithm.adv_estimator=grpo",
            "custom_reward_function.path=sandbox.py",
            f"rollout.n={SAMPLES}",
            "rollout.ignore_eos=true",
            "rollout.agent.default_agent_loop=tool_agent",
            "rollout.multi_turn.interaction_config_path=sandbox.yaml",
            f"rollout.multi_turn.max_assistant_turns={TURNS}",
            f"rollout.multi_turn.max_turn_length={TURN_TOKENS}",
            "trainer.total_epochs=1",
            "trainer.save_last=false",
            "trainer.profile=true",
            "trainer.default_local_dir=run",
            "trainer.rollout_data_dir=rollouts",
            *settings,
        )
        samples = read_lines(*folder.glob("rollouts/*.jsonl"))
        return Result(
            steps=spans(folder / "run", "step")[0],
            tokens=sum(sum(sample["response_mask"]) for sample in samples),
            episodes=sorted((sample["input"], sample["delay"]) for sample in samples),
            metrics=[line["data"] for line in read_lines(folder / "run" / "metrics.jsonl")],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or an absolute path")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument(
        "--scales", type=float, nargs="+", default=[1, 0], help="what to multiply the delays by"
    )
    parser.add_argument("settings", nargs="*", default=ASYNCHRONOUS)
    options = parser.parse_args()
    for scale in options.scales:
        print(f"delays x {scale:g}", flush=True)
        synchronous = train(options.model, options.steps, scale, [])
        print(f"  synchronous  {synchronous}", flush=True)
        asynchronous = train(options.model, options.steps, scale, options.settings)
        print(f"  asynchronous {asynchronous}\n    {asynchronous.backlog()}")
        work = [
            (side.tokens, side.episodes, len(side.steps)) for side in (synchronous, asynchronous)
        ]
        if work[0] != work[1]:
            sys.exit("error: the two sides differ in their tokens, prompts, delays or steps")
        delays = sorted(delay for _, delay in synchronous.episodes)
        print(
            f"  {asynchronous.speed / synchronous.speed:.2f}x as fast. The median episode waited "
            f"{delays[len(delays) // 2]:.1f} s, and the slowest {delays[-1]:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
