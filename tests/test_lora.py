"""LoRA, against PEFT."""

import math

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from support import families, oracle, tiny
from support.data import write_rows
from support.runs import KL_LOSS, LORA, SPIN, assert_same_weights, read_tensors, steps

TWO_STEPS = ["actor.optim.lr=1e-2", "trainer.total_training_steps=2", "trainer.save_freq=1"]


def with_adapter(model, adapter, **options):
    return PeftModel.from_pretrained(oracle.load(model), adapter, **options).eval()


def write_adapter(model, folder):
    """Both factors are random, so that both get a gradient in the first step."""
    torch.manual_seed(0)
    config = LoraConfig(
        r=4,
        lora_alpha=8,
        target_modules="all-linear",
        init_lora_weights=False,
        task_type="CAUSAL_LM",
    )
    get_peft_model(oracle.load(model), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_step_from_an_adapter(train, models, tmp_path, family, recompute):
    model = models[family]
    start = write_adapter(model, tmp_path / "adapter")
    run = train(
        *LORA,
        *KL_LOSS,
        f"model.path={model}",
        f"model.lora_adapter_path={start}",
        f"model.enable_gradient_checkpointing={recompute}",
    )
    actor = oracle.Learner(with_adapter(model, start, is_trainable=True))
    oracle.assert_log_probs(actor.model, run.samples())
    samples = oracle.with_grpo_advantages(run.samples())
    oracle.update_actor(actor, samples, kl_coef=0.5, reference=with_adapter(model, start))
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(with_adapter(model, run.adapter()))


@pytest.mark.parametrize("key", ["model.path", "model.lora_adapter_path"])
def test_the_reference_is_the_adapter_that_rl_started_from(train, model, tmp_path, key):
    start = write_adapter(model, tmp_path / "adapter")
    method = [*KL_LOSS, f"{key}={start}", "actor.optim.lr=1e-2"]
    assert train(*method).metrics[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-8)

    run = train(*method, steps(2))
    actor = oracle.Learner(with_adapter(model, run.adapter(1), is_trainable=True))
    samples = oracle.with_grpo_advantages(run.samples(2))
    oracle.update_actor(actor, samples, kl_coef=0.5, reference=with_adapter(model, start))
    actor.assert_metrics(run.metrics[2])
    assert_same_weights(run, train(*method, steps(2), name="whole"))

    # A resume with another adapter, or with none, would change the reference.
    for other in [[*KL_LOSS, f"{key}={train(*LORA, name='other').adapter()}"], [*KL_LOSS, *LORA]]:
        assert "the reference would not" in train(*other, steps(3), status=1).err


def test_rl_after_lora_sft_starts_with_no_divergence(cli, train, model, device, tmp_path):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    rows = write_rows(tmp_path / "sft.jsonl", [{"messages": turns}])
    sft = [f"data.train_files={rows}", "data.train_batch_size=1", "optim.lr=0.1", steps(3)]
    place = [f"trainer.device={device}", "trainer.default_local_dir=sft"]
    cli("sft", f"model.path={model}", *LORA, *sft, *place)

    run = train(*KL_LOSS, "model.path=sft", "algorithm.use_kl_in_reward=true")
    assert run.metrics[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-8)
    with pytest.raises(AssertionError):
        oracle.assert_log_probs(oracle.load(model), run.samples(), atol=0.1)


@pytest.mark.parametrize("period", [-1, 5])
def test_dpo_from_an_adapter_starts_with_no_margin(train, model, tmp_path, period):
    start = write_adapter(model, tmp_path / "adapter")
    run = train(*SPIN, f"model.path={start}", f"trainer.ref_update_freq={period}")
    assert run.metrics[1]["actor/dpo_loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_peft_loads_a_new_adapter_and_gives_our_log_probs(train, model):
    run = train(*LORA, *TWO_STEPS)
    oracle.assert_log_probs(oracle.load(model), run.samples(1))
    oracle.assert_log_probs(with_adapter(model, run.adapter(1)), run.samples(2))
    assert all(tensor.any() for tensor in read_tensors(run.adapter(1)).values())
    assert not run.model(1).exists()


def test_only_the_target_modules_get_an_adapter(train, model):
    run = train(*LORA, *TWO_STEPS, "model.target_modules=[q_proj,down_proj]")
    assert {name.split(".")[-3] for name in read_tensors(run.adapter(1))} == {"q_proj", "down_proj"}
    oracle.assert_log_probs(with_adapter(model, run.adapter(1)), run.samples(2))


def test_export_merges_the_adapter(train, cli, model, tmp_path):
    run, merged = train(*LORA, *TWO_STEPS), tmp_path / "merged"
    cli("export", run.checkpoint(1), "--output", merged)
    oracle.assert_log_probs(oracle.load(merged), run.samples(2))
    assert tiny.load_tokenizer(merged).chat_template == tiny.load_tokenizer(model).chat_template


@pytest.mark.parametrize("is_fused", [False, True])
def test_experts_are_selected_by_name_in_either_form_of_checkpoint(train, cli, tmp_path, is_fused):
    model = families.write_model(tmp_path / "moe", "qwen3_moe")
    oracle.load(model).save_pretrained(model, save_original_format=not is_fused)
    method = [*LORA, f"model.path={model}"]
    for choice, adapted in [
        (r"model.exclude_modules='.*(attn|\.experts\.|gate_|up_).*'", "mlp.down_proj"),
        ("model.target_modules=[gate]", "gate.weight"),
        (
            "model.target_modules=[gate_proj,up_proj]",
            "mlp.gate_proj, mlp.up_proj, experts.gate_up_proj (rank 8)",
        ),
    ]:
        assert f" on {adapted}\n" in train(*method, choice, "--dry-run").err
    for choice, cause in [
        (["model.target_modules=[up_proj]"], "only one of the projections"),
        (["model.target_modules=[w1]"], "`w1`, which cannot have an adapter"),
        (["model.target_modules=[gate]", "model.freeze_moe_router=true"], "would train the router"),
    ]:
        assert cause in train(*method, *choice, "--dry-run", status=1).err

    # Without its sibling, PEFT stores this adapter under another name.
    choice = ["model.target_modules=[q_proj]", "model.target_parameters=[experts.gate_up_proj]"]
    run = train(*method, *choice, *TWO_STEPS)
    oracle.assert_log_probs(with_adapter(model, run.adapter(1)), run.samples(2))
    cli("export", run.checkpoint(1), "--output", "merged")
    oracle.assert_log_probs(oracle.load(tmp_path / "merged"), run.samples(2))
    assert read_tensors(tmp_path / "merged").keys() == read_tensors(model).keys()
