"""Follows a page of the manual from top to bottom, as a reader would, on tiny models.

Each block is run as it is written, but for those that are listed here with a reason:

    sh              is run by bash. `...` and `ARGS` stand for a settings file
    python          is run as a script
    yaml            is a settings file, and gets a dry run
    json, jsonl     gets a dry run if it holds rows
    a named file    is saved, for a later block to use
    rust            is quoted from the source, and tests/test_manual.py finds it there
    text            is output, or a picture
"""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from transformers import AutoModelForSequenceClassification

import ferl
from support import callers, tiny, vision
from support.cluster import PATIENCE_S
from support.data import make_rows, write_rows
from support.manual import ROOT, Block, blocks
from support.runs import FERL

# By how a command begins.
COMMANDS_NOT_RUN = {
    "make ": "it builds ferl, and runs this suite or trains a real model",
    "pip install ": "it changes the environment; `make test-install` makes new ones",
    ".venv/bin/python ": "it is a benchmark or a build",
    "python3 -m verl.": "it is verl's",
    "ferl gpu-check": "it needs a GPU; tests/gpu runs it on an emulator",
    "PYTHONPATH=ferl-site ": "it needs a GPU; `make rehearse-gpu-check` runs it on an emulator",
    "ray ": "it needs several machines; tests/cluster makes two",
    "RAY_ADDRESS=HEAD": "it needs several machines; tests/cluster makes two",
}
# By something that a block contains.
BLOCKS_NOT_RUN = {
    "#SBATCH": "it needs Slurm",
    "kind: RayJob": "it needs Kubernetes",
    "- mcp: ": "it names the reader's own servers; crates/rollout tests both transports",
}

SETTINGS = """\
model: {path: MODEL}
data: {train_files: train.parquet, train_batch_size: 4, max_response_length: 200}
algorithm: {adv_estimator: grpo}
rollout: {n: 4}
trainer: {total_training_steps: 1, resume_mode: disable}
"""
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SERVED_AT = "http://127.0.0.1:8000/v1"


def is_run(block: Block) -> bool:
    return not any(mark in block.text for mark in BLOCKS_NOT_RUN)


def commands_to_run(block: Block) -> list[str]:
    return [line for line in block.commands if not line.startswith(tuple(COMMANDS_NOT_RUN))]


def starts_ray(page: str) -> bool:
    commands = (line for block in blocks(page) if is_run(block) for line in commands_to_run(block))
    return any("n_workers_per_node" in line for line in commands)


def has_examples(page: str) -> bool:
    return any(
        commands_to_run(block) if block.language == "sh" else block.language not in ("text", "rust")
        for block in filter(is_run, blocks(page))
    )


def write_project(folder: Path) -> Path:
    """What the pages take a reader to have. Placeholders such as MODEL are names in it."""
    asks = [callers.call("population", city="Oslo"), callers.call("search", query="Sea")]
    # Each has many spellings, so that a random model often draws one.
    calls = [ask.replace("{", "{" + " " * spaces, 1) for ask in asks for spaces in range(24)]
    model = callers.write_model(folder / "MODEL", "qwen2", calls)
    classifier = AutoModelForSequenceClassification
    tiny.write_model(folder / "FOLDER_OR_HUB_NAME", "llama", classifier, num_labels=1)

    extras = {"question": "One?", "answer": "#### 1", "data_source": "openai/gsm8k"}
    extras["extra_info"] = {"interaction_kwargs": {"answer": "1"}}
    rows = [row | extras for row in make_rows(32)]
    answer = {"role": "assistant", "content": "Seven."}
    write_rows(folder / "chats.parquet", [{"messages": [*r["prompt"], answer]} for r in rows] * 8)
    for name in ("train.parquet", "test.parquet", "a.parquet", "b.jsonl", "RUN/data/test.jsonl"):
        write_rows(_placed(folder / name), rows)
    for name, text in {
        "run.yaml": SETTINGS,
        "base.yaml": SETTINGS,
        "data/gsm8k.yaml": "train_files: train.parquet",
        "opt/fast.yaml": "lr: 1e-5",
    }.items():
        _placed(folder / name).write_text(text)
    (folder / "examples").symlink_to(ROOT / "examples")

    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"):
        shutil.copytree(model, _in_hub_cache(folder, f"models/{name}"))
    vision.write_model(_in_hub_cache(folder, f"models/{VISION_MODEL}"), "idefics3")
    for name in ("photo.jpg", "photos/1.jpg", "photos/2.jpg", "pictures/0.png"):
        vision.picture(0).save(_placed(folder / name))
    gsm8k = _in_hub_cache(folder, "datasets/openai/gsm8k")
    for split in ("train", "test"):
        write_rows(_placed(gsm8k / "main" / f"{split}-0.parquet"), rows)

    earlier = {"model.path": str(model), "data.train_files": str(folder / "train.parquet")}
    earlier["trainer.default_local_dir"] = str(folder / "checkpoints" / "run")
    ferl.train(earlier, config=folder / "run.yaml")
    return folder


