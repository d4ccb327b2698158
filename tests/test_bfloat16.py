"""Mixed precision, which is one code path on every device."""

import os
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import tiny
from support.data import write_rows
from support.runs import Run, read_tensors

TASK = Path(__file__).resolve().parent.parent / "examples" / "word_problems.py"


def test_steps_too_small_for_bf16_add_up_across_a_resume(cli, device, tmp_path):
    model = tiny.write_model(tmp_path / "model", "qwen2")
    weights = read_tensors(model) | {"model.norm.weight": torch.ones(64)}
    save_file(weights, model / "model.safetensors")
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    settings = [
        f"model.path={model}",
        f"data.train_files={write_rows(tmp_path / 'chat.jsonl', [{'messages': chat}])}",
        "data.train_batch_size=1",
        "engine.dtype=bfloat16",
        "optim.lr=1e-6",
        "optim.weight_decay=0",
        f"trainer.device={device}",
        "trainer.logger=[console]",
        "trainer.total_epochs=100",
    ]

    def sft(name: str, steps: int) -> Run:
        folder = f"trainer.default_local_dir={tmp_path / name}"
        output = cli("sft", *settings, folder, f"trainer.total_training_steps={steps}")
        return Run(output.out, output.err, tmp_path / name)

    sft("resumed", 50)
    resumed, straight = sft("resumed", 100), sft("straight", 100)
    # The one row gives an almost constant gradient, so each step is the learning rate.
    moved = (read_tensors(resumed.model())["model.norm.weight"] - 1).abs()
    assert moved.median().item() == pytest.approx(1e-4, rel=0.06)
    for file in ["optimizer.safetensors", "huggingface/model.safetensors"]:
        ours, theirs = (load_file(run.checkpoint() / "actor" / file) for run in (resumed, straight))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_it_learns_the_demos_task(train, tmp_path):
    """A tiny random model cannot generalise arithmetic, so it is scored on problems that it saw."""
    runpy.run_path(str(TASK))["write_datasets"](tmp_path, train_rows=40, test_rows=1)
    lines = (tmp_path / "train.jsonl").read_text().splitlines()
    answers = {line.rpartition(": ")[2]: line for line in lines}
    one_digit = [line for answer, line in answers.items() if len(answer) == len('"7"}}')]
    (tmp_path / "four.jsonl").write_text("\n".join(one_digit[:4]))
    run = train(
        "rollout.dtype=bfloat16",
        f"custom_reward_function.path={TASK}",
        f"data.train_files={tmp_path / 'four.jsonl'}",
        f"data.val_files={tmp_path / 'four.jsonl'}",
        "data.max_response_length=1",
        "rollout.n=256",
        "actor.optim.lr=3e-3",
        "actor.entropy_coeff=0.02",
        "rollout.val_kwargs.n=32",
        "rollout.val_kwargs.temperature=1",
        "trainer.rollout_data_dir=null",
        "trainer.val_before_train=true",
        "trainer.test_freq=15",
        "trainer.total_epochs=15",
        "trainer.total_training_steps=15",
    )
    before, after = run.series("val-core/word_problems/acc/mean@32")
    # The answers differ, so a model that ignores the question scores at most a quarter.
    assert before < 0.05 and after > 0.6


def test_the_summary_says_whether_bf16_suits_the_cpu(train, device):
    if device != "cpu" or "ATEN_CPU_CAPABILITY" in os.environ:
        pytest.skip("the advice is about the CPU's own instructions")
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()

    def summary(*settings: str) -> str:
        run = train(*settings, "--dry-run")
        return " ".join((run.out + run.err).split())

    assert ("which rollout.dtype=bfloat16 uses" in summary()) == has_bf16
    assert ("float32 would be faster" in summary("rollout.dtype=bfloat16")) != has_bf16
    assert "bf16 instructions" not in summary("rollout.dtype=float32")
