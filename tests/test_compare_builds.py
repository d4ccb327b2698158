"""`make compare` finds the smallest change, and nothing else."""

import os
import shutil
from pathlib import Path

import compare_builds
import ferl

# Flips the lowest bit of the checkpoint's last f32.
PLANTED = """
def cli(argv, cli=cli):
    status = cli(argv)
    with open("run/global_step_2/actor/huggingface/model.safetensors", "r+b") as file:
        data = bytearray(file.read())
        data[-4] ^= 1
        file.seek(0)
        file.write(data)
    return status
"""


def test_it_finds_one_planted_bit(tmp_path, capsys):
    package, planted = Path(ferl.__file__).parent, tmp_path / "ferl"
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, planted, copy_function=os.symlink, ignore=skipped)
    (planted / "__init__.py").unlink()
    (planted / "__init__.py").write_text((package / "__init__.py").read_text() + PLANTED)

    assert compare_builds.main([str(package.parent), str(tmp_path), "--cases", "qwen3"]) == 1
    verdict, difference, total = capsys.readouterr().out.splitlines()
    assert verdict.startswith("qwen3: DIFFERS") and total == "1 of 1 cases differ"
    assert "global_step_2/actor/huggingface/model.safetensors" in difference
    assert "[lm_head.weight] differs in 1 of 20480 values" in difference
    assert "[319, 63] was" in difference