def _placed(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _in_hub_cache(folder: Path, name: str) -> Path:
    repository, commit = folder / "hub" / name.replace("/", "--"), "c" * 40
    _placed(repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit


class Reader(contextlib.ExitStack):
    """Works in `folder`, which becomes a copy of the project and the reader's home."""

    def __init__(self, project: Path, folder: Path) -> None:
        super().__init__()
        self._folder = shutil.copytree(project, folder, symlinks=True)
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._environment = os.environ | {
            "PATH": f"{FERL.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "no_proxy": "127.0.0.1",
        }
        self._environment.pop("RAY_ADDRESS", None)
        self._served_at = None

    def follow(self, page: str) -> None:
        for block in filter(is_run, blocks(page)):
            if block.file:
                _placed(self._folder / block.file).write_text(block.text)
            elif block.text.startswith("ferl serve "):
                self._serve(block)
            elif script := self._script(block):
                done = subprocess.run(
                    ["bash", "-euo", "pipefail", "-c", script],
                    cwd=self._folder,
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=PATIENCE_S,
                )
                # A run outlives a tool or a reward that fails, and only warns of it.
                troubles = re.findall("Traceback|could not be scored|already finished", done.stderr)
                assert (done.returncode, troubles) == (0, []), f"{block.place}\n{done.stderr}"

    def _script(self, block: Block) -> str | None:
        text = block.text
        if block.language == "sh":
            return re.sub(
                r"(?<= )(\.\.\.|ARGS)(?!\S)", "run.yaml", "\n".join(commands_to_run(block))
            )
        if SERVED_AT in text:
            assert self._served_at, f"{block.place} calls a server that its page has not started"
            text = text.replace(SERVED_AT, self._served_at)
        (self._folder / f"example.{block.language}").write_text(text)
        match block.language:
            case "python":
                return "python example.python"
            case "yaml":
                needed = "model.path=MODEL data.train_files=train.parquet data.train_batch_size=4"
                return f"ferl train example.yaml {needed} trainer.resume_mode=disable --dry-run"
            case "json" | "jsonl" | "csv" if "prompt" in text:
                rows = f"data.train_files=example.{block.language} data.train_batch_size=1"
                reward = "custom_reward_function.path=examples/word_problems.py"
                model = f"model.path={VISION_MODEL if '<image>' in text else 'MODEL'}"
                return f"ferl train run.yaml {model} {rows} {reward} --dry-run"
        return None

    def _serve(self, block: Block) -> None:
        """On any free port, until the end of the page."""
        [command] = block.commands
        server = subprocess.Popen(
            ["bash", "-c", f"exec {command} --port 0"],
            cwd=self._folder,
            env=self._environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.enter_context(server)
        self.callback(server.kill)
        self._served_at = server.stdout.readline().strip()
        assert self._served_at.startswith("http://127.0.0.1:"), block.place
