"""A run knows whether a folder is its own, and what has changed since its checkpoint."""

import functools
from collections import Counter

import pytest

import ferl
from ferl._identity import checksum
from support.data import make_rows, read_lines, write_rows
from support.runs import REWARDS, Run, assert_same_weights, snapshot, steps

DEFAULT_FOLDER = "checkpoints/verl_examples/gsm8k"


@pytest.fixture
def unnamed(settings):
    """The tests' settings, without any folder."""
    return [line for line in settings() if not line.partition("=")[0].endswith("_dir")]


def drawn(run: Run, steps) -> list[str]:
    """Each step's rows, by their ground truths, which are their numbers."""
    groups = {sample["uid"]: sample["gts"] for step in steps for sample in run.samples(step)}
    return list(groups.values())


def test_an_unnamed_folder_is_refused_to_another_run(cli, unnamed, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", make_rows(8))
    common = ["train", *unnamed, f"data.train_files={rows}", "trainer.max_actor_ckpt_to_keep=1"]
    cli(*common)
    before = snapshot(tmp_path / DEFAULT_FOLDER)

    def refusal(*changes: str) -> str:
        error = cli(*common, steps(3), *changes, status=1).err
        assert "trainer.experiment_name" in error and "trainer.resume_mode=disable" in error
        assert snapshot(tmp_path / DEFAULT_FOLDER) == before
        return error

    other = write_rows(tmp_path / "other.jsonl", make_rows(12))
    assert "data.train_files" in refusal(f"data.train_files={other}")
    assert "actor.optim.lr: 0.001 -> 0.01" in refusal("actor.optim.lr=1e-2", "--dry-run")
    write_rows(rows, make_rows(16)[8:])
    assert "the training data" in refusal()

    write_rows(rows, make_rows(8))
    assert "after step 1" in cli(*common, steps(2), "trainer.num_threads=1").err
    assert "val-core" in cli(*common, "trainer.val_only=true").out
    named = [f"trainer.default_local_dir={DEFAULT_FOLDER}", "actor.optim.lr=1e-2"]
    assert "after step 2" in cli(*common, steps(3), *named).err


def test_a_loop_over_rewards_in_python_does_not_train_only_the_first(cli, unnamed):
    def scaled(scale, solution_str, **_):
        return scale * len(solution_str)

    def train(reward):
        return ferl.train(None, *unnamed, "custom_reward_function.path=null", reward=reward)

    class Scaled:
        def __init__(self, scale):
            self.scale, self.calls = scale, 0

        def __call__(self, **arguments):
            self.calls += 1
            return scaled(self.scale, **arguments)

    used = Scaled(1)
    used(solution_str="")
    assert checksum(used) == checksum(Scaled(1)) != checksum(Scaled(-1))
    assert checksum(functools.partial(scaled, "long")) != checksum(
        functools.partial(scaled, "short")
    )

    folder = train(functools.partial(scaled, 1)).folder
    assert "ferl.evaluate(config=RUN, reward=FUNCTION)" in cli("eval", folder, status=1).err
    assert train(functools.partial(scaled, 1)).ending == "already_finished"
    for other in (functools.partial(scaled, 2), lambda **_: 0.0):
        with pytest.raises(ferl.FerlError, match="the reward function"):
            train(other)


def test_training_nothing_with_other_settings_is_an_error(train):
    first = train(steps(2))
    before = snapshot(first.folder)
    assert "actor.optim.lr: 0.001 -> 0.5" in train(steps(2), "actor.optim.lr=0.5", status=1).err
    assert "total_training_steps: 2 -> 1" in train(status=1).err
    assert snapshot(first.folder) == before

    named = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={first.checkpoint()}"]
    assert "nothing to train" in train(steps(2), *named, name="elsewhere", status=1).err


@pytest.mark.parametrize("change", ["rows", "seed"])
def test_changed_data_starts_a_new_epoch(train, tmp_path, change):
    file = write_rows(tmp_path / "rows.jsonl", make_rows(8))
    common = [f"data.train_files={file}", "data.train_batch_size=2", "actor.ppo_mini_batch_size=2"]
    train(*common, steps(2))
    rows = 10 if change == "rows" else 8
    write_rows(file, make_rows(rows))
    epoch = range(3, 3 + rows // 2)
    one_epoch = ["trainer.total_epochs=1", "trainer.total_training_steps=null"]
    resumed = train(*common, *one_epoch, *(["data.seed=8"] if change == "seed" else []))
    assert resumed.latest == epoch[-1]
    assert "a new epoch begins" in resumed.err
    assert ("the training data" in resumed.err) == (change == "rows")
    assert sorted(map(int, drawn(resumed, epoch))) == list(range(rows))
    assert [resumed.metrics[step]["training/epoch"] for step in epoch] == [1] * len(epoch)


def test_epochs_count_prompts_when_the_batch_grows(train, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", make_rows(16))
    common = [f"data.train_files={file}", "trainer.total_epochs=2"]
    train(*common, steps(2))
    larger = [*common, "trainer.total_training_steps=null", "data.train_batch_size=8"]
    resumed = train(*larger)
    assert Counter(drawn(resumed, resumed.metrics)) == {str(row): 2 for row in range(16)}
    assert "already finished" in train(*larger).err


def test_a_changed_plugin_is_announced_and_each_version_is_kept(train, tmp_path):
    file, first = tmp_path / "grader.py", REWARDS.read_text()
    file.write_text(first)
    reward = f"custom_reward_function.path={file}"
    assert (train(reward).folder / "plugin_copies" / "grader.py").read_text() == first

    file.write_text(first + "\nEDITED = True\n")
    resumed = train(reward, steps(2))
    assert "grader.py has changed" in resumed.err
    copies = [folder / "grader.py" for folder in resumed.folder.rglob("plugin_copies")]
    assert {copy.read_text() for copy in copies} == {first, file.read_text()}


@pytest.mark.parametrize("phase", ["sampling", "update"])
def test_a_folder_that_is_renamed_keeps_the_one_history(train, tmp_path, phase):
    old, new, file = tmp_path / "run", tmp_path / "renamed", tmp_path / "renaming.py"
    file.write_text(
        "import contextlib, os, runpy\n"
        f"honest = runpy.run_path({str(REWARDS)!r})['compute_score']\n"
        "def compute_score(**arguments):\n"
        f"    if {phase == 'sampling'} and os.path.exists('run/rollouts/2.jsonl'):\n"
        "        with contextlib.suppress(FileNotFoundError):\n"
        "            os.rename('run', 'renamed')\n"
        "    return honest(**arguments)\n"
    )

    @ferl.register_adv_est("renaming")
    def renaming(token_level_rewards, response_mask):
        if phase == "update" and (old / "rollouts" / "2.jsonl").exists():
            old.rename(new)
        advantages = token_level_rewards.sum(-1, keepdim=True) * response_mask
        return advantages, advantages

    common = [steps(4), "algorithm.adv_estimator=renaming", f"custom_reward_function.path={file}"]
    assert f"it was moved to {new}" in train(*common, status=1).err
    assert not old.exists()
    assert [line["step"] for line in read_lines(new / "metrics.jsonl")] == [1, 2]
    assert "it was moved" in (new / "error.txt").read_text()

    resumed = train(*common, name="renamed")
    assert "after step 2" in resumed.err and not (new / "error.txt").exists()
    assert_same_weights(resumed, train(*common, name="whole"))
