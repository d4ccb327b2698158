"""Whatever becomes of a run, it loses neither the user's files nor its own progress."""

import json
import os
import signal
import subprocess

import pytest

import ferl
from support.runs import FERL, PPO, REWARDS, Run, assert_same_weights, snapshot, steps

ACCURACY = "val-core/toy/acc/mean@1"


def test_starting_afresh_keeps_the_earlier_run(train):
    first = train(steps(2), "trainer.val_before_train=true")
    samples, validation, metrics = first.samples(2), first.validation(0), first.metrics

    again = train("trainer.resume_mode=disable", "rollout.seed=1")
    assert "superseded" in again.err
    assert (again.saved_steps(), list(again.metrics)) == ([1], [1])
    assert [file.name for file in again.folder.glob("*/[0-9].jsonl")] == ["1.jsonl"]

    earlier = Run("", "", again.folder / "superseded" / "1")
    assert (earlier.latest, earlier.saved_steps(), earlier.metrics) == (2, [2], metrics)
    for name, step, lines in [("rollouts", 2, samples), ("validation", 0, validation)]:
        text = (again.folder / name / "superseded" / "1" / f"{step}.jsonl").read_bytes()
        assert list(map(json.loads, text.splitlines())) == lines


def test_steps_that_were_logged_but_not_saved_are_kept(train):
    metrics = train(steps(3), "trainer.save_freq=2", "trainer.save_last=false").metrics
    resumed = train(steps(4), "actor.optim.lr=1e-4")
    assert list(resumed.metrics) == [1, 2, 3, 4]
    assert Run("", "", resumed.folder / "superseded" / "1").metrics == metrics
    assert os.listdir(resumed.folder / "rollouts" / "superseded" / "1") == ["3.jsonl"]


def test_a_plain_resume_sets_nothing_aside(train):
    train("trainer.val_before_train=true")
    assert not list(train(steps(2)).folder.rglob("superseded"))


def test_the_users_own_settings_file_survives(train, tmp_path):
    file, text = tmp_path / "run" / "settings.yaml", "# Mine.\nrollout: {top_k: 50}\n"
    file.parent.mkdir()
    file.write_text(text)
    assert (train(file).folder / "superseded" / "1" / "settings.yaml").read_text() == text


def test_evaluating_with_a_runs_settings_keeps_its_validation(train, cli):
    run = train("trainer.val_before_train=true")
    before = (run.folder / "validation" / "0.jsonl").read_bytes()
    cli(
        "eval", run.folder / "settings.yaml", f"trainer.validation_data_dir={run.folder}/validation"
    )
    assert (run.folder / "validation" / "superseded" / "1" / "0.jsonl").read_bytes() == before


def test_validating_alone_moves_no_checkpoint(train):
    run = train()
    (run.folder / "settings.yaml").unlink()
    assert train("trainer.val_only=true", "trainer.resume_mode=disable").saved_steps() == [1]


def test_a_checkpoint_behind_a_link_is_still_the_runs_own(train, tmp_path):
    checkpoint = train().checkpoint()
    checkpoint.symlink_to(checkpoint.rename(tmp_path / "on_another_disk"))
    resumed = train(steps(2))
    assert (list(resumed.metrics), resumed.saved_steps()) == ([1, 2], [1, 2])


def test_diverged_weights_do_not_replace_the_last_good_checkpoint(train):
    good = train().checkpoint()
    before = snapshot(good)
    diverged = train(steps(9), "actor.optim.lr=1e30", "trainer.max_actor_ckpt_to_keep=1", status=1)
    assert "earlier checkpoint" in diverged.err
    assert snapshot(good) == before


