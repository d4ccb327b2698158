"""Models whose matrices span several tiles and tasks of the CPU's GEMM."""

import pytest
from transformers import AutoModelForSequenceClassification

from support import oracle, tiny

FULL_LENGTH = ["data.max_response_length=24", "rollout.ignore_eos=true"]
SMALL_PASSES = "rollout.max_num_batched_tokens=256"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_two_steps_agree_with_transformers(train, tmp_path, family):
    model = tiny.write_model(tmp_path / "wide", family, **tiny.WIDE)
    run = train(
        f"model.path={model}",
        *FULL_LENGTH,
        SMALL_PASSES,
        "trainer.total_training_steps=2",
        "trainer.save_freq=1",
    )
    actor = oracle.Learner(oracle.load(model))
    for step, weights in enumerate([model, run.model(1)], 1):
        oracle.assert_log_probs(oracle.load(weights), run.samples(step))
        oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples(step)))
        actor.assert_metrics(run.metrics[step], rel=1e-3)
    actor.assert_same_change(oracle.load(run.model()))
    # So sampling from the weights of before the update would have shown.
    with pytest.raises(AssertionError, match="not close"):
        oracle.assert_log_probs(oracle.load(model), run.samples(2), atol=0.01)


def test_an_on_policy_step_clips_nothing_though_its_passes_differ(train, tmp_path):
    model = tiny.write_model(tmp_path / "wide", "qwen2", **tiny.WIDE)
    run = train(
        f"model.path={model}",
        *FULL_LENGTH,
        "algorithm.rollout_correction.rollout_is=token",
        "rollout.log_prob_micro_batch_size_per_gpu=1",
        "actor.clip_ratio=2e-5",
    )
    assert "timing_s/old_log_prob" in run.metrics[1]
    assert run.metrics[1]["actor/pg_clipfrac"] == 0
    assert run.metrics[1]["actor/ppo_kl"] == pytest.approx(0, abs=1e-6)


def test_equal_responses_get_equal_scores_wherever_a_pass_ends(train, tmp_path):
    kind = AutoModelForSequenceClassification
    judge = tiny.write_model(tmp_path / "judge", "qwen2", kind, num_labels=1, **tiny.WIDE)
    run = train(
        "custom_reward_function.path=null",
        "reward.reward_model.enable=true",
        f"reward.reward_model.model_path={judge}",
        "rollout.top_k=1",
        "data.train_batch_size=64",
        "actor.ppo_mini_batch_size=64",
        "data.max_response_length=40",
        "rollout.ignore_eos=true",
    )
    scores = [{sample["score"] for sample in group} for group in oracle.groups(run.samples())]
    assert [len(of_group) for of_group in scores] == [1] * 64
    assert len(set.union(*scores)) > 1
    assert run.metrics[1]["actor/grad_norm"] == 0
