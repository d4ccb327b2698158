"""A run that is stopped and resumed ends like one that was not."""

import os
import signal
import subprocess

import pytest

from support.data import make_rows, write_rows
from support.runs import (
    DAPO,
    FERL,
    KL_LOSS,
    LORA,
    PPO,
    SPIN,
    Run,
    assert_same_weights,
    snapshot,
    steps,
)

METHODS = {
    "grpo": [*KL_LOSS, "actor.shuffle=true", "actor.ppo_mini_batch_size=2"],
    "ppo": [
        *PPO,
        "algorithm.use_kl_in_reward=true",
        "algorithm.kl_ctrl.type=adaptive",
        "algorithm.kl_ctrl.horizon=20",
    ],
    "dapo": DAPO,
    "spin": [*SPIN, "trainer.ref_update_freq=2"],
    "lora": [*LORA, *KL_LOSS],
    "bfloat16": ["rollout.dtype=bfloat16"],
}


@pytest.mark.parametrize("method", METHODS)
def test_resume_from_a_path(train, tmp_path, method):
    # With three steps to an epoch, the resumed run crosses into a new order of the data.
    common = [
        *METHODS[method],
        steps(5),
        f"data.train_files={write_rows(tmp_path / 'twelve.jsonl', make_rows(12))}",
        "actor.optim.lr_scheduler_type=cosine",
        "trainer.save_freq=2",
    ]
    whole = train(*common, name="whole")
    resumed = train(
        *common,
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={whole.checkpoint(2)}",
        name="resumed",
    )
    assert list(resumed.metrics) == [3, 4, 5]
    assert_same_weights(whole, resumed)


def test_ctrl_c_saves_and_the_same_command_goes_on(train, settings, tmp_path):
    endless = "trainer.total_epochs=100000"
    with subprocess.Popen(
        [FERL, "train", *settings("stopped"), endless, steps(100000)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as child:
        try:
            assert child.stdout.readline(), child.stderr.read()
            # As a terminal does, so the reward's processes get the signal too.
            os.killpg(child.pid, signal.SIGINT)
            stopped = Run(*child.communicate(timeout=120), tmp_path / "stopped")
        finally:
            child.kill()
    assert child.returncode == 130, stopped.err
    assert "Traceback" not in stopped.err

    last = stopped.latest + 2
    resumed = train(endless, steps(last), name="stopped")
    assert list(resumed.metrics) == list(range(1, last + 1))
    assert_same_weights(resumed, train(endless, steps(last), name="whole"))


def test_a_finished_run_says_how_to_go_on_or_start_afresh(train):
    before = snapshot(train().checkpoint())
    again = train()
    assert "trainer.total_training_steps" in again.err
    assert "trainer.resume_mode=disable" in again.err
    assert list(again.metrics) == [1]
    assert snapshot(again.checkpoint()) == before
    assert_same_weights(train(steps(3)), train(steps(3), name="whole"))


def test_resume_mode_disable_starts_from_the_model(train):
    first = train().samples(1)
    again = train("trainer.resume_mode=disable", steps(2))
    assert [s["log_probs"] for s in again.samples(1)] == [s["log_probs"] for s in first]
    assert_same_weights(again, train(steps(2), name="whole"))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("actor/huggingface/model.safetensors", truncate),
        ("actor/optimizer.safetensors", flip_a_bit),
        ("actor/optimizer.json", os.remove),
        ("checkpoint.json", truncate),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, name, damage):
    damage(train(steps(2), "trainer.save_freq=1").checkpoint(2) / name)
    resumed = train(steps(3))
    assert f"global_step_2 is damaged ({name}" in resumed.err
    assert "going on from step 1 instead" in resumed.err
    assert_same_weights(resumed, train(steps(3), name="whole"))


def test_with_no_whole_checkpoint_the_run_does_not_start_afresh(train):
    run = train()
    truncate(run.model() / "model.safetensors")
    before = snapshot(run.folder)
    assert "no checkpoint can be resumed" in train(steps(2), status=1).err
    assert snapshot(run.folder) == before


def test_a_folder_of_verls_checkpoints_is_refused_and_left_alone(train, tmp_path):
    folder = tmp_path / "run"
    actor = folder / "global_step_5" / "actor"
    (actor / "huggingface").mkdir(parents=True)
    for kind in ("model", "optim", "extra_state"):
        (actor / f"{kind}_world_size_1_rank_0.pt").write_bytes(b"verl")
    (actor / "fsdp_config.json").write_text('{"FSDP_version": 1, "world_size": 1}')
    (actor.parent / "data.pt").write_bytes(b"verl")
    (folder / "latest_checkpointed_iteration.txt").write_text("5")
    before = snapshot(folder)

    for mode in ("auto", "disable"):
        assert "verl.model_merger" in train(f"trainer.resume_mode={mode}", status=1).err
        assert snapshot(folder) == before


def test_the_thread_count_does_not_change_the_weights(train):
    one, two = (train(steps(2), f"trainer.num_threads={n}", name=str(n)) for n in (1, 2))
    assert_same_weights(one, two)
