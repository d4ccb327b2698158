"""`ferl sft`, against transformers and torch."""

import pytest
import torch

from support import oracle, tiny
from support.data import question, write_rows
from support.runs import Run, assert_same_weights


def conversation(index: int, turns: int) -> list[dict]:
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": question(index + turn)})
        messages.append({"role": "assistant", "content": "It is" + f" {turn}" * (1 + index)})
    return messages


def loss_of(model, tokenizer, conversations) -> torch.Tensor:
    """The mean over the assistant's words and the marker that ends each of its turns."""
    rows = []
    for messages in conversations:
        for end in range(2, len(messages) + 1, 2):
            whole = tokenizer.apply_chat_template(messages[:end])["input_ids"]
            prompt = tokenizer.apply_chat_template(messages[: end - 1], add_generation_prompt=True)
            cut = len(prompt["input_ids"])
            stop = whole.index(tokenizer.eos_token_id, cut) + 1
            sample = {"prompt_ids": whole[:cut], "response_ids": whole[cut:stop]}
            rows.append(-oracle.log_probs(model, sample))
    return oracle.aggregate(rows)


@pytest.fixture
def sft(cli, device, tmp_path):
    def run(model, conversations, *arguments, name="run") -> Run:
        file = write_rows(tmp_path / "sft.parquet", [{"messages": m} for m in conversations])
        output = cli(
            "sft",
            f"model.path={model}",
            f"data.train_files={file}",
            f"data.val_files={file}",
            "data.train_batch_size=4",
            "data.micro_batch_size_per_gpu=3",
            "optim.lr=1e-3",
            f"trainer.device={device}",
            "engine.dtype=float32",
            "trainer.total_training_steps=1",
            f"trainer.default_local_dir={tmp_path / name}",
            *arguments,
        )
        return Run(output.out, output.err, tmp_path / name)

    return run


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_step(sft, models, family, turns):
    conversations = [conversation(index, turns) for index in range(4)]
    run = sft(models[family], conversations, "trainer.test_freq=1")

    learner, tokenizer = (
        oracle.Learner(oracle.load(models[family])),
        tiny.load_tokenizer(run.model()),
    )
    loss = loss_of(learner.model, tokenizer, conversations)
    learner.update(loss, loss=loss)
    learner.assert_metrics(run.metrics[1], "train")
    learner.assert_same_change(oracle.load(run.model()))
    after = loss_of(learner.model, tokenizer, conversations).item()
    assert run.metrics[1]["val/loss"] == pytest.approx(after, rel=1e-3)


def test_resume(sft, model):
    conversations = [conversation(index, 1) for index in range(8)]
    sft(model, conversations)
    resumed = sft(model, conversations, "trainer.total_training_steps=3")
    whole = sft(model, conversations, "trainer.total_training_steps=3", name="whole")
    assert_same_weights(resumed, whole)
