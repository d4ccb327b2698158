"""Shows that a prompt is computed once for its group: eight samples cost what one does.

.venv/bin/python benchmarks/long_prompt.py
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from large_dataset import TESTS, write_model


def measure(folder: Path, tokens: int, samples: int, overrides: list[str]) -> tuple[float, float]:
    """The attention's GFLOP and the seconds of the reference's scoring and the update together."""
    data, run = folder / "prompt.jsonl", folder / f"{tokens}x{samples}"
    # The tiny model's tokenizer merges this character with nothing.
    data.write_text(json.dumps({"prompt": "~" * tokens, "data_source": "toy", "answer": "1"}))
    settings = [
        f"model.path={folder / 'model'}",
        f"data.train_files={data}",
        f"custom_reward_function.path={TESTS / 'support' / 'rewards.py'}",
        "algorithm.adv_estimator=grpo",
        "actor.use_kl_loss=true",
        "data.train_batch_size=1",
        "actor.ppo_mini_batch_size=1",
        f"rollout.n={samples}",
        f"data.max_prompt_length={tokens + 100}",
        "data.max_response_length=16",
        "trainer.device=cpu",
        "trainer.total_training_steps=1",
        "trainer.save_last=false",
        "trainer.profile=true",
        f"trainer.default_local_dir={run}",
    ]
    command = [sys.executable, "-m", "ferl", "train", *settings, *overrides]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    events = json.loads((run / "profile" / "1" / "driver.json").read_text())
    phases = [event for event in events if event["name"] in ("ref", "update_actor")]
    kernels = [kernel for phase in phases for kernel in phase["args"].items()]
    gflop = sum(figures["gflop"] for name, figures in kernels if name.startswith("attention"))
    return gflop, sum(phase["dur"] for phase in phases) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[8000, 8300, 83_000])
    parser.add_argument("overrides", nargs="*", help="settings to add, as KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name, "model"))
        print("prompt  samples  attention GFLOP  seconds")
        for tokens in options.tokens:
            for samples in (1, 8):
                gflop, seconds = measure(Path(name), tokens, samples, options.overrides)
                print(f"{tokens:6} {samples:8} {gflop:16.1f} {seconds:8.1f}", flush=True)


if __name__ == "__main__":
    main()
