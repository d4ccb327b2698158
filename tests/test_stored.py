"""Run folders that a released ferl wrote, which every later one must open. Never write them again.

Each was stopped after step 1. `NAME_step_3.json` has the figures that the same release logged two
steps later, which depend on all that a checkpoint holds.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import oracle
from support.runs import Run

STORED = Path(__file__).with_name("stored")


def name_the_padding_ids(model: Path) -> None:
    """The release drew these ids, so its figures hold only where they are tokens."""
    file = json.loads((model / "tokenizer.json").read_text())
    tokens = len(file["model"]["vocab"])
    assert json.loads((model / "config.json").read_text())["vocab_size"] == tokens + 7
    special = file["added_tokens"][0]
    file["added_tokens"] += [
        special | {"id": id, "content": f"<|padding_{id}|>"} for id in range(tokens, tokens + 7)
    ]
    (model / "tokenizer.json").write_text(json.dumps(file))


@pytest.mark.parametrize("name", ["ppo", "spin_lora"])
def test_a_run_of_format_1_goes_on_as_it_would_have(cli, tmp_path, name):
    shutil.copytree(STORED / "format_1", tmp_path, dirs_exist_ok=True)
    name_the_padding_ids(tmp_path / "model")
    output = cli("train", f"{name}/settings.yaml", "trainer.total_training_steps=3")
    assert "after step 1" in output.out + output.err and "warning" not in output.err

    metrics = Run(output.out, output.err, tmp_path / name).metrics
    expected = json.loads((tmp_path / f"{name}_step_3.json").read_text())
    expected.pop("actor/rewards_accuracies", None)  # The sign of a rounding error.
    assert list(metrics) == [1, 2, 3]
    assert {key: metrics[3][key] for key in expected} == pytest.approx(expected, 1e-4, 1e-5)

    cli("export", f"{name}/global_step_1", "--output", "exported")
    assert oracle.load(tmp_path / "exported").config.hidden_size == 16


@pytest.mark.parametrize("name", ["ppo", "spin_lora"])
def test_a_run_of_format_1_resumes_with_its_weights_moments_and_counters(cli, tmp_path, name):
    shutil.copytree(STORED / "format_1", tmp_path, dirs_exist_ok=True)
    # With no rate and betas next to 1, a step leaves both as the checkpoint had them.
    frozen = ["optim.lr=0", "optim.betas=[0.9999999,0.9999999]"]
    still = [f"{role}.{key}" for role in ["actor", "critic"] for key in frozen]
    cli("train", f"{name}/settings.yaml", "trainer.total_training_steps=2", *still)

    stored, saved = STORED / "format_1" / name / "global_step_1", tmp_path / name / "global_step_2"
    for state in stored.glob("*/optimizer.json"):
        role = state.parent
        steps = json.loads((saved / role.name / state.name).read_text())["steps"]
        assert steps == 2 * json.loads(state.read_text())["steps"]
        for file in role.rglob("*.safetensors"):
            tensors = load_file(saved / file.relative_to(stored))
            torch.testing.assert_close(tensors, load_file(file), rtol=1e-4, atol=1e-6)
