"""Follows the memory of a long run of short episodes: a tiny model, a tool, and bulky rows.

Further arguments are settings. It needs transformers, which `make test` installs.

    .venv/bin/python benchmarks/endurance.py
    .venv/bin/python benchmarks/endurance.py trainer.v1.trainer_mode=colocate_async
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import callers, data, runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    steps = options.steps
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = [row | {"extra_info": {"bulk": "x" * 200_000}} for row in data.make_rows(64)]
        settings = [
            f"model.path={callers.write_model(folder / 'model', 'qwen2', callers.SUMS)}",
            f"data.train_files={data.write_rows(folder / 'rows.jsonl', rows)}",
            f"custom_reward_function.path={runs.REWARDS}",
            *callers.TOOLS,
            "algorithm.adv_estimator=grpo",
            "data.train_batch_size=2",
            "actor.ppo_mini_batch_size=2",
            "rollout.n=4",
            "data.max_response_length=100",
            "trainer.num_threads=1",
            f"trainer.total_epochs={steps}",
            f"trainer.total_training_steps={steps + 10}",
            f"trainer.default_local_dir={folder / 'run'}",
            *options.settings,
        ]
        with subprocess.Popen([runs.FERL, "train", *settings], stdout=subprocess.PIPE) as run:
            driver = psutil.Process(run.pid)
            for step, _ in enumerate(run.stdout, 1):
                if step % max(1, steps // 10) == 0:
                    children = driver.children(recursive=True)
                    hosts = sum(child.memory_info().rss for child in children)
                    own = driver.memory_info().rss
                    print(
                        f"step {step}: {own / 1e6:.0f} MB, hosts {hosts / 1e6:.0f} MB", flush=True
                    )
        sys.exit(run.returncode)


if __name__ == "__main__":
    main()
