"""Times a rollout of 128 episodes of four turns whose tool sleeps, with 32 sequences at a time.

It is compared with the same rollout without sleeps, and with its slowest episode alone. A short
`ferl sft` first teaches SmolLM2-135M to call the tool in every turn.

With --growth, it shows instead how CPU time and memory grow with the number of turns, on a model so
small that the work around it shows. That needs transformers, which `make test` installs.

    .venv/bin/python benchmarks/episodes.py
    .venv/bin/python benchmarks/episodes.py --growth
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

from workloads import MODEL, WORDS

EPISODES, TURNS, SEQUENCES = 128, 4, 32
TOOL = """
import asyncio
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Search(BaseTool):
    async def execute(self, instance_id, parameters, agent_data, **_):
        turn = sum(message["role"] == "tool" for message in agent_data.messages)
        word, seconds = agent_data.tools_kwargs["search"]["results"][turn]
        await asyncio.sleep(seconds * self.config["scale"])
        return ToolResponse(text=f"See {word}."), 0.0, {}

def compute_score(**_):
    return 0.0
"""
GROWTH_EPISODES, GROWTH_TURNS = 32, [50, 200, 500]
PARTNERS = """
from verl.interactions.base import BaseInteraction

class Corridor:
    def reset(self, seed, options):
        return "Go.", {}

    def step(self, action):
        return "On.", 1.0, False, False, {}

class Listener(BaseInteraction):
    async def generate_response(self, instance_id, messages, **_):
        return False, "On.", 1.0, {}

def compute_score(**_):
    return 0.0
