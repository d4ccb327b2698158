"""The demo's data and script, on a tiny model."""

import os
import runpy
import shutil
import subprocess
from pathlib import Path

from support.data import read_lines
from support.runs import FERL

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
TASK = runpy.run_path(str(EXAMPLES / "word_problems.py"))


def test_held_out_problems_share_no_fact_with_training(tmp_path):
    def facts(name):
        rows = read_lines(tmp_path / f"{name}.jsonl")
        assert len({row["prompt"][0]["content"] for row in rows}) == len(rows) >= 200
        texts = (f"{r['prompt'][0]['content']} {r['reward_model']['ground_truth']}" for r in rows)
        return {tuple(sorted(TASK["numbers_in"](text))) for text in texts}

    TASK["write_datasets"](tmp_path)
    train, test = facts("train"), facts("test")
    assert not train & test
    assert all(c in (a + b, a * b) and a != b for a, b, c in train | test)


def test_only_the_last_number_is_rewarded():
    score = TASK["compute_score"]
    assert score("3 + 4 = 7.", "7") == {"score": 1, "acc": 1, "mentioned": 1}
    assert score("7, or 17", "7") == {"score": 0, "acc": 0, "mentioned": 1}
    assert score("7.5", "7") == score("", "7") == {"score": 0, "acc": 0, "mentioned": 0}


def test_the_script_ends_on_its_report(model, tmp_path):
    script = shutil.copytree(EXAMPLES, tmp_path / "examples") / "demo" / "run.sh"
    result = subprocess.run(
        [script, f"model.path={model}", "trainer.total_training_steps=1", "trainer.device=cpu"],
        env=os.environ | {"PATH": f"{FERL.parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "200 held-out problems" in result.stdout
    [page] = tmp_path.glob("runs/grpo-*/report.html")
    assert result.stderr.splitlines()[-1].startswith(f"Wrote {page.relative_to(tmp_path)}")
    assert '"training":{"recordedSteps":1' in page.read_text()
