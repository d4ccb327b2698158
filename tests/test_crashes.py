"""A run that is killed, or whose disk fills, goes on to the end of an undisturbed one."""

import itertools
import os
import random
import shutil
import signal
import statistics
import subprocess

import pytest

from support import crashes
from support.data import read_lines
from support.runs import PPO, Run, assert_same_weights, snapshot, steps

KEEP_ONE = [
    "reward.num_workers=1",
    "trainer.num_threads=1",
    "trainer.save_freq=1",
    "trainer.max_actor_ckpt_to_keep=1",
    "trainer.max_critic_ckpt_to_keep=1",
]


@pytest.fixture(scope="module")
def victims(tmp_path_factory):
    with crashes.start(tmp_path_factory.mktemp("victims")) as started:
        yield started


def history(run: Run) -> list[tuple[int, dict]]:
    """Each line of metrics.jsonl, but for the figures that depend on the machine."""

    def repeatable(data: dict) -> dict:
        return {key: data[key] for key in data if not key.startswith(("timing_s/", "perf/"))}

    lines = read_lines(run.folder / "metrics.jsonl")
    return [(line["step"], repeatable(line["data"])) for line in lines]


def assert_undisturbed(run: Run, whole: Run) -> None:
    def records(run: Run) -> dict:
        files = run.folder.glob("*/[0-9]*.jsonl")
        return {file.relative_to(run.folder): file.read_bytes() for file in files}

    assert_same_weights(run, whole)
    assert history(run) == history(whole)
    assert records(run) == records(whole)
    assert set(os.listdir(run.folder)) - {"superseded"} == set(os.listdir(whole.folder))


@pytest.mark.slow
def test_fifty_kills_at_random_moments(victims, train, settings, tmp_path):
    """Every other kill is at a change to the folder, and the rest up to a step after one."""
    common = [
        *PPO,
        *KEEP_ONE,
        "algorithm.use_kl_in_reward=true",
        "algorithm.kl_ctrl.type=adaptive",
        "algorithm.kl_ctrl.horizon=200",
        "trainer.val_before_train=true",
        "trainer.test_freq=2",
        "trainer.total_epochs=100000",
    ]
    step_s = statistics.median(train(*common, steps(4), name="whole").series("timing_s/step"))
    folder, chance, in_saves = tmp_path / "run", random.Random(0), 0
    for number in range(50):
        kill = crashes.kill(folder, chance.randint(1, 150), number % 2 * chance.random() * step_s)
        status, output = victims.run(["train", *settings(), *common, steps(100000)], kill)
        assert status == -signal.SIGKILL, output
        assert "damaged" not in output
        in_saves += (folder / ".checkpoint.partial").exists()
    reached = Run("", "", folder).latest
    assert in_saves >= 10 and reached >= 10

    last = steps(reached + 4 - reached % 2)
    assert_undisturbed(train(*common, last), train(*common, last, name="straight"))
    print(f"{in_saves} of the kills fell in a save, and the run had reached step {reached}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "failure"), [(crashes.kill, -signal.SIGKILL), (crashes.fill, 1)], ids=["kill", "fill"]
)
def test_a_fault_at_each_change_to_the_folder(victims, train, settings, tmp_path, fault, failure):
    """From a resume's first write to the removal of the only other checkpoint."""
    whole, first = train(*KEEP_ONE, steps(3), name="whole"), train(*KEEP_ONE, name="first")
    folder, resumed_from = tmp_path / "run", []
    for change in itertools.count(1):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(first.folder, folder)
        arguments = ["train", *settings(), *KEEP_ONE, steps(2)]
        status, output = victims.run(arguments, fault(folder, change))
        if status == 0:
            break
        assert status == failure, output
        assert fault is crashes.kill or "free some disk space" in output

        resumed_from.append(max(Run("", "", folder).saved_steps()))
        resumed = train(*KEEP_ONE, steps(3))
        assert f"after step {resumed_from[-1]}" in resumed.err and "warning" not in resumed.err
        assert_undisturbed(resumed, whole)
    assert set(resumed_from) == {1, 2} and change > 30
    print(f"{change - 1} changes")


def test_a_full_disk_in_the_second_save_spares_the_first(victims, train, settings, tmp_path):
    before = snapshot(train(*KEEP_ONE).checkpoint())
    arguments = ["train", *settings(), *KEEP_ONE, steps(3)]
    status, output = victims.run(arguments, crashes.fill(tmp_path / "run/.checkpoint.partial", 6))
    assert status == 1 and "No space left on device" in output
    assert "The last good checkpoint is of step 1" in output
    assert snapshot(tmp_path / "run" / "global_step_1") == before

    resumed = train(*KEEP_ONE, steps(3))
    assert "had reached step 2, and goes on from its checkpoint of step 1" in resumed.err
    assert_undisturbed(resumed, train(*KEEP_ONE, steps(3), name="whole"))


def test_a_step_that_cannot_be_logged_is_still_saved(victims, train, settings, tmp_path):
    fill = crashes.fill(tmp_path / "run" / "metrics.jsonl", 2)
    status, output = victims.run(["train", *settings(), steps(3)], fill)
    assert status == 1 and "cannot write the metrics" in output
    assert read_lines(tmp_path / "run" / "metrics.jsonl") == []
    assert_undisturbed(train(steps(3)), train(steps(3), name="whole"))


def test_a_disk_with_no_room_for_a_checkpoint_is_named_at_the_start(victims, settings, tmp_path):
    def output(*arguments):
        return victims.run(
            ["train", "--dry-run", *settings(), *arguments], crashes.fill(tmp_path, 0)
        )

    assert "make room before the first save" in output()[1]
    assert "make room" not in output("trainer.save_last=false")[1]


@pytest.mark.slow
def test_a_real_disk_that_fills_once(train, settings, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, disk]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode != 0:
        pytest.skip("this machine allows no mount namespace")

    with crashes.start(tmp_path, launcher) as victims:
        arguments = ["train", *settings("disk/run"), *KEEP_ONE]
        assert victims.run(arguments)[0] == 0
        ballast = victims.seen_from_outside(disk) / "ballast"
        ballast.write_bytes(bytes(shutil.disk_usage(ballast.parent).free - 300_000))
        status, output = victims.run([*arguments, steps(3)])
        assert status == 1 and "make room before the first save" in output
        assert "No space left on device" in output and "checkpoint is of step 1" in output

        ballast.unlink()
        assert victims.run([*arguments, steps(3)])[0] == 0
        run = Run("", "", shutil.copytree(ballast.with_name("run"), tmp_path / "copy"))
    assert_undisturbed(run, train(*KEEP_ONE, steps(3), name="whole"))
