"""A resume lists the settings that changed, and refuses those that make no sense."""

import json
import shutil

import pytest
import torch

from support import oracle, tiny
from support.runs import KL_LOSS, LORA, PPO, assert_same_weights, snapshot, steps


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Of the same shape as the tests' model."""
    return tiny.write_model(tmp_path_factory.mktemp("other"), "qwen2", seed=1)


def test_each_change_is_listed(train):
    constant = "custom_reward_function.name=constant"
    train(constant)
    added = "+custom_reward_function.reward_kwargs.value=2"
    error = train(constant, steps(2), "rollout.n=2", added).err
    assert "rollout.n: 4 -> 2" in error and 'reward_kwargs: {} -> {"value":2}' in error
    assert error.count(" -> ") == 3


@pytest.mark.parametrize(
    ("method", "key"), [([], "model.path"), (LORA, "model.path"), (PPO, "critic.model.path")]
)
def test_another_model_of_the_same_shape_is_refused(train, other, method, key):
    before = snapshot(train(*method).folder)
    refused = train(*method, steps(2), f"{key}={other}", status=1)
    assert f"error: {key}: {other} holds other weights" in refused.err
    assert snapshot(refused.folder) == before


def test_naming_the_checkpoint_allows_another_model(train, other):
    named = f"trainer.resume_from_path={train(*KL_LOSS).checkpoint()}"
    changed = [*KL_LOSS, f"model.path={other}"]
    run = train(*changed, steps(2), "trainer.resume_mode=resume_path", named)
    assert "warning: model.path" in run.err and run.metrics[2]["actor/kl_loss"] > 0.1
    assert "warning" not in train(*changed, steps(3)).err


def test_the_model_and_the_run_may_move(train, model, tmp_path):
    method = [*LORA, *KL_LOSS]
    copy = shutil.copytree(model, tmp_path / "copy")
    train(*method, f"model.path={copy}", name="before").folder.rename(tmp_path / "run")
    resumed = train(*method, steps(2), f"model.path={copy.rename(tmp_path / 'moved')}")
    assert "warning" not in resumed.err
    assert_same_weights(resumed, train(*method, steps(2), name="whole"))


def test_the_model_may_be_stored_in_shards_of_bfloat16(train, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    oracle.load(model).to(torch.bfloat16).save_pretrained(tmp_path / "bf16", max_shard_size="50KB")
    for file in (tmp_path / "bf16").glob("model*"):
        shutil.copy(file, copy)
    train(*LORA)
    assert "warning" not in train(*LORA, steps(2), f"model.path={copy}").err


def test_the_model_may_be_a_copy_of_the_checkpoint_or_lack_its_weights(train, cli, model, tmp_path):
    cli("export", train().folder, "--output", "exported")
    train(steps(2), "model.path=exported")
    bare = tiny.without_weights(model, tmp_path / "bare")
    assert_same_weights(train(steps(3), f"model.path={bare}"), train(steps(3), name="whole"))


def test_a_tokenizer_with_other_ids_is_refused(train, model, tmp_path):
    train()
    file = shutil.copytree(model, tmp_path / "tokenizer") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    file.write_text(json.dumps(tokenizer))
    train(steps(2), f"model.tokenizer_path={file.parent}")

    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(tokenizer))
    assert "other ids" in train(steps(3), f"model.tokenizer_path={file.parent}", status=1).err


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ([], PPO, "has no critic"),
        ([], LORA, "not the model or adapter"),
        (LORA, [*LORA, "model.lora_alpha=1"], "not the model or adapter"),
        ([], ["+model.override_config.rope_theta=5.0"], "not the model or adapter"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(train, before, after, cause):
    train(*before)
    assert cause in train(*after, steps(2), status=1).err
