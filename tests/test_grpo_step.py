"""A GRPO step, redone from the rollout file with transformers and torch.optim.AdamW."""

import pytest

from support import oracle, tiny
from support.runs import KL_LOSS, read_tensors


def assert_redone(run, model, steps=1, rel=1e-4, **options):
    actor = oracle.Learner(oracle.load(model))
    for step in range(1, steps + 1):
        oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples(step)), **options)
        actor.assert_metrics(run.metrics[step], rel=rel)
    actor.assert_same_change(oracle.load(run.model()))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("micro_batch", [1, 3, 16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_any_micro_batch_with_and_without_recomputation(
    train, models, family, micro_batch, recompute
):
    run = train(
        f"model.path={models[family]}",
        f"actor.ppo_micro_batch_size_per_gpu={micro_batch}",
        f"model.enable_gradient_checkpointing={recompute}",
    )
    assert_redone(run, models[family])


def test_micro_batches_sized_by_tokens(train, model):
    assert_redone(train("actor.use_dynamic_bsz=true", "actor.ppo_max_token_len_per_gpu=300"), model)


@pytest.mark.parametrize("mode", ["token-sum", "seq-mean-token-sum", "seq-mean-token-mean"])
def test_aggregation_covers_the_whole_mini_batch(train, model, mode):
    run = train(f"actor.loss_agg_mode={mode}", "actor.ppo_micro_batch_size_per_gpu=3")
    assert_redone(run, model, mode=mode)


def test_entropy_bonus_at_another_temperature(train, model):
    run = train("actor.entropy_coeff=0.3", "rollout.temperature=0.7", "rollout.top_k=20")
    assert_redone(run, model, entropy_coeff=0.3, temperature=0.7)


def test_kl_loss_over_two_steps(train, model):
    # The KL term has no gradient until the actor has left the reference.
    run = train(*KL_LOSS, "rollout.temperature=0.7", "trainer.total_training_steps=2")
    reference = oracle.load(model)
    assert_redone(run, model, 2, rel=1e-3, kl_coef=0.5, reference=reference, temperature=0.7)
    assert run.metrics[2]["actor/kl_loss"] > 1e-3


def test_mini_batches_and_epochs(train, model):
    run = train("actor.ppo_mini_batch_size=2", "actor.ppo_epochs=2")
    assert_redone(run, model, rel=1e-3, prompts=2, epochs=2)
    assert run.metrics[1]["actor/pg_clipfrac"] > 0


def test_groups_without_advantage_still_count_in_the_denominator(train, model):
    run = train("custom_reward_function.name=constant_on_even_rows", "data.shuffle=false")
    assert_redone(run, model)


def test_unscored_samples_are_left_out_of_baseline_and_loss(train, model):
    run = train("custom_reward_function.name=sometimes_unscorable", "rollout.n=8")
    scored = [sample for sample in run.samples() if sample["score"] is not None]
    assert run.metrics[1]["reward/unscored"] == 32 - len(scored) > 0
    actor = oracle.Learner(oracle.load(model))
    oracle.update_actor(actor, oracle.with_grpo_advantages(scored))
    actor.assert_metrics(run.metrics[1])


def test_warm_up_starts_at_a_rate_of_zero(train, model):
    run = train(
        "actor.optim.lr_warmup_steps=2", "trainer.total_training_steps=3", "trainer.save_freq=1"
    )
    start = read_tensors(model)
    assert all(start[name].equal(saved) for name, saved in read_tensors(run.model(1)).items())
    actor = oracle.Learner(oracle.load(model))
    for step, rate in enumerate([0, 5e-4, 1e-3], 1):
        actor.optimiser.param_groups[0]["lr"] = rate
        oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples(step)))
    actor.assert_same_change(oracle.load(run.model(3)))


@pytest.mark.parametrize("tokens", [100, 300], ids=["several responses a chunk", "several chunks"])
def test_logits_in_chunks(train, tmp_path, tokens):
    # With a vocabulary of this size, logits exist for 256 tokens at a time.
    model = tiny.write_model(tmp_path / "wide", "qwen2", vocab_size=100_000)
    run = train(
        f"model.path={model}",
        f"data.max_response_length={tokens}",
        "data.train_batch_size=1",
        "actor.ppo_mini_batch_size=1",
        "rollout.n=3",
        "rollout.ignore_eos=true",
        "actor.entropy_coeff=0.3",
    )
    assert_redone(run, model, entropy_coeff=0.3)
