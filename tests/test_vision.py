"""GRPO steps on images and videos, redone by transformers' processors and whole models."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from ferl._transformers import description, visual
from support import oracle
from support.runs import PPO, read_tensors
from support.seeing import Row, Scene, load
from support.vision import write_json

ROWS = [
    Row("<image>What is this?", (0,)),
    Row("<image>What is this?", (1,)),
    Row("What is this?"),
    Row("Compare <image> with <image><image>.", (2, 0, 3)),
    Row("Look for <image> in the album.", (1,), "tool_agent"),
    Row("Open the album.", (), "tool_agent"),
]
VIDEO = Row("Is <image> in <video>?", (2,))

RECOMPUTING = "model.enable_gradient_checkpointing"
THROUGH_TRANSFORMERS = "model.backbone=transformers"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("qwen2_5_vl", f"{RECOMPUTING}=false"),
        ("qwen3_vl", f"{RECOMPUTING}=true"),
        ("idefics3", f"{RECOMPUTING}=false"),
        ("llava", f"{RECOMPUTING}=true"),
        slow("qwen2_vl", "actor.ppo_micro_batch_size_per_gpu=2"),
        slow("qwen3_vl_moe", f"{RECOMPUTING}=false"),
        slow("qwen3_5", f"{RECOMPUTING}=true"),
        slow("qwen3_5_moe", f"{RECOMPUTING}=false"),
        slow("smolvlm", f"{RECOMPUTING}=true"),
        slow("qwen3_vl", THROUGH_TRANSFORMERS),
        slow("internvl", THROUGH_TRANSFORMERS),
        slow("mistral3", THROUGH_TRANSFORMERS),
        slow("glm4v", THROUGH_TRANSFORMERS),
    ],
)
def test_a_step_on_images_videos_text_and_tool_turns(train, vision_model, tmp_path, name, setting):
    scene = Scene(vision_model(name), ROWS + [VIDEO] * name.startswith("qwen"), tmp_path)
    run = train(*scene.settings(), setting)
    is_native = name != "llava" and setting != THROUGH_TRANSFORMERS
    assert ("through transformers" not in run.err) == is_native
    assert any(map(scene.shown_by_tools, run.samples()))
    scene.assert_step(run)


def test_a_sampled_placeholder_is_an_ordinary_token(train, vision_model, tmp_path):
    model = shutil.copytree(vision_model("qwen2_vl"), tmp_path / "model")
    placeholder = json.loads((model / "config.json").read_text())["image_token_id"]
    tensors = read_tensors(model)
    tensors["lm_head.weight"][placeholder] *= 10
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    scene = Scene(model, ROWS[1:3], tmp_path)
    run = train(*scene.settings(), "data.max_response_length=12", "rollout.ignore_eos=true")
    for group in oracle.groups(run.samples()):
        assert any(placeholder in sample["response_ids"][:-1] for sample in group)
    scene.assert_step(run)


@pytest.mark.slow
def test_a_critics_values_and_gradient_follow_the_images(train, vision_model, tmp_path):
    scene = Scene(vision_model("qwen3_vl"), ROWS[:5], tmp_path)
    model = load(scene.model)
    torch.manual_seed(0)
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, 1)
    start = shutil.copytree(scene.model, tmp_path / "critic")
    head = {f"score.{name}": tensor for name, tensor in model.lm_head.state_dict().items()}
    save_file(read_tensors(start) | head, start / "model.safetensors", {"format": "pt"})
    config = json.loads((start / "config.json").read_text())
    write_json(start / "config.json", config | {"architectures": ["Qwen3VLForTokenClassification"]})

    run = train(*PPO, *scene.settings(), f"critic.model.path={start}", "algorithm.lam=0.8")
    samples = [scene.with_inputs(sample, model.config) for sample in run.samples()]
    critic = oracle.Learner(model)
    oracle.update_critic(
        critic, oracle.with_gae_advantages(samples, model, 1, 0.8), len(scene.rows)
    )
    critic.assert_metrics(run.metrics[1], "critic")


def test_two_way_attention_is_refused_by_name_and_text_still_trains(train, vision_model, tmp_path):
    scene = Scene(vision_model("gemma3"), ROWS[1:3], tmp_path)
    error = " ".join(train(*scene.settings(), status=1).err.split())
    assert "`gemma3`: the tokens of an image see each other both ways" in error
    run = train(f"model.path={scene.model}", name="text")
    oracle.assert_log_probs(load(scene.model), run.samples())


@pytest.mark.slow
def test_the_start_up_check_finds_two_way_attention(train, vision_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delitem(visual._DESIGNS, "gemma3")
    description.describe.cache_clear()
    scene = Scene(vision_model("gemma3"), ROWS[1:3], tmp_path)
    error = " ".join(train(*scene.settings(), "--dry-run", status=1).err.split())
    description.describe.cache_clear()
    assert "`gemma3`: on a small random copy, the learner's log-probs differ" in error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [("idefics2", "for an image depend on their context"), ("internvl", "reads no videos")],
)
def test_what_ferl_could_get_wrong_is_refused(train, vision_model, tmp_path, name, cause):
    scene = Scene(vision_model(name), [VIDEO], tmp_path)
    assert cause in " ".join(train(*scene.settings(), status=1).err.split())
