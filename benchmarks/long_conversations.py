"""Reads the same number of SFT turns as short conversations and as long ones.

The cost is linear if every line has about the same CPU seconds.

.venv/bin/python benchmarks/long_conversations.py
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"


def write(path: Path, rows: int, turns: int) -> None:
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"What is {turn} plus 7?"})
        messages.append({"role": "assistant", "content": f"It is {turn + 7}."})
    path.write_text((json.dumps({"messages": messages}) + "\n") * rows)


def measure(model: Path, data: Path) -> float:
    """The processor seconds of a dry run, which renders, checks and masks every row."""
    settings = [
        f"model.path={model}",
        f"data.train_files={data}",
        "data.train_batch_size=1",
        "data.truncation=right",
        "trainer.device=cpu",
        f"trainer.default_local_dir={data}.run",
    ]
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "ferl", "sft", *settings, "--dry-run"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--total-turns", type=int, default=40_000)
    parser.add_argument("--turns", type=int, nargs="+", default=[20, 200, 2000])
    options = parser.parse_args()
    sys.path.append(str(TESTS))
    from support import tiny

    with tempfile.TemporaryDirectory() as name:
        model = tiny.write_model(Path(name, "model"), "qwen3")
        print(" turns   rows  CPU seconds")
        for turns in options.turns:
            data, rows = Path(name, f"{turns}.jsonl"), max(options.total_turns // turns, 1)
            write(data, rows, turns)
            print(f"{turns:6} {rows:6} {measure(model, data):12.1f}", flush=True)


if __name__ == "__main__":
    main()
