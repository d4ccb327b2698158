"""A user's mistake gets a short error with a remedy, before any weights are read."""

import json
import re

import pytest
import torch

from support import tiny
from support.data import make_row, make_rows, write_rows


@pytest.fixture
def refused(train, model, tmp_path):
    """Trains a model with unreadable weights, and returns the error, which is not about them."""

    def run(*arguments, **config) -> str:
        folder = tiny.without_weights(model, tmp_path / "model", **config)
        result = train(f"model.path={folder}", *arguments, status=1)
        assert "Traceback" not in result.err
        assert "safetensors" not in result.err
        assert len(result.err.splitlines()) < 25
        assert not result.saved_steps()
        return result.err

    return run


def test_a_misspelt_key(refused):
    error = refused("actor_rollout_ref.actor.optim.weight_decy=0.1")
    assert "weight_decy" in error
    assert "weight_decay" in error


def test_a_missing_file(refused):
    error = refused("data.train_files=nowhere.parquet")
    assert "nowhere.parquet" in error
    assert "data.train_files" in error


@pytest.mark.parametrize("prompt", [None, [], [{"role": "user", "content": "~ " * 300}]])
def test_a_bad_row(refused, tmp_path, prompt):
    rows = make_rows(30)
    rows[22] = make_row(22) | {"prompt": prompt}
    error = refused(f"data.train_files={write_rows(tmp_path / 'bad.jsonl', rows)}")
    assert re.search(r"bad\.jsonl\D*23\b", error)
    assert "prompt" in error


def test_a_reward_function_that_fails_to_import(refused, tmp_path):
    file = tmp_path / "grader.py"
    file.write_text("import a_missing_package\n")
    error = refused(f"custom_reward_function.path={file}")
    assert "grader.py" in error
    assert "a_missing_package" in error


def test_a_reward_function_of_another_name(refused):
    assert "compute_scor" in refused("custom_reward_function.name=compute_scor")


def test_a_data_source_without_a_scorer(refused):
    error = refused("custom_reward_function.path=null")
    assert "toy" in error
    assert "custom_reward_function" in error


def test_a_model_too_large_for_memory(refused):
    error = refused(
        hidden_size=16384, intermediate_size=65536, num_hidden_layers=500, num_attention_heads=128
    )
    assert "memory" in error
    assert "lora" in error.lower()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 2.0}}, "longrope"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_would_be_misread(refused, config, named):
    assert named in refused("model.backbone=native", **config).lower()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
def test_asking_for_a_device_that_is_absent(refused):
    assert "trainer.device" in refused("trainer.device=cuda")


def test_problems_are_reported_together(refused):
    error = refused("data.train_files=nowhere.parquet", "custom_reward_function.path=absent.py")
    assert "nowhere.parquet" in error
    assert "absent.py" in error


def test_unreadable_weights_are_named(train, model, tmp_path):
    folder = tiny.without_weights(model, tmp_path / "model")
    assert "model.safetensors" in train(f"model.path={folder}", status=1).err


def test_a_dry_run_prints_the_plan_and_touches_nothing(train, model, tmp_path):
    folder = tiny.without_weights(model, tmp_path / "model")
    run = train("--dry-run", f"model.path={folder}")
    assert "memory" in (run.out + run.err).lower()
    assert not run.folder.exists()


def test_a_dry_run_checks_every_row(refused, tmp_path):
    file = write_rows(tmp_path / "large.jsonl", make_rows(10_500))
    file.write_text(file.read_text() + json.dumps(make_row(0) | {"prompt": None}))
    assert re.search(r"large\.jsonl\D*10,?501\b", refused("--dry-run", f"data.train_files={file}"))


def test_more_responses_than_memory_holds(refused):
    assert "rollout.n" in refused("rollout.n=1000000000")


def test_one_folder_for_rollouts_and_validation_however_it_is_spelt(refused):
    error = refused("trainer.rollout_data_dir=out", "trainer.validation_data_dir=./out")
    assert "its own folder" in error


def test_eval_checks_its_folder_first(cli, settings, train_file):
    error = cli("eval", *settings(), f"trainer.validation_data_dir={train_file}/x", status=1).err
    assert "trainer.validation_data_dir" in error


def test_export_refuses_a_base_model_with_nothing_to_merge(cli, model):
    error = cli("export", model, "--output", "out", "--base-model", model, status=1).err
    assert "--base-model" in error
