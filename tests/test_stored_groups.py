"""The finished groups in an asynchronous run's checkpoint, and when a resume takes them.

`stored/format_2` is a run that a released ferl wrote. Never write it again. It was stopped after
step 1, which trained draws 1 to 3. Draw 0 waited for its reward, and draws 4 and 5 were finished.
`async_step_2.json` has the figures that the same release logged when it resumed the run.
"""

import json
import shutil
import zlib
from pathlib import Path

import pytest

from support.data import read_lines
from support.runs import Run, assert_same_weights, steps
from support.seeing import Row, Scene

STORED = Path(__file__).with_name("stored") / "format_2"
GROUPS = "groups/groups.jsonl"
ASYNC = "trainer.v1.trainer_mode=colocate_async"


@pytest.fixture
def resume(cli, tmp_path):
    """Goes on with a copy of the stored run."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "go").touch()

    def run(*arguments: str, status: int = 0) -> Run:
        records = "trainer.rollout_data_dir=async/rollouts"
        output = cli("train", "async/settings.yaml", records, *arguments, status=status)
        return Run(output.out, output.err, tmp_path / "async")

    return run


def manifest(checkpoint: Path) -> dict:
    return json.loads((checkpoint / "checkpoint.json").read_text())


def versions(run: Run, step: int) -> dict[int, set[int]]:
    """The versions of each draw's tokens."""
    found = {}
    for sample in run.samples(step):
        draw = int(sample["uid"].removeprefix("prompt-"))
        found.setdefault(draw, set()).update(sample["weight_versions"])
    return found


def test_a_run_of_format_2_trains_on_its_groups_as_they_are(resume):
    run = resume()
    assert "2 finished groups restored" in run.err and "warning" not in run.err
    assert versions(run, 2) == {0: {1}, 4: {0}, 5: {0}}
    groups = read_lines(run.checkpoint(1) / GROUPS)
    stored = [(it["sequences"][0], it["score"]) for group in groups for it in group["samples"]]
    for sample, (sequence, score) in zip(run.samples(2)[4:], stored, strict=True):
        assert (sample["response_ids"], sample["score"]) == (sequence["response"]["ids"], score)
        assert sample["log_probs"] == pytest.approx(sequence["log_probs"], rel=1e-7)
    expected = json.loads((STORED / "async_step_2.json").read_text())
    assert {key: run.metrics[2][key] for key in expected} == pytest.approx(expected, 1e-4, 1e-5)


def test_only_what_could_shape_a_group_has_it_sampled_again(resume, tmp_path):
    def is_restored(*changes: str) -> bool:
        summary = resume("--dry-run", *changes).err
        assert ("groups restored" in summary) != ("groups are sampled again" in summary)
        return "groups restored" in summary

    harmless = ["trainer.save_freq=5", "trainer.logger=[]", "rollout.max_num_seqs=2"]
    assert is_restored(steps(9), "data.val_files=rows.jsonl", *harmless)
    assert not is_restored("rollout.temperature=0.5")
    assert not is_restored("rollout.multi_turn.tool_timeout_s=1")
    with (tmp_path / "reward.py").open("a") as file:
        file.write("# Repaired.\n")
    assert not is_restored()


def test_the_modes_resume_each_other_and_no_prompt_is_lost_or_repeated(resume):
    run = resume("trainer.v1.trainer_mode=sync")
    assert versions(run, 2) == {0: {1}, 4: {1}, 5: {1}}
    assert manifest(run.checkpoint(2))["format"] == 1
    run = resume(ASYNC, steps(4))
    assert sorted([*versions(run, 3), *versions(run, 4)]) == list(range(6, 12))


def test_a_damaged_file_of_groups_is_a_damaged_checkpoint(resume, tmp_path):
    checkpoint = tmp_path / "async" / "global_step_1"
    whole = (checkpoint / GROUPS).read_bytes()
    (checkpoint / GROUPS).write_bytes(whole.replace(b'"score":0.9', b'"score":0.1'))
    assert f"is damaged ({GROUPS}: its checksum is wrong)" in resume(status=1).err

    # With a checksum that agrees, the group that names another row is still not trained on.
    other = whole.replace(b'"draw":4', b'"draw":0')
    (checkpoint / GROUPS).write_bytes(other)
    listed = manifest(checkpoint)
    listed["files"][GROUPS]["crc32"] = zlib.crc32(other)
    (checkpoint / "checkpoint.json").write_text(json.dumps(listed))
    run = resume()
    assert "1 finished group of the checkpoint had to be sampled again" in run.err
    assert versions(run, 2) == {0: {1}, 4: {1}, 5: {0}}


AT_ONCE = """
import asyncio, os, zlib

async def compute_score(solution_str, **_):
    with open("calls", "a") as file:
        file.write(".")
    while os.path.getsize("calls") < 12:
        await asyncio.sleep(0.005)
    return zlib.crc32(solution_str.encode()) % 10
"""


@pytest.mark.slow
def test_groups_come_back_with_the_images_of_their_tools(train, vision_model, tmp_path):
    rows = [Row("Look for <image> in the album.", (3,), "tool_agent")] * 2
    scene = Scene(vision_model("qwen3_vl"), rows, tmp_path)
    # The responses of both steps are scored together, so the second's wait in the first checkpoint.
    (tmp_path / "at_once.py").write_text(AT_ONCE)
    settings = [*scene.settings(), "custom_reward_function.path=at_once.py", ASYNC, steps(2)]
    whole = train(*settings, "trainer.save_freq=1", name="whole")
    assert manifest(whole.checkpoint(1))["format"] == 2
    assert read_lines(whole.checkpoint(1) / "groups" / "media.jsonl")

    # The tool can no longer show its pictures, so they must come from the checkpoint.
    for number in range(3):
        (tmp_path / f"{number}.png").unlink()
    start = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={whole.checkpoint(1)}"]
    resumed = train(*settings, *start)
    assert resumed.samples(2) == whole.samples(2)
    assert_same_weights(resumed, whole)
