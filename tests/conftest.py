import functools
import os
from pathlib import Path

import pytest
import transformers

import ferl
from support import tiny
from support.data import make_rows, write_rows
from support.runs import REWARDS, Output, Run

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", choices=["cpu", "cuda"], help="for tests that train"
    )


@pytest.fixture(scope="session")
def device(request) -> str:
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def models(tmp_path_factory) -> dict[str, Path]:
    return {name: tiny.write_model(tmp_path_factory.mktemp(name), name) for name in tiny.FAMILIES}


@pytest.fixture(scope="session")
def model(models) -> Path:
    """The model of the tests that are not about families."""
    return models["qwen2"]


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The folder of a model of `vision.FAMILIES`, which is written when it is first asked for."""
    from support import vision

    return functools.cache(lambda name: vision.write_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def train_file(tmp_path_factory) -> Path:
    return write_rows(tmp_path_factory.mktemp("data") / "train.parquet", make_rows(64))


@pytest.fixture(scope="session")
def val_file(tmp_path_factory) -> Path:
    return write_rows(tmp_path_factory.mktemp("data") / "val.parquet", make_rows(70)[64:])


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    ferl._plugins.REGISTRY.estimators.clear()
    ferl._plugins.REGISTRY.losses.clear()


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status: int = 0) -> Output:
        capfd.readouterr()
        actual = ferl.cli([str(argument) for argument in arguments])
        output = Output(*capfd.readouterr())
        assert actual == status, output.err
        assert "panicked" not in output.err
        return output

    return run


@pytest.fixture
def settings(model, train_file, val_file, device, tmp_path):
    """One GRPO step on 4 prompts x 4 samples, in a folder of the given name."""

    def make(name: str = "run") -> list[str]:
        return [
            f"model.path={model}",
            f"critic.model.path={model}",
            f"data.train_files={train_file}",
            f"data.val_files={val_file}",
            "data.train_batch_size=4",
            "data.max_prompt_length=256",
            "data.max_response_length=12",
            "data.seed=7",
            "rollout.n=4",
            "algorithm.adv_estimator=grpo",
            "actor.ppo_mini_batch_size=4",
            "actor.optim.lr=1e-3",
            f"custom_reward_function.path={REWARDS}",
            f"trainer.device={device}",
            *(["rollout.dtype=float32"] if device == "cuda" else []),
            "trainer.logger=[console]",
            "trainer.val_before_train=false",
            "trainer.total_training_steps=1",
            f"trainer.default_local_dir={tmp_path / name}",
            f"trainer.rollout_data_dir={tmp_path / name / 'rollouts'}",
            f"trainer.validation_data_dir={tmp_path / name / 'validation'}",
        ]

    return make


@pytest.fixture
def train(cli, settings, tmp_path):
    """Runs `ferl train` with `settings`, followed by the given arguments, which win."""

    def run(*arguments: str, name: str = "run", status: int = 0) -> Run:
        output = cli("train", *settings(name), *arguments, status=status)
        return Run(output.out, output.err, tmp_path / name)

    return run