"""
AGENTS = {
    "environment": ["rollout.agent.environment=partners.py:Corridor"],
    "interaction": [
        "rollout.multi_turn.interaction_config_path=users.yaml",
        "rollout.agent.default_agent_loop=tool_agent",
        "custom_reward_function.path=partners.py",
    ],
}


def make_episode(rng: random.Random) -> tuple[dict, list[dict]]:
    """A row, and the conversation that it should lead to."""
    words = rng.sample(WORDS.split(), TURNS + 8)
    messages = [{"role": "user", "content": f"Notes: {' '.join(words[TURNS:])}. See {words[0]}."}]
    results = [(word, rng.uniform(0.1, 2)) for word in words[1:TURNS]]
    row = {"prompt": messages[:], "extra_info": {"tools_kwargs": {"search": {"results": results}}}}
    for word, following in pairwise(words[: TURNS + 1]):
        call = json.dumps({"name": "search", "arguments": {"word": word}})
        messages.append({"role": "assistant", "content": f"<tool_call>{call}</tool_call>"})
        messages.append({"role": "tool", "content": f"See {following}."})
    return row, messages[:-1]


def sleeps(row: dict) -> float:
    return sum(seconds for _, seconds in row["extra_info"]["tools_kwargs"]["search"]["results"])


def ferl(folder: Path, command: str, rows: list[dict], *settings: str) -> None:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = [sys.executable, "-m", "ferl", command, "data.train_files=rows.jsonl", *settings]
    finished = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)


def teach(folder: Path) -> None:
    rng = random.Random(1)
    rows = [{"messages": make_episode(rng)[1]} for _ in range(40)]
    settings = ["data.train_batch_size=2", "optim.lr=2e-4", "trainer.total_epochs=1"]
    ferl(folder, "sft", rows, f"model.path={MODEL}", "trainer.default_local_dir=taught", *settings)


def roll_out(folder: Path, rows: list[dict], scale: float) -> dict[str, float]:
    schema = {
        "name": "search",
        "description": "Looks a word up.",
        "parameters": {"type": "object", "properties": {}},
    }
    tool = {
        "class_name": "search_tool.Search",
        "config": {"type": "native", "scale": scale},
        "tool_schema": {"type": "function", "function": schema},
    }
    (folder / "search_tool.py").write_text(TOOL)
    (folder / "tools.yaml").write_text(json.dumps({"tools": [tool]}))
    with tempfile.TemporaryDirectory() as run:
        ferl(
            folder,
            "train",
            rows,
            "model.path=taught",
            f"data.train_batch_size={len(rows)}",
            f"actor.ppo_mini_batch_size={len(rows)}",
            "data.max_prompt_length=128",
            "data.max_response_length=256",
            "algorithm.adv_estimator=grpo",
            "custom_reward_function.path=search_tool.py",
            "rollout.do_sample=false",
            f"rollout.max_num_seqs={SEQUENCES}",
            "rollout.agent.default_agent_loop=tool_agent",
            "rollout.multi_turn.tool_config_path=tools.yaml",
            f"rollout.multi_turn.max_assistant_turns={TURNS}",
            "trainer.total_training_steps=1",
            "trainer.save_last=false",
            f"trainer.default_local_dir={run}",
        )
        metrics = json.loads((Path(run) / "metrics.jsonl").read_text())["data"]
    failed = [name for name in metrics if name.startswith("agent/") and metrics[name]]
    if metrics["num_turns/min"] != 2 * TURNS or {*failed} - {
        "agent/tool_calls",
        "agent/recomputed_tokens",
    }:
        sys.exit(f"not every episode had {TURNS} turns with good calls: {metrics}")
    return metrics


def evaluate(folder: Path, agent: str, turns: int) -> tuple[float, float]:
    """The seconds of CPU time, and the peak memory in MB, of episodes with this many turns."""
    settings = [
        "model.path=model",
        "data.val_files=rows.jsonl",
        f"data.max_response_length={40 * turns}",
        "rollout.multi_turn.max_turn_length=2",
        f"rollout.multi_turn.max_assistant_turns={turns}",
        "rollout.agent.num_workers=1",
        "trainer.num_threads=1",
    ]
    command = [sys.executable, "-m", "ferl", "eval", *settings, *AGENTS[agent]]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit((folder / "log").read_text())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def write_model(folder: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import tiny

    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny.write_model(
        folder / "model", "qwen2", hidden_size=16, max_position_embeddings=1 << 16, **shape
    )


def show_growth(folder: Path) -> None:
    # A child's peak memory starts at its parent's, so torch is imported elsewhere.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_model, folder).result()
    listener = {"name": "listener", "class_name": "partners.Listener", "config": {}}
    (folder / "users.yaml").write_text(json.dumps({"interaction": [listener]}))
    (folder / "partners.py").write_text(PARTNERS)
    rows = (json.dumps({"prompt": f"Game {number}."}) for number in range(GROWTH_EPISODES))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    for agent in AGENTS:
        start_seconds, start_mb = evaluate(folder, agent, 2)
        for turns in GROWTH_TURNS:
            seconds, mb = evaluate(folder, agent, turns)
            print(
                f"{agent}, {GROWTH_EPISODES} episodes of {turns:3} turns: "
                f"{seconds - start_seconds:5.1f} s of CPU and {mb - start_mb:4.0f} MB "
                "more than with 2",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--folder", type=Path, default="runs/episodes-benchmark", help="keeps the model"
    )
    parser.add_argument("--teach-only", action="store_true")
    parser.add_argument("--growth", action="store_true")
    options = parser.parse_args()
    if options.growth:
        with tempfile.TemporaryDirectory() as folder:
            show_growth(Path(folder))
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    teach(options.folder)
    if options.teach_only:
        return

    rng = random.Random(0)
    rows = [make_episode(rng)[0] for _ in range(EPISODES)]
    cases = {
        "slowest alone": ([max(rows, key=sleeps)], 1),
        "without sleeps": (rows, 0),
        "with sleeps": (rows, 1),
    }
    seconds = {}
    for name, (chosen, scale) in cases.items():
        metrics = roll_out(options.folder, chosen, scale)
        seconds[name] = metrics["timing_s/gen"]
        print(
            f"{name:15} {seconds[name]:6.1f} s, {metrics['response_length/mean']:.0f} tokens an "
            f"episode, {metrics['agent/recomputed_tokens']:.0f} computed twice",
            flush=True,
        )
    ratio = seconds["with sleeps"] / max(seconds["without sleeps"], seconds["slowest alone"])
    print(f"{sum(map(sleeps, rows)):.0f} s of sleeps make the rollout {ratio:.2f}x as long")


if __name__ == "__main__":
    main()
