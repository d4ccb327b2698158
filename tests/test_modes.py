"""What a user sees of the asynchronous modes' settings: the summary, and the default correction."""

from support.runs import steps


def test_a_fully_async_script_is_summed_up_in_steps(train):
    run = train(
        "--config-path=config",
        "--config-name=fully_async_ppo_trainer.yaml",
        "actor_rollout_ref.hybrid_engine=False",
        "data.train_batch_size=0",
        "data.gen_batch_size=1",
        "actor.ppo_mini_batch_size=2",
        "async_training.require_batches=2",
        "async_training.staleness_threshold=0.5",
        "async_training.use_trainer_do_validate=True",
        "trainer.v1.sampler.max_off_policy_strategy=drop",
        "rollout.total_rollout_steps=24",
        "~trainer.total_training_steps",
        "--dry-run",
    )
    summary = " ".join((run.out + run.err).split())
    for line in [
        "6, each of 4 prompts",
        "fully async: tokens are at most 31 steps stale, 8 prompts ahead, partial rollouts",
        "count periods of 4 steps",
        "importance weights for each token, truncated at 2",
        "max_off_policy_strategy=drop waits instead",
        "no effect async_training.use_trainer_do_validate, data.gen_batch_size",
    ]:
        assert line in summary


def test_a_run_that_turns_asynchronous_is_corrected_with_no_further_pass(train):
    fast = "actor.optim.lr=2e-2"
    assert "importance weights" not in train(fast).err
    # Steps 3 and 4 train on prompts that were started with those of step 2.
    ahead = "trainer.v1.colocate_async.num_warmup_batches=2"
    run = train(fast, "trainer.v1.trainer_mode=colocate_async", ahead, steps(4))
    assert 'trainer.v1.trainer_mode: "sync" -> "colocate_async"' in run.err
    assert len(run.series("rollout_corr/rollout_is_mean")) == 3
    assert not run.series("timing_s/old_log_prob")
    # Stale tokens open a gap that would be a fault in a synchronous run.
    assert min(run.series("rollout_corr/k3_kl")[2:]) > 0.01
    assert max(run.series("rollout_corr/fresh_k3_kl")) < 1e-8
    assert "disagree" not in run.err
