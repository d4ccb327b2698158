"""Router replay, the auxiliary loss and frozen routers, redone in transformers."""

import pytest
import torch

from support import callers, families, oracle, routers
from support.runs import read_tensors

MEGATRON = "+actor_rollout_ref.actor.megatron"
BALANCED = [
    f"{MEGATRON}.override_transformer_config.moe_router_load_balancing_type=aux_loss",
    f"{MEGATRON}.override_transformer_config.moe_aux_loss_coeff=0.05",
]
# The first epoch moves the routers so far that the second would choose other experts.
TWO_EPOCHS = ["actor.ppo_epochs=2", "actor.optim.lr=3e-3"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    size = families.VOCABULARY + len(callers.THOUGHTS)
    families.write_model(folder, "qwen3_moe", vocab_size=size)
    return callers.add_phrases(folder, "qwen3", callers.THOUGHTS)


def assert_redone(run, model, replays: bool, coefficient=0.0, frozen=()):
    network = oracle.load(model)
    for name, weight in network.named_parameters():
        weight.requires_grad_(not name.endswith(frozen))
    actor = routers.Learner(network, replays, coefficient, lr=3e-3)
    oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples()), epochs=2)
    assert run.metrics[1]["actor/moe/route_mismatch"] > 0.01
    actor.assert_metrics(run.metrics[1])
    actor.assert_same_change(oracle.load(run.model()))


def test_the_samplers_routes_stay_with_their_tokens_through_rewritten_turns(train, model, tmp_path):
    run = train(
        *callers.EPISODES,
        *callers.doubter(tmp_path),
        *TWO_EPOCHS,
        f"{MEGATRON}.router_replay.mode=R3",
        "rollout.multi_turn.use_inference_chat_template=true",
        # With no pass for old log-probs, the routes can only be the sampler's.
        "algorithm.rollout_correction.bypass_mode=true",
        "model.enable_gradient_checkpointing=true",
        "rollout.max_num_batched_tokens=50",
        # This leaves the prompts' common start in the prefix cache.
        "trainer.val_before_train=true",
    )
    assert any(sample["further_sequences"] for sample in run.samples())
    assert_redone(run, model, replays=True)


@pytest.mark.parametrize("backbone", ["native", "transformers"])
def test_replay_of_the_old_pass_with_an_auxiliary_loss_in_small_batches(train, model, backbone):
    run = train(
        *TWO_EPOCHS,
        *BALANCED,
        f"model.backbone={backbone}",
        "actor.router_replay.mode=R2",
        "actor.ppo_micro_batch_size_per_gpu=3",
    )
    assert_redone(run, model, replays=True, coefficient=0.05)


def test_frozen_routers_stay_and_routes_are_compared_by_default(train, model):
    freeze = f"{MEGATRON}.override_mcore_model_config.moe_config.freeze_moe_router=true"
    run = train(*TWO_EPOCHS, *BALANCED, freeze)
    assert_redone(run, model, replays=False, coefficient=0.05, frozen="mlp.gate.weight")
    before, after = read_tensors(model), read_tensors(run.model())
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert kept and kept == {name for name in before if name.endswith("mlp.gate.weight")}
    thawed = train(*TWO_EPOCHS, *BALANCED, "trainer.total_training_steps=2", status=1)
    assert "`model.freeze_moe_router`" in thawed.err


def test_settings_that_could_change_nothing_are_refused(train, model, models):
    dense = f"model.path={models['llama']}"
    for setting in ["actor.router_replay.mode=R3", "model.freeze_moe_router=true"]:
        error = train("--dry-run", dense, setting, status=1).err
        assert setting.split("=")[0] in error and "has none" in error
    bypass = ["actor.router_replay.mode=R2", "algorithm.rollout_correction.bypass_mode=true"]
    assert "use R3" in train("--dry-run", *bypass, status=1).err
    assert "adds no loss" in train("--dry-run", BALANCED[1]).err
