"""The vision tower in every role and command, and the files that it leaves."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from support import oracle, vision
from support.data import write_rows
from support.runs import (
    KL_LOSS,
    LORA,
    PPO,
    Run,
    assert_same_weights,
    read_tensors,
    steps,
)
from support.scorers import Scorer, write_scorer
from support.seeing import Row, Scene, load

# In mini-batches of two rows, the second shows no image.
ROWS = [
    Row("<image>What is this?", (0,)),
    Row("Compare <image> with <image>.", (2, 1)),
    Row("What is this?"),
    Row("And that?"),
    Row("<image>And that?", (3,)),
    Row("Nothing more."),
]
SHORT = ["data.max_response_length=6", "data.shuffle=false", "actor.optim.clip_grad=1"]
FROZEN, TEXT_ONLY = "actor.freeze_vision_tower=true", "+model.language_model_only=true"
IN_TOWER = re.compile(r"visual\.|vision_model\.|connector\.")


def families(*names: str):
    """All but the first are slow."""
    slow = [pytest.param(name, marks=pytest.mark.slow) for name in names[1:]]
    return pytest.mark.parametrize("name", [names[0], *slow])


@pytest.fixture
def name() -> str:
    return "idefics3"


@pytest.fixture
def model(vision_model, name) -> Path:
    return vision_model(name)


@pytest.fixture
def scene(model, tmp_path) -> Scene:
    return Scene(model, ROWS, tmp_path)


@pytest.fixture
def train_on_images(train, scene):
    return lambda *more, **options: train(*scene.settings(), *SHORT, *more, **options)


def seen(scene: Scene, samples: list[dict]) -> list[dict]:
    config = load(scene.model).config
    return [scene.with_inputs(sample, config) for sample in samples]


def of_tower(tensors: dict) -> dict:
    return {name: tensor for name, tensor in tensors.items() if IN_TOWER.search(name)}


def tower_moments(run: Run) -> dict:
    return of_tower(load_file(run.checkpoint() / "actor" / "optimizer.safetensors"))


def assert_same_tower(saved: Path, model: Path) -> None:
    ours, theirs = (of_tower(read_tensors(folder)) for folder in (saved, model))
    assert theirs
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_same_change(learner: oracle.Learner, trained) -> None:
    """For the tower on its own too, since it is the smaller part."""
    learner.assert_same_change(trained)
    learner.weights = of_tower(learner.weights)
    learner.assert_same_change(trained)


def assert_same_processor(saved: Path, scene: Scene) -> None:
    assert Scene(saved, ROWS, scene.folder).prompt_ids(ROWS[1]) == scene.prompt_ids(ROWS[1])


@families("qwen2_5_vl", "idefics3")
def test_actor_reference_and_critic_resume_and_export(cli, train_on_images, scene, model, tmp_path):
    scorer = write_scorer(model, tmp_path / "scorer")
    method = [*PPO, *KL_LOSS, f"critic.model.path={scorer}", "actor.ppo_mini_batch_size=2"]
    run = train_on_images(*method)
    actor, critic = oracle.Learner(load(model)), oracle.Learner(Scorer(scorer))
    samples = oracle.with_gae_advantages(seen(scene, run.samples()), critic.model, 1, 1)
    oracle.update_critic(critic, samples, prompts=2)
    critic.assert_metrics(run.metrics[1], "critic")
    assert_same_change(critic, Scorer(run.model(role="critic")))
    oracle.update_actor(actor, samples, prompts=2, kl_coef=0.5, reference=load(model))
    actor.assert_metrics(run.metrics[1])
    assert_same_change(actor, load(run.model()))
    assert_same_processor(run.model(), scene)

    run = train_on_images(*method, steps(2))
    assert_same_weights(run, train_on_images(*method, steps(2), name="whole"))
    cli("export", run.folder, "--output", "out", "--dtype", "bfloat16")
    halved = {name: weight.bfloat16() for name, weight in read_tensors(run.model()).items()}
    torch.testing.assert_close(read_tensors(tmp_path / "out"), halved, rtol=0, atol=0)
    assert_same_processor(tmp_path / "out", scene)


def test_a_frozen_tower_reads_images_and_a_resumed_run_may_choose_again(
    train_on_images, scene, model
):
    run = train_on_images(FROZEN, "actor.optim.clip_grad=1e9")
    scene.assert_step(run, trains_tower=False)
    assert not tower_moments(run)
    assert_same_tower(run.model(), model)

    run = train_on_images(steps(2))
    before, after = (of_tower(read_tensors(folder)) for folder in (model, run.model()))
    # AdamW's first step moves a weight by the learning rate, and a second would move it less.
    moved = torch.cat([(after[name] - before[name]).abs().flatten() for name in before])
    assert moved.median().item() == pytest.approx(1e-3, rel=0.02)

    trained = shutil.copytree(run.model(), scene.folder / "trained")
    assert_same_tower(train_on_images(FROZEN, steps(3)).model(), trained)


def test_text_needs_no_tower_and_leaves_it_alone(
    cli, train, train_on_images, model, tmp_path, monkeypatch
):
    loaded, left_out = train(name="loaded"), train(TEXT_ONLY)
    assert re.search(r"tower +trained", loaded.err)
    assert f"{TEXT_ONLY} saves" in loaded.err
    assert f"{TEXT_ONLY} saves" not in left_out.err
    assert_same_weights(loaded, left_out)
    assert_same_tower(loaded.model(), model)
    assert not tower_moments(loaded)
    assert "language_model_only" in train_on_images(TEXT_ONLY, name="refused", status=1).err

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "PIL", None)
        assert_same_weights(loaded, train(name="without"))
        assert "ferl[vision]" in train_on_images(name="refused", status=1).err
        cli("export", left_out.folder, "--output", "copied", "--dtype", "bfloat16")
    assert_same_tower(tmp_path / "copied", model)
    cli("export", left_out.folder, "--output", "cast", "--dtype", "bfloat16")
    assert {it.dtype for it in read_tensors(tmp_path / "cast").values()} == {torch.bfloat16}


def test_a_run_too_large_for_memory_names_the_tower(train):
    error = train("data.max_response_length=2000000000", "--dry-run", status=1).err
    assert f"{TEXT_ONLY} leaves out the vision tower" in error


@families("idefics3", "qwen3_5")
def test_an_adapter_from_text_needs_no_tower(cli, train, tmp_path, monkeypatch):
    first = train(*LORA, name="first")
    assert of_tower(read_tensors(first.adapter()))
    cli("export", first.folder, "--output", "with", "--dtype", "float32")
    resumed = [*LORA, steps(2), "trainer.resume_mode=resume_path"]
    resumed.append(f"trainer.resume_from_path={first.checkpoint()}")
    adapted = f"model.lora_adapter_path={first.adapter()}"
    frozen = train(*resumed, FROZEN, name="frozen"), train(adapted, FROZEN, name="frozen anew")

    monkeypatch.setitem(sys.modules, "PIL", None)
    whole = train(*LORA, steps(2), name="whole")
    assert_same_weights(whole, frozen[0])
    assert_same_weights(whole, train(*resumed, name="resumed"))
    assert_same_weights(frozen[1], train(adapted, name="anew"))
    cli("export", first.folder, "--output", "without", "--dtype", "float32")
    exports = (read_tensors(tmp_path / folder) for folder in ("with", "without"))
    torch.testing.assert_close(*exports, rtol=0, atol=0)


def test_an_adapter_that_changes_the_tower_is_not_resumed_without_it(
    cli, train, train_on_images, monkeypatch
):
    run = train_on_images(*LORA)
    assert TEXT_ONLY not in run.err
    assert "would train the vision tower" in train(*LORA, steps(2), FROZEN, status=1).err
    assert "it adapts" in train(*LORA, steps(2), TEXT_ONLY, status=1).err
    blind = [*PPO, "+critic.model.language_model_only=true"]
    adapted = f"model.lora_adapter_path={run.adapter()}"
    assert "it adapts" in train(adapted, *blind, name="refused", status=1).err
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "it adapts" in train(*LORA, steps(2), status=1).err
    assert "it adapts" in cli("export", run.folder, "--output", "out", status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [[], LORA], ids=["whole", "lora"])
def test_the_actor_has_no_tower_if_the_critic_has_none(train, adapter):
    method = [*PPO, *KL_LOSS, *adapter, "+critic.model.language_model_only=true"]
    assert re.search(r"tower +left out.*the critic cannot read images", train(*method).err)
    whole = train(*method, TEXT_ONLY, steps(2), name="whole")
    assert_same_weights(train(*method, steps(2)), whole)


@families("idefics3", "qwen2_5_vl", "qwen3_vl_moe")
def test_peft_and_the_export_compute_what_an_adapted_tower_does(
    cli, train_on_images, scene, model, tmp_path
):
    run = train_on_images(*LORA, "actor.optim.lr=1e-2", "trainer.save_freq=1", steps(2))
    factors = of_tower(read_tensors(run.adapter(1)))
    layers = of_tower(dict(load(model).named_modules()))
    assert len(factors) == 2 * sum(isinstance(it, torch.nn.Linear) for it in layers.values())
    assert all(tensor.any() for tensor in factors.values())
    samples = seen(scene, run.samples(2))[::3]
    oracle.assert_log_probs(PeftModel.from_pretrained(load(model), run.adapter(1)).eval(), samples)
    cli("export", run.checkpoint(1), "--output", "out", "--dtype", "float32")
    oracle.assert_log_probs(load(tmp_path / "out"), samples)
    assert_same_processor(tmp_path / "out", scene)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl"])
def test_a_step_from_an_adapter_that_peft_made(train_on_images, scene, model, tmp_path):
    start = tmp_path / "adapter"
    torch.manual_seed(0)
    config = LoraConfig(
        r=3, target_modules=["q_proj", "qkv", "linear_fc2"], init_lora_weights=False
    )
    get_peft_model(load(model), config).save_pretrained(start)
    adapted = f"model.lora_adapter_path={start}"
    run = train_on_images(adapted, *KL_LOSS)
    peft = PeftModel.from_pretrained(load(model), start, is_trainable=True).eval()
    actor, samples = oracle.Learner(peft), seen(scene, run.samples())
    oracle.update_actor(actor, oracle.with_grpo_advantages(samples), prompts=len(ROWS))
    actor.assert_metrics(run.metrics[1])
    assert run.metrics[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-8)
    assert_same_change(actor, PeftModel.from_pretrained(load(model), run.adapter()))

    for setting, cause in [(FROZEN, "would train the vision tower"), (TEXT_ONLY, "it adapts")]:
        assert cause in train_on_images(adapted, setting, name="refused", status=1).err


@pytest.mark.slow
def test_an_adapter_may_leave_out_the_tower_and_then_resumes_without_it(train):
    frozen = train(*LORA, FROZEN, name="frozen")
    excluded = train(*LORA, "model.exclude_modules='.*(vision_model|connector).*'")
    assert_same_weights(frozen, excluded)
    assert not of_tower(read_tensors(frozen.adapter()))
    resumed = train(*LORA, steps(2))
    assert read_tensors(resumed.adapter()).keys() == read_tensors(frozen.adapter()).keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl"])
def test_sft(cli, scene, model, device, tmp_path):
    row, answer = ROWS[1], "Both are noise"
    messages = [{"role": "user", "content": row.text}, {"role": "assistant", "content": answer}]
    stored = {"messages": messages, "images": [f"{number}.png" for number in row.images]}
    rows = write_rows(tmp_path / "sft.jsonl", [stored])
    place = [f"trainer.device={device}", "trainer.default_local_dir=sft", "engine.dtype=float32"]
    data = [f"data.train_files={rows}", "data.train_batch_size=1"]
    cli("sft", f"model.path={model}", *data, "optim.lr=1e-3", steps(1), *place)
    response = scene.processor.tokenizer.encode(f"{answer}<|im_end|>")
    sample = {"gts": 1, "prompt_ids": scene.prompt_ids(row), "response_ids": response}
    [sample] = seen(scene, [sample | {"response_mask": [1] * len(response)}])
    learner = oracle.Learner(load(model))
    learner.update(-oracle.log_probs(learner.model, sample).mean())
    assert_same_change(learner, load(Run("", "", tmp_path / "sft").model()))


@pytest.mark.slow
def test_models_that_cannot_read_the_images_are_refused(train, train_on_images, model, tmp_path):
    scorer = write_scorer(model, tmp_path / "scorer")
    rewarded = ["reward.reward_model.enable=true", f"reward.reward_model.model_path={scorer}"]
    run = train_on_images(*rewarded, "custom_reward_function.path=null", status=1)
    assert "a reward model reads only text" in run.err

    file = scorer / "preprocessor_config.json"
    vision.write_json(file, json.loads(file.read_text()) | vision.CLIP)
    critic = [*PPO, f"critic.model.path={scorer}"]
    error = train_on_images(*critic, status=1).err
    assert "the critic cannot read images: its `image_mean`" in error
    assert train(*critic).metrics[1]["critic/grad_norm"] > 0


def test_weights_that_were_saved_without_their_tower_train_on_text(train, model, tmp_path):
    stripped, tensors = shutil.copytree(model, tmp_path / "stripped"), read_tensors(model)
    rest = {name: tensors[name] for name in tensors.keys() - of_tower(tensors)}
    save_file(rest, stripped / "model.safetensors", {"format": "pt"})
    run = train(f"model.path={stripped}")
    assert "saved without its vision tower" in run.err
    assert read_tensors(run.model()).keys() == rest.keys()


def test_a_model_on_the_hub_may_lack_its_tower(cli, train, model, tmp_path, monkeypatch):
    tensors = read_tensors(model)
    rest = {name: tensors[name] for name in tensors.keys() - of_tower(tensors)}

    def download(_, repository, files, glob):
        folder, file = tmp_path / "cache" / repository, "model.safetensors"
        shutil.copytree(model, folder, ignore=lambda *_: [file], dirs_exist_ok=True)
        if repository == "owner/sharded":
            file, index = "shard.safetensors", folder / "model.safetensors.index.json"
            vision.write_json(index, {"weight_map": dict.fromkeys(rest, file)})
        if files == "weights":
            save_file(rest, folder / file, {"format": "pt"})
        return folder

    monkeypatch.setattr("ferl._hub.Hub.download", download)
    cli("export", "owner/exported", "--output", "out")
    assert read_tensors(tmp_path / "out").keys() == rest.keys()
    assert "saved without its vision tower" in train("model.path=owner/sharded", name="shards").err
    assert TEXT_ONLY in train("model.path=owner/single", status=1).err.partition("error:")[2]
    assert read_tensors(train("model.path=owner/single").model()).keys() == rest.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl"])
def test_bf16_is_as_close_to_f32_as_it_is_in_transformers(train_on_images, scene, model):
    run = train_on_images("rollout.dtype=bfloat16", "actor.optim.clip_grad=1e9")
    samples = oracle.with_grpo_advantages(seen(scene, run.samples()))

    def gradient(dtype: torch.dtype) -> torch.Tensor:
        whole = load(model).to(dtype)
        rows = [-s["advantage"] * oracle.log_probs(whole, s).float() for s in samples]
        oracle.aggregate(rows).backward()
        return flat({name: weight.grad for name, weight in whole.named_parameters()})

    def flat(tensors: dict) -> torch.Tensor:
        return torch.cat([it.flatten().float() for _, it in sorted(of_tower(tensors).items())])

    moments = {name: it for name, it in tower_moments(run).items() if name.endswith("exp_avg")}
    exact, rounded = gradient(torch.float32), gradient(torch.bfloat16)
    assert (10 * flat(moments) - exact).norm() < 2 * (rounded - exact).norm() < 0.3 * exact.norm()


def test_the_plan_counts_the_pixels_of_later_turns_and_of_workers(train):
    def pixels(*settings: str) -> float:
        lengths = ["data.max_prompt_length=1000", "data.max_response_length=1000"]
        summary = " ".join(train(*lengths, *settings, "--dry-run").err.split())
        number, unit = re.findall(r"([\d.]+) (\w)B for a batch's pixels", summary)[0]
        return float(number) * 1000 ** "kMG".index(unit)

    agent = "rollout.agent.default_agent_loop=tool_agent"
    assert pixels("rollout.n=2") == pixels("rollout.n=5")
    two = pixels(agent, "rollout.n=2")
    assert pixels(agent, "rollout.n=5") == pytest.approx(2 * two, rel=0.05)
    spread = pixels(agent, "rollout.n=2", "trainer.n_workers_per_node=2")
    assert spread == pytest.approx(3 * two, rel=0.05)
