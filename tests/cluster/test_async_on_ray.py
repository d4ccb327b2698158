"""Asynchronous training on several workers, redone in transformers and torch."""

from functools import partial

import pytest

from support import async_combinations, staleness
from support.faults import Sabotage, faults_in, workers_in
from support.runs import gradient_error, steps, tokens
from support.staleness import BUSY, VALIDATING, History, asynchronous, numbered_rows

pytestmark = pytest.mark.usefixtures("cluster")
# Sampling then takes far longer than an update, so new weights arrive in the middle of a response.
LONG = ["rollout.ignore_eos=true", "data.max_response_length=80", "rollout.max_num_seqs=2"]


def separate(learners: int = 1, samplers: int = 1) -> list[str]:
    return [f"trainer.n_workers_per_node={learners}", f"rollout.n_workers_per_node={samplers}"]


def test_each_side_has_its_own_layout(train, model):
    split = [*separate(2, 2), "actor.tensor_model_parallel_size=1"]
    # A split sampler is slow enough with fewer tokens.
    split += ["rollout.tensor_model_parallel_size=2", "data.max_response_length=24"]
    run = train(*asynchronous(3, "separate_async"), *LONG, *split, steps(5))
    assert len(workers_in(run.folder)) == 4
    history = History.of(run, model)
    assert history.assert_log_probs(staleness=3) > 0
    assert staleness.spans(run) > 0
    history.assert_updates()


def test_zero_staleness_on_separate_devices_gives_the_synchronous_update(train):
    run = train(*asynchronous(0, "separate_async"), *separate(), steps(2))
    synchronous = train(*BUSY, steps(2), name="synchronous")
    assert len(workers_in(run.folder)) == 2
    assert all(tokens(run, step) == tokens(synchronous, step) for step in (1, 2))
    assert gradient_error(run, synchronous) < 1e-5


def test_one_step_off_outlives_its_sampler_and_repeats_no_prompt(train, model, tmp_path):
    sabotage = Sabotage(tmp_path / "run")
    sabotage.while_sampling(step=3)
    data = [numbered_rows(tmp_path, 8, {}), "trainer.total_epochs=2", steps(8)]
    mode = ["actor_rollout_ref.hybrid_engine=false", *separate()]
    run = train(*BUSY, *LONG, *mode, *data, *sabotage.settings())
    (fault,) = faults_in(run.folder)
    assert (fault["side"], fault["cause"]) == ("sampler", "was killed by SIGKILL")
    assert f"sampler 0 on {fault['host']}" in run.err
    staleness.assert_each_row_once_an_epoch(run, rows=8, epochs=2)
    history = History.of(run, model)
    assert history.assert_log_probs(staleness=1) == 1
    history.assert_updates()
    assert staleness.spans(run) == 0


def test_workers_that_share_their_devices_outlive_a_loss(train, model, tmp_path):
    sabotage = Sabotage(tmp_path / "run")
    sabotage.while_updating(step=3)
    data = [numbered_rows(tmp_path, 8, {}), "trainer.total_epochs=2", steps(8)]
    two = ["trainer.n_workers_per_node=2", "rollout.tensor_model_parallel_size=1"]
    run = train(*asynchronous(3), *two, *data, "rollout.max_num_seqs=4", *sabotage.settings())
    assert [(fault["phase"], fault["step"]) for fault in faults_in(run.folder)] == [("updating", 3)]
    staleness.assert_each_row_once_an_epoch(run, rows=8, epochs=2)
    history = History.of(run, model)
    assert history.assert_log_probs(staleness=3) > 0
    assert staleness.spans(run) > 0
    history.assert_updates()


def test_fully_async_without_partial_rollouts(train, model):
    run = train(
        *BUSY,
        *LONG,
        *separate(),
        "actor_rollout_ref.hybrid_engine=false",
        "data.train_batch_size=0",
        "async_training.trigger_parameter_sync_step=2",
        "async_training.staleness_threshold=1",
        "async_training.partial_rollout=false",
        "trainer.v1.sampler.max_off_policy_threshold=2",
        "rollout.total_rollout_steps=16",
        "trainer.total_training_steps=null",
        *VALIDATING,
    )
    assert run.saved_steps() == [2, 4, 6, 8]
    history = History.of(run, model)
    assert history.assert_log_probs(staleness=3) > 1
    assert staleness.spans(run) == 0
    history.assert_validations()
    history.assert_updates()


@pytest.mark.parametrize(
    "check",
    [
        async_combinations.hybrid_with_lora_tools_and_a_filter,
        async_combinations.ppo_with_a_reward_model,
        async_combinations.dpo_with_the_batch_reward_manager,
        async_combinations.a_streaming_agent,
        async_combinations.experts_with_the_samplers_routes,
        async_combinations.images_in_prompts_and_from_tools,
    ],
)
def test_it_combines_on_separate_devices(train, tmp_path, check):
    mode = asynchronous(async_combinations.STALENESS, "separate_async")
    check(partial(train, *mode, *separate(), "rollout.max_num_seqs=4"), tmp_path)
