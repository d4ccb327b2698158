"""transformers' own module on the GPU's path."""

import pytest

from support import oracle
from support.runs import KL_LOSS, assert_same_weights, gradient_error, steps

FORCED = "model.backbone=transformers"


def test_a_step_replays_graphs_and_recovers_from_running_out_of_memory(gpu, train, model):
    roomy = train(FORCED)
    assert "warning" not in roomy.err and gpu.counts["replays"] > 2 * gpu.counts["captures"] > 0
    actor = oracle.Learner(oracle.load(model))
    oracle.assert_log_probs(actor.model, roomy.samples())
    oracle.update_actor(actor, oracle.with_grpo_advantages(roomy.samples()))
    actor.assert_metrics(roomy.metrics[1])

    def is_out_of_memory(kernel, _, launches):
        # Between the backward passes of the two layers.
        return kernel == "input_gradient" and launches[kernel] == 3 and not launches["failures"]

    with gpu.watching(is_out_of_memory) as launches:
        run = train(FORCED, name="short")
    assert launches["failures"] == 1 and gradient_error(run, roomy) < 1e-5


@pytest.mark.slow
def test_in_bf16_offloading_changes_no_bit(gpu, train, model):
    settings = [FORCED, *KL_LOSS, "rollout.dtype=bfloat16", steps(2)]
    run = train(*settings, "model.enable_gradient_checkpointing=true")
    assert gpu.counts["_flash_attention_backward"] >= 4
    oracle.assert_log_probs(oracle.load(model), run.samples(), atol=0.08)
    assert_same_weights(run, train(*settings, "ref.fsdp_config.param_offload=true", name="parked"))
