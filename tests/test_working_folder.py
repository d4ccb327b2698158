"""Files in the working folder that are named like Python's own modules hide nothing."""

import subprocess
import sys

from ferl._startup import module_command
from support.shadows import plant_shadows

# What Python itself imports in order to obey `-m`, before any line of ferl runs.
RUNPY_NEEDS = {
    *("collections", "contextlib", "functools", "importlib", "keyword", "operator", "reprlib"),
    *("runpy", "types", "warnings", "linecache", "threading"),
}


def test_a_reward_process_finds_the_standard_modules_and_also_the_users(train, tmp_path):
    plant_shadows(tmp_path)
    (tmp_path / "helpers.py").write_text("SCORE = 0.25")
    (tmp_path / "reward.py").write_text(
        "import secrets, helpers\ndef compute_score(**_): return helpers.SCORE"
    )
    run = train("custom_reward_function.path=reward.py", "reward.num_workers=1")
    assert run.metrics[1]["critic/score/mean"] == 0.25


def test_a_users_module_wins_over_an_installed_one(train, tmp_path):
    (tmp_path / "safetensors.py").write_text("SCORE = 0.25")
    (tmp_path / "reward.py").write_text(
        "def compute_score(**_):\n    import safetensors\n    return safetensors.SCORE"
    )
    run = train("custom_reward_function.path=reward.py", "reward.num_workers=1")
    assert run.metrics[1]["critic/score/mean"] == 0.25


def test_a_module_gets_its_arguments_as_with_dash_m(tmp_path):
    plant_shadows(tmp_path)
    (tmp_path / "mine.py").write_text("import json, sys; print(__name__, json.dumps(sys.argv[1:]))")
    printed = subprocess.check_output([*module_command("mine"), "a b", "-c"], cwd=tmp_path)
    assert printed == b'__main__ ["a b", "-c"]\n'


def test_the_command_runs_with_dash_m(tmp_path):
    plant_shadows(tmp_path, but=RUNPY_NEEDS)
    printed = subprocess.check_output([sys.executable, "-m", "ferl", "--version"], cwd=tmp_path)
    assert printed.startswith(b"ferl ")