@pytest.mark.parametrize(
    ("rate", "saving"),
    [
        ("1e30", ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]),
        ("1e4", ["trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]),
        ("1e30", ["trainer.rolling_save_s=1e-9", "trainer.save_last=false"]),
    ],
)
def test_no_pruning_removes_the_last_good_checkpoint(train, rate, saving):
    train(steps(3), *saving)
    diverged = train(steps(30), f"actor.optim.lr={rate}", *saving, status=1)
    assert "Finished" not in diverged.err and max(diverged.metrics) < 12
    good = diverged.err.partition("trainer.resume_from_path=")[2].split()[0]
    assert "diverged" in (diverged.folder / "error.txt").read_text()

    step = int(good.rpartition("_")[2])
    assert diverged.metrics[step + 1]["actor/grad_norm"] > 0
    named = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={good}"]
    assert train(steps(step + 1), *named).metrics[step + 1]["actor/grad_norm"] > 0


def test_pruning_deletes_nothing_behind_a_link(train, tmp_path):
    keep = [*PPO, "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    checkpoint = train(*keep, steps(2)).checkpoint()
    checkpoint.symlink_to(checkpoint.rename(tmp_path / "archive"))
    before = snapshot(tmp_path / "archive")
    assert train(*keep, steps(4)).saved_steps() == [2, 3, 4]
    assert train(*keep, steps(5), "trainer.max_critic_ckpt_to_keep=1").saved_steps() == [4, 5]
    assert snapshot(tmp_path / "archive") == before


def test_an_estimator_that_fails_late_costs_no_step(train):
    calls = []

    @ferl.register_adv_est("flaky")
    def flaky(token_level_rewards, response_mask):
        calls.append(None)
        if len(calls) == 3:
            raise ConnectionError("try again")
        advantages = token_level_rewards.sum(-1, keepdim=True) * response_mask
        return advantages, advantages

    common = [
        steps(4),
        "algorithm.adv_estimator=flaky",
        "algorithm.use_kl_in_reward=true",
        "algorithm.kl_ctrl.type=adaptive",
        "algorithm.kl_ctrl.horizon=20",
    ]
    assert train(*common, status=1).saved_steps() == [2]
    assert_same_weights(train(*common), train(*common, name="whole"))


def test_each_model_keeps_its_own_number_of_checkpoints(train):
    keep = ["trainer.max_actor_ckpt_to_keep=3", "trainer.max_critic_ckpt_to_keep=2"]
    run = train(*PPO, steps(4), "trainer.save_freq=1", *keep)
    assert run.saved_steps() == [2, 3, 4]
    assert sorted(run.folder.glob("*/critic")) == [run.checkpoint(n) / "critic" for n in (3, 4)]


@pytest.mark.parametrize("last", [1, 2])
def test_an_interrupted_validation_is_repeated_once(train, tmp_path, last):
    file = tmp_path / "interrupting.py"
    (tmp_path / "armed").touch()
    file.write_text(
        "import os, runpy, time\n"
        f"honest = runpy.run_path({str(REWARDS)!r})['compute_score']\n"
        "def compute_score(**arguments):\n"
        "    if arguments['ground_truth'] == '64' and os.path.exists('armed'):\n"
        f"        os.kill({os.getpid()}, {signal.SIGINT.value})\n"
        "        time.sleep(60)\n"
        "    return honest(**arguments)\n"
    )
    common = [steps(last), "trainer.test_freq=1", f"custom_reward_function.path={file}"]
    stopped = train(*common, status=130)
    (tmp_path / "armed").unlink()
    assert stopped.saved_steps() == [1]
    assert "Step 1 will be validated when the run is resumed" in stopped.err

    resumed, whole = train(*common), train(*common, name="whole")
    assert resumed.validation(1) == whole.validation(1)
    assert resumed.series(ACCURACY) == whole.series(ACCURACY)
    assert_same_weights(resumed, whole)
    assert "already finished" in train(*common).err


@pytest.mark.parametrize("shared", ["trainer.default_local_dir", "trainer.rollout_data_dir"])
def test_a_second_run_is_refused_the_folder(train, settings, tmp_path, shared):
    folder = tmp_path / "run" / ("rollouts" if "rollout" in shared else "")
    second = []

    @ferl.register_adv_est("starting_another")
    def starting_another(token_level_rewards, response_mask):
        before = snapshot(tmp_path / "run")
        command = [FERL, "train", *settings("second"), f"{shared}={folder}"]
        second.append(subprocess.run(command, capture_output=True, text=True))
        assert snapshot(tmp_path / "run") == before
        return token_level_rewards, token_level_rewards

    train("algorithm.adv_estimator=starting_another")
    assert second[0].returncode == 1
    assert "another run is using this folder" in second[0].stderr and shared in second[0].stderr


def test_a_run_that_came_and_went_while_this_one_planned_is_not_overwritten(train, tmp_path):
    other, file = train(name="other").folder, tmp_path / "slow_to_load.py"
    file.write_text(
        "import os\n"
        f"if os.path.exists({str(other)!r}):\n"
        f"    os.rename({str(other)!r}, {str(tmp_path / 'run')!r})\n"
        "def compute_score(**_):\n"
        "    return 0.0\n"
    )
    run = train(f"custom_reward_function.path={file}", status=1)
    assert "another run" in run.err and run.saved_steps() == [1]
