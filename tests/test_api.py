"""The Python API gives what the command gives, from values in memory."""

import asyncio
import contextlib
import dataclasses
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import pytest
import torch
import yaml

import ferl
from support import oracle, rewards
from support.data import make_rows
from support.runs import Run, assert_same_weights, read_tensors

NO_FILES = ["data.train_files=null", "data.val_files=null"]
NO_REWARD_FILE = "custom_reward_function.path=null"


def left_by(result: ferl.Result) -> Run:
    return Run("", "", result.folder)


def python(program: str, **environment) -> subprocess.CompletedProcess:
    command = [sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_importing_the_package_loads_neither_torch_nor_the_native_module():
    loaded = python("import sys, ferl; print(*sys.modules)").stdout.split()
    assert "ferl" in loaded
    assert not {"torch", "numpy", "huggingface_hub", "ferl._native"} & set(loaded)


@pytest.mark.parametrize(
    ("torch_source", "cause"),
    [("__version__ = '2.1.1'", "2.1.1 is installed"), ("import an_absent_part", "not import")],
)
def test_the_wrong_torch_is_explained(tmp_path, torch_source, cause):
    (tmp_path / "torch.py").write_text(torch_source)
    result = python("from ferl.__main__ import main; main()", PYTHONPATH=str(tmp_path))
    error, hint = result.stderr.splitlines()
    assert result.returncode == 1
    assert "torch 2.11" in error
    assert cause in error
    assert "pip install" in hint


def test_the_version_is_the_commands(cli):
    assert cli("--version").out == f"ferl {ferl.__version__}\n"


def test_a_result_describes_the_run(settings, tmp_path):
    result = ferl.train(None, *settings(), "trainer.total_training_steps=2")
    assert (result.step, result.ending, result.folder) == (2, "finished", tmp_path / "run")
    assert result.checkpoint == tmp_path / "run" / "global_step_2"
    assert result.metrics == left_by(result).metrics[2]
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.step = 3
    again = ferl.train(None, *settings(), "trainer.total_training_steps=2")
    assert again.ending == "already_finished"


def test_each_source_of_settings_wins_over_the_one_before(settings, tmp_path, capsys):
    config = tmp_path / "run.yaml"
    config.write_text("actor: {clip_ratio_low: 0.11, tau_pos: 1.1, tau_neg: 1.1, dpo_beta: 1.1}")
    values = {
        "actor_rollout_ref": {"actor": {"tau_pos": numpy.float32(1.5), "tau_neg": 1.5}},
        "actor.ppo_epochs": numpy.int64(3),
        "trainer.resume_from_path": Path("a/b"),
    }
    result = ferl.train(
        values, *settings(), "actor.tau_neg=2", config=config, recipe="dapo", dry_run=True
    )
    resolved = yaml.safe_load(capsys.readouterr().out)
    keys = ["clip_ratio_high", "clip_ratio_low", "dpo_beta", "tau_pos", "tau_neg", "ppo_epochs"]
    assert [resolved["actor"][key] for key in keys] == [0.28, 0.11, 1.1, 1.5, 2, 3]
    assert (result.ending, result.folder) == ("dry_run", None)


def as_frame(rows):
    frame = pytest.importorskip("pandas").DataFrame(rows)
    # As `read_parquet` gives lists and missing values.
    return frame.assign(prompt=frame["prompt"].map(numpy.array), images=numpy.nan)


def as_dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize("convert", [list, iter, as_frame, as_dataset])
def test_rows_in_memory_train_as_a_file_does(train, settings, convert):
    result = ferl.train(None, *settings("memory"), *NO_FILES, train_data=convert(make_rows(64)))
    assert_same_weights(train(), left_by(result))


async def slow_score(**sample):
    await asyncio.sleep(0.001)
    return rewards.compute_score(**sample)


def score_all(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(rewards.compute_score, data_sources, solution_strs, ground_truths))


@pytest.mark.parametrize("reward", [rewards.compute_score, slow_score, score_all])
def test_a_callable_scores_as_a_file_does(train, settings, reward):
    result = ferl.train(None, *settings("callable"), NO_REWARD_FILE, reward=reward)
    assert_same_weights(train(), left_by(result))


def test_a_callable_reaches_verls_scorers(settings):
    def reward(ground_truth, **_):
        from verl.utils.reward_score import gsm8k

        return gsm8k.compute_score("#### 64", ground_truth)

    result = ferl.evaluate(None, *settings(), NO_REWARD_FILE, reward=reward)
    assert result.metrics["val-core/toy/acc/mean@1"] == pytest.approx(1 / 6)
    assert result.folder is None


def test_sft_then_export_then_log_probs(model, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    values = {
        "model.path": model,
        "data.train_batch_size": 2,
        "trainer": {"total_epochs": 1, "device": "cpu", "default_local_dir": tmp_path / "sft"},
    }
    result = ferl.sft(values, train_data=[{"messages": chat}] * 4)
    assert result.step == 2

    exported = ferl.export(result.folder, tmp_path / "exported")
    torch.testing.assert_close(read_tensors(exported), read_tensors(left_by(result).model()))

    sample = {"prompt_ids": [5, 6, 7], "response_ids": [8, 9]}
    actual = ferl.log_probs(exported, torch.tensor([[5, 6, 7]]), [[8, 9]], temperature=0.5)
    oracle.assert_log_probs(oracle.load(exported), [sample], 0.5, actual=actual)


def test_an_error_lists_every_problem(settings):
    with pytest.raises(ferl.FerlError, match="weight_decay") as raised:
        ferl.train({"actor.optim.weight_decy": 0}, *settings(), "data.train_files=absent.json")
    subjects = [problem.subject for problem in raised.value.problems]
    assert subjects == ["actor.optim.weight_decy", "data.train_files"]
    assert pickle.loads(pickle.dumps(raised.value)).problems == raised.value.problems


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": "run.yaml"}, "config="),
        ({"settings": {"actor.optim.lr": object()}}, "actor.optim.lr: holds"),
        ({"train_data": "train.parquet"}, "data.train_files"),
        ({"train_data": {"train": []}}, "one split"),
        ({"train_data": [{}, "text"]}, "train_data, row 2"),
        ({"val_data": [{"answer": {1, 2}}]}, "val_data, row 1: column `answer`"),
    ],
)
def test_values_of_the_wrong_kind_are_named(arguments, message):
    with pytest.raises(ferl.FerlError, match=message):
        ferl.train(**arguments)


