"""Whole runs through the GPU's path: its kernels, graphs, memory limits and offloading."""

import re

import pytest
from safetensors.torch import load_file

from support import families, oracle, tiny
from support.runs import KL_LOSS, PPO, assert_same_weights, gradient_error, tokens

BF16 = "rollout.dtype=bfloat16"


def redone(run, model) -> oracle.Learner:
    actor = oracle.Learner(oracle.load(model))
    oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples()))
    return actor


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_step_in_f32_is_that_of_transformers(gpu, train, models, family):
    run = train(f"model.path={models[family]}")
    assert "warning" not in run.err
    oracle.assert_log_probs(oracle.load(models[family]), run.samples())
    actor = redone(run, models[family])
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(oracle.load(run.model()))


@pytest.mark.parametrize("recompute", [False, True])
def test_a_step_in_bf16_is_near_that_of_transformers(gpu, train, model, recompute):
    assert_near_in_bf16(gpu, train(BF16, f"model.enable_gradient_checkpointing={recompute}"), model)


def test_a_step_with_windows_in_bf16_is_near_that_of_transformers(gpu, train, tmp_path):
    model = families.write_model(tmp_path / "model", "qwen2_windows")
    assert_near_in_bf16(gpu, train(BF16, f"model.path={model}"), model)


def assert_near_in_bf16(gpu, run, model):
    assert "warning" not in run.err and gpu.counts["_flash_attention_backward"] >= 2
    oracle.assert_log_probs(oracle.load(model), run.samples(), atol=0.08)
    moments = load_file(run.checkpoint() / "actor" / "optimizer.safetensors")
    for name, weight in redone(run, model).weights.items():
        assert (10 * moments[f"{name}.exp_avg"] - weight.grad).norm() < 0.06 * weight.grad.norm()


def test_little_free_memory_changes_no_result(gpu, train):
    settings = ["rollout.ignore_eos=true", "data.max_response_length=6"]
    roomy = train(*settings)
    replays, gpu.free = gpu.counts["replays"], 0
    with gpu.watching() as launches:
        cramped = train(*settings, name="cramped")
    assert tokens(cramped) == tokens(roomy) and gradient_error(cramped, roomy) < 1e-5
    # The pool holds few sequences at once.
    assert gpu.counts["replays"] > 3 * replays
    # A pass has one sequence. Each of two layers rotates forward, to recompute and backward.
    recomputed = launches["rotate"] - launches["rotate_backward"]
    assert launches["logits_to_gradient"] == 16 and recomputed == 16 * 2


def test_running_out_of_memory_leads_to_the_same_update(gpu, train):
    settings = [*PPO, "actor.ppo_micro_batch_size_per_gpu=8", "rollout.max_num_batched_tokens=32"]
    roomy = train(*settings)

    def is_out_of_memory(kernel, rows, launches):
        # First in the critic's scoring. Then in the actor's second pass, between its two blocks.
        if launches["failures"] == 0:
            return kernel == "swiglu" and rows > 100
        is_due = launches["failures"] == 1 and launches["logits_to_gradient"] == 2
        return is_due and kernel == "swiglu_backward" and launches[kernel] % 2 == 1

    with gpu.watching(is_out_of_memory) as launches:
        run = train(*settings, name="short")
    assert launches["failures"] == 2 == run.err.count("so passes go on with at most")
    assert gradient_error(run, roomy) < 1e-5 and gradient_error(run, roomy, "critic") < 1e-5
    assert run.metrics[1]["actor/pg_loss"] == pytest.approx(
        roomy.metrics[1]["actor/pg_loss"], abs=1e-6
    )


def test_a_sequence_that_never_fits_is_an_error_with_the_figures(gpu, train):
    train()
    with gpu.watching(lambda kernel, *_: kernel == "swiglu_backward"):
        run = train(name="short", status=1)
    assert "passes go on with recomputation" in run.err
    assert re.search(r"a pass of \d+ tokens in 1 sequence does not fit: CUDA is out of", run.err)


def test_offloading_changes_no_bit(gpu, train):
    settings = [*PPO, *KL_LOSS, BF16, "trainer.total_training_steps=2"]
    offloads = [
        "actor.fsdp_config.optimizer_offload=true",
        "critic.model.fsdp_config.optimizer_offload=true",
        "ref.fsdp_config.param_offload=true",
    ]
    train(*settings, *offloads, "trainer.total_training_steps=1", name="offloaded")
    offloaded = train(*settings, *offloads, name="offloaded")
    assert_same_weights(offloaded, train(*settings))
    assert offloaded.metrics[2]["actor/kl_loss"] > 0


def test_a_hybrids_step_through_graphs_is_that_of_transformers(gpu, train, tmp_path):
    model = families.write_model(tmp_path / "model", "qwen3_5_text", partial_rotary_factor=1.0)
    with gpu.watching() as launches:
        run = train(f"model.path={model}", "data.max_response_length=6")
    assert "warning" not in run.err and gpu.counts["replays"] > 3 and launches["delta_step"] > 0
    oracle.assert_log_probs(oracle.load(model), run.samples())
    actor = redone(run, model)
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(oracle.load(run.model()))
