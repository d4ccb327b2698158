"""No secret is stored, printed or sent. Each one here holds the word CANARY."""

import json
import os
import sys
from pathlib import Path

import pytest

import ferl
from support.runs import steps
from support.tracking import mlflow_client, mlflow_runs, offline_wandb

KWARGS = "+custom_reward_function.reward_kwargs"
# A run keeps a copy of this file, so it must not spell the word.
REWARD = """
import os

def compute_score(solution_str, ground_truth, judge, header, expanded, url, api_key, fails, **_):
    given = [judge, header, expanded, url, api_key]
    assert all("CAN" + "ARY" in value for value in given) and judge == os.environ["JUDGE"]
    if fails or ground_truth == "0":
        raise PermissionError(f"refused {given} and {os.environ['OTHER_TOKEN']}")
    return len(solution_str) % 3
"""


def leaks(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if b"CANARY" in path.read_bytes()]


@pytest.fixture
def secrets(monkeypatch, tmp_path_factory):
    """Sets the variables of a generation of secrets, and gives the arguments that use them."""
    reward = tmp_path_factory.mktemp("reward") / "reward.py"
    reward.write_text(REWARD)

    def make(generation: str, fails: bool = False) -> list[str]:
        for name in ("JUDGE", "CHAINED", "EXPANDED", "OTHER_TOKEN"):
            monkeypatch.setenv(name, f"CANARY{generation}{name.lower()}")
        arguments = [
            f"custom_reward_function.path={reward}",
            f"{KWARGS}.judge=${{oc.env:JUDGE}}",
            f"{KWARGS}.header=Key ${{mine}}",
            "+mine=${oc.env:CHAINED}",
            f"{KWARGS}.expanded={os.environ['EXPANDED']}",
            f"{KWARGS}.url=https://me:CANARY{generation}url@judge.invalid/v1",
            f"{KWARGS}.api_key=CANARY{generation}typed",
            f"{KWARGS}.fails={fails}",
            f"+ray_kwargs.ray_init.runtime_env.env_vars.ANY=CANARY{generation}ray",
            f"+ray_kwargs.ray_init._redis_password=CANARY{generation}inert",
            "+data.apply_chat_template_kwargs.unread=${oc.env:JUDGE}",
        ]
        monkeypatch.setattr(sys, "argv", ["ferl", "train", *arguments])
        return arguments

    return make


def test_a_run_with_every_logger_leaves_no_secret(train, cli, secrets, monkeypatch, tmp_path):
    client = mlflow_client(monkeypatch, tmp_path)
    monkeypatch.setenv("VERL_FILE_LOGGER_ROOT", str(tmp_path / "logs"))
    common = [
        "trainer.logger=[console,file,wandb,tensorboard,mlflow]",
        "trainer.test_freq=1",
        "trainer.log_val_generations=2",
        "data.shuffle=false",
        "reward.num_workers=1",
    ]
    with offline_wandb(monkeypatch, tmp_path):
        outputs = [
            train(*common, *secrets("1"), "--dry-run"),
            train(*common, *secrets("1")),
            resumed := train(*common, *secrets("2"), steps(2)),
            failed := train(*common, *secrets("3", fails=True), steps(3), status=1),
        ]
    outputs.append(cli("report", resumed.folder))

    assert "${oc.env:JUDGE}" in outputs[0].out
    assert resumed.err.count(" -> ") == 1 and resumed.latest == 2
    assert "PermissionError" in failed.err
    assert "PermissionError" in (tmp_path / "report.html").read_text()
    assert list(resumed.folder.glob("wandb/offline-run-*/*.wandb"))
    logged = mlflow_runs(client)["gsm8k"]
    assert logged.data.params["reward/custom_reward_function/reward_kwargs/judge"]
    assert logged.info.status == "FAILED"
    for output in outputs:
        assert "CANARY" not in output.out + output.err
    assert leaks(tmp_path) == []


def test_saved_settings_run_again_or_name_what_they_lack(train, cli, secrets, monkeypatch):
    arguments = secrets("4")
    saved = train(*arguments).folder / "settings.yaml"
    lacking = cli("train", saved, steps(2), status=1).err
    for key in ("reward_kwargs.api_key=", "reward_kwargs.url=", "env_vars.ANY="):
        assert key in lacking

    unsaved = [it for it in arguments if it.endswith(("typed", "/v1", "ray"))]
    assert "Step 2 is saved" in cli("train", saved, steps(2), *unsaved).err
    monkeypatch.delenv("EXPANDED")
    assert "variable EXPANDED" in cli("train", saved, steps(3), *unsaved, status=1).err


def test_a_value_from_python_and_its_error_are_hidden(settings, monkeypatch, capfd):
    monkeypatch.setenv("JUDGE", "CANARY5python")
    kwargs = {"custom_reward_function.reward_kwargs.value": os.environ["JUDGE"]}
    ferl.train(kwargs, *settings(), "custom_reward_function.name=constant", dry_run=True)
    assert "value: ${oc.env:JUDGE}" in capfd.readouterr().out
    with pytest.raises(ferl.FerlError) as raised:
        ferl.train({"rollout.top_k": os.environ["JUDGE"]}, *settings())
    assert "CANARY" not in repr(raised.value)


def test_a_report_does_not_spread_what_an_earlier_release_saved(cli, tmp_path):
    (records := tmp_path / "old" / "rollouts").mkdir(parents=True)
    saved = {
        "reward": {"custom_reward_function": {"reward_kwargs": {"judge": "id=CANARY6old", "n": 3}}},
        "ray_kwargs": {"ray_init": {"runtime_env": {"env_vars": {"A": "CANARY"}}}},
        "trainer": {"default_local_dir": "old", "rollout_data_dir": "old/rollouts"},
    }
    (records.parent / "settings.yaml").write_text(json.dumps(saved))
    record = {"uid": "a", "input": "?", "output": "!", "reward_error": "KeyError: CANARY6old"}
    (records / "1.jsonl").write_text(json.dumps(record) + "\n")
    cli("report", "old")
    page = (tmp_path / "report.html").read_text()
    assert "KeyError: " in page and "reward_kwargs.n" in page
    assert "CANARY" not in page
