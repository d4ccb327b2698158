"""Compares one training step on a thousand rows and on a million, in each format.

.venv/bin/python benchmarks/large_dataset.py                 # needs 2 GB in TMPDIR
.venv/bin/python benchmarks/large_dataset.py --validation    # all of 10,000 rows, then of 300,000
.venv/bin/python benchmarks/large_dataset.py --images        # 2,000 rows with a photo, then 20,000
"""

import argparse
import base64
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
FORMATS = ["parquet", "jsonl", "json", "csv"]
TRAINING_ROWS = (1000, 1_000_000)
VALIDATION_ROWS = (10_000, 300_000)
IMAGE_ROWS = (2000, 20_000)


def exercises(count: int) -> Iterator[tuple[str, str]]:
    """Distinct questions of about 240 characters, as in GSM8K, with their answers."""
    draw = random.Random(0)
    words = ["what", "is", "plus", "think", "about", "apples", "each", "week", "buys", "many"]
    stories = [" ".join(draw.choices(words, k=42)) for _ in range(1000)]
    for index in range(count):
        yield f"{draw.choice(stories)} {index} plus 7?", str(index + 7)


def write(path: Path, count: int) -> None:
    import pyarrow.json
    import pyarrow.parquet

    if path.suffix == ".parquet":
        write(lines := path.with_suffix(".jsonl"), count)
        # pandas' default, one row group, is the hardest to draw from.
        table = pyarrow.json.read_json(lines).combine_chunks()
        pyarrow.parquet.write_table(table, path, row_group_size=count)
        lines.unlink()
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["prompt", "answer"])
            csv.writer(file).writerows(exercises(count))
            return
        opening, between, closing = ("[", ",\n", "]") if path.suffix == ".json" else ("", "\n", "")
        for index, (question, answer) in enumerate(exercises(count)):
            row = {
                "prompt": [{"role": "user", "content": question}],
                "data_source": "toy",
                "reward_model": {"style": "rule", "ground_truth": answer},
                "extra_info": {"index": index, "split": "train"},
            }
            file.write((between if index else opening) + json.dumps(row))
        file.write(closing)


def write_with_images(path: Path, count: int) -> None:
    """Each row embeds a JPEG of about 30 kB. A number after its end makes it a file of its own."""
    import pyarrow.parquet

    from support import vision

    photo = vision.encoded(vision.picture(0, (320, 240)), "JPEG")
    files = (photo + str(index).encode() for index in range(count))
    row = {"prompt": "<image>What is this?", "answer": "7"}
    if path.suffix == ".parquet":
        rows = [row | {"images": [{"bytes": file}]} for file in files]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=count)
        return
    uris = (f"data:image/jpeg;base64,{base64.b64encode(file).decode()}" for file in files)
    with path.open("w") as lines:
        lines.writelines(json.dumps(row | {"images": [uri]}) + "\n" for uri in uris)


def write_model(folder: Path, reads_images: bool) -> None:
    sys.path.append(str(TESTS))
    from support import tiny, vision

    if reads_images:
        vision.write_model(folder, "qwen3_vl")
    else:
        tiny.write_model(folder, "qwen2")


def one_step(data: Path) -> list[str]:
    return [
        "train",
        f"data.train_files={data}",
        "algorithm.adv_estimator=grpo",
        "data.train_batch_size=8",
        "actor.ppo_mini_batch_size=8",
        "rollout.n=2",
        "trainer.total_training_steps=1",
        "trainer.save_last=false",
        f"trainer.default_local_dir={data}.run",
    ]


def validation(data: Path) -> list[str]:
    """Prompts of text are cut short, so that the model's arithmetic does not hide the rest."""
    return [
        "eval",
        f"data.val_files={data}",
        *([] if "images" in data.stem else ["data.max_prompt_length=16", "data.truncation=left"]),
        f"trainer.validation_data_dir={data}.validation",
    ]


def measure(model: Path, arguments: list[str]) -> tuple[float, float, float]:
    """The seconds, processor seconds and peak megabytes of a whole command."""
    settings = [
        f"model.path={model}",
        f"custom_reward_function.path={TESTS / 'support' / 'rewards.py'}",
        "data.max_response_length=4",
        "trainer.device=cpu",
    ]
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "ferl", *arguments, *settings]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--validation", action="store_true", help="score every row instead")
    parser.add_argument("--images", action="store_true", help="give each row an image")
    parser.add_argument("--rows", type=int, help="of the larger file")
    parser.add_argument("--formats", nargs="+", choices=FORMATS)
    options = parser.parse_args()
    if options.validation:
        arguments, (few, many), formats = validation, VALIDATION_ROWS, FORMATS[:1]
    else:
        arguments, (few, many), formats = one_step, TRAINING_ROWS, FORMATS
    if options.images:
        (few, many), formats = IMAGE_ROWS, formats[:2]
    # A child's peak memory starts from its parent's, so another process writes the files.
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1) as writer:
        model = Path(name, "model")
        writer.submit(write_model, model, options.images).result()
        print("format        rows  file MB  seconds  CPU seconds  peak MB")
        for ending in options.formats or formats:
            for count in (few, options.rows or many):
                data = Path(name, f"{count}{'-images' * options.images}.{ending}")
                writer.submit(write_with_images if options.images else write, data, count).result()
                seconds, cpu, peak = measure(model, arguments(data))
                size = data.stat().st_size / 1e6
                figures = f"{size:8.0f} {seconds:8.1f} {cpu:12.1f} {peak:8.0f}"
                print(f"{ending:8} {count:9} {figures}", flush=True)
                data.unlink()


if __name__ == "__main__":
    main()