@pytest.mark.parametrize("ids", [[1, 2], [[-1]], [[0.5]], [[10**6]], [[]]])
def test_log_probs_refuses_what_are_not_token_ids(model, ids):
    with pytest.raises(ferl.FerlError, match="ids"):
        ferl.log_probs(model, ids, [[1]])


def test_output_follows_sys_stdout_as_in_a_notebook(settings, capfd):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        ferl.train(None, *settings())
    assert out.getvalue().startswith("step:1 - ")
    assert "Finished" in err.getvalue()
    assert capfd.readouterr() == ("", "")


def signalling_at_step_2(number: int):
    calls = iter(range(10**9))

    def reward(**sample):
        if next(calls) == 16:
            os.kill(os.getpid(), number)
        return rewards.compute_score(**sample)

    return reward


ENDLESS = [NO_REWARD_FILE, "trainer.total_epochs=1000", "trainer.total_training_steps=1000"]


def test_ctrl_c_saves_returns_and_gives_the_handler_back(settings):
    before = signal.getsignal(signal.SIGINT)
    result = ferl.train(None, *settings(), *ENDLESS, reward=signalling_at_step_2(signal.SIGINT))
    assert result.ending == "interrupted"
    assert result.checkpoint.name == f"global_step_{result.step}"
    assert signal.getsignal(signal.SIGINT) is before


def test_sigterm_reaches_the_programs_handler_after_the_save(settings, tmp_path):
    saved = []
    before = signal.signal(signal.SIGTERM, lambda *_: saved.extend(tmp_path.glob("run/global*")))
    try:
        result = ferl.train(
            None, *settings(), *ENDLESS, reward=signalling_at_step_2(signal.SIGTERM)
        )
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved == [result.checkpoint]


def test_any_thread_can_train(settings):
    results = []
    thread = threading.Thread(target=lambda: results.append(ferl.train(None, *settings())))
    thread.start()
    thread.join()
    assert [result.ending for result in results] == ["finished"]
