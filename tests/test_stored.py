"""Run folders that a released ferl wrote, which every later one must open. Never write them again.

Each was stopped after step 1. `NAME_step_3.json` has the figures that the same release logged two
steps later, which depend on all that a checkpoint holds. Commit d83df12 wrote `format_1_origins`,
whose checkpoints have the fingerprints of the models that they began from.
"""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import oracle
from support.runs import Run, read_tensors

STORED = Path(__file__).with_name("stored")
RUNS = ["format_1/ppo", "format_1/spin_lora", "format_1_origins/ppo", "format_1_origins/grpo_lora"]


@pytest.fixture
def name(request, tmp_path) -> str:
    """Of a stored run, which has been copied to the working folder with its model and data."""
    run = STORED / request.param
    shutil.copytree(run.parent, tmp_path, dirs_exist_ok=True)
    if run.parent.name == "format_1":
        name_the_padding_ids(tmp_path / "model")
    return run.name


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


def stored_weights(actor: Path, base: Path) -> dict[str, torch.Tensor]:
    if not (adapter := actor / "lora_adapter").exists():
        return read_tensors(actor / "huggingface")
    merged = peft.PeftModel.from_pretrained(oracle.load(base), adapter).merge_and_unload()
    return {name: merged.get_parameter(name).detach() for name in read_tensors(base)}


@pytest.mark.parametrize("name", RUNS, indirect=True)
def test_a_run_of_format_1_goes_on_as_it_would_have(cli, tmp_path, name):
    output = cli("train", f"{name}/settings.yaml", "trainer.total_training_steps=3")
    assert "after step 1" in output.out + output.err and "warning" not in output.err

    metrics = Run(output.out, output.err, tmp_path / name).metrics
    expected = json.loads((tmp_path / f"{name}_step_3.json").read_text())
    expected.pop("actor/rewards_accuracies", None)  # The sign of a rounding error.
    assert list(metrics) == [1, 2, 3]
    assert {key: metrics[3][key] for key in expected} == pytest.approx(expected, 1e-4, 1e-5)

    # This adapter names its base by the absolute path that it had then.
    base = ["--base-model", "model"] if name == "grpo_lora" else []
    cli("export", f"{name}/global_step_1", "--output", "exported", *base)
    assert oracle.load(tmp_path / "exported").config.hidden_size == 16
    weights = stored_weights(tmp_path / name / "global_step_1" / "actor", tmp_path / "model")
    torch.testing.assert_close(read_tensors(tmp_path / "exported"), weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", RUNS, indirect=True)
def test_a_run_of_format_1_resumes_with_its_weights_moments_and_counters(cli, tmp_path, name):
    # With no rate and betas next to 1, a step leaves both as the checkpoint had them.
    frozen = ["optim.lr=0", "optim.betas=[0.9999999,0.9999999]"]
    still = [f"{role}.{key}" for role in ["actor", "critic"] for key in frozen]
    stored = shutil.copytree(tmp_path / name / "global_step_1", tmp_path / "stored")
    states = list(stored.glob("*/optimizer.json"))
    assert states
    cli("train", f"{name}/settings.yaml", "trainer.total_training_steps=2", *still)

    saved = tmp_path / name / "global_step_2"
    for state in states:
        role = state.parent
        steps = json.loads((saved / role.name / state.name).read_text())["steps"]
        assert steps == 2 * json.loads(state.read_text())["steps"]
        for file in role.rglob("*.safetensors"):
            tensors = load_file(saved / file.relative_to(stored))
            torch.testing.assert_close(tensors, load_file(file), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", RUNS[2:], indirect=True)
def test_stored_origins_still_tell_another_model(cli, tmp_path, name):
    weights = {key: -tensor for key, tensor in read_tensors(tmp_path / "model").items()}
    save_file(weights, tmp_path / "model" / "model.safetensors")
    output = cli("train", f"{name}/settings.yaml", "trainer.total_training_steps=2", status=1)
    assert "model holds other weights" in output.err
