"""Asynchronous training on shared devices, redone from its files in transformers and torch."""

import signal
import time
from operator import itemgetter

import pytest
import torch

import ferl
from support import oracle, staleness
from support.cluster import wait_until
from support.runs import assert_same_weights, started, steps
from support.staleness import GATED_REWARD, GATES, History, asynchronous, numbered_rows, rows_of


def test_stale_steps_are_redone_from_the_checkpoints_of_their_versions(train, model):
    run = train(*asynchronous(3), *staleness.VALIDATING, steps(8))
    history = History.of(run, model)
    assert history.assert_log_probs(staleness=3) > 0
    assert staleness.spans(run) > 0
    history.assert_validations()
    history.assert_updates()

    assert "importance weights for each token, truncated at 2" in run.err
    weights = []
    for step, samples in history.samples.items():
        for sample in samples:
            old = oracle.log_probs(history.models[step - 1], sample)
            weights += oracle.importance_weights(sample | {"old": old}).tolist()
        first, last = (
            torch.stack([end(staleness.versions_of(sample)) for sample in samples])
            for end in (min, max)
        )
        for name, expected in [
            ("spans", last - first + 1),
            ("staleness", step - 1 - last),
            ("staleness_worst", step - 1 - first),
        ]:
            logged = run.metrics[step][f"training/off_policy/trajectory_{name}/mean"]
            assert logged == pytest.approx(expected.float().mean().item())
    assert min(weights) < 0.5 and max(weights) > 2


def test_bypass_mode_clips_against_the_samplers_log_probs(train, model):
    def update(actor, samples, _step):
        samples = [s | {"old": oracle.own(s, itemgetter("log_probs"))} for s in samples]
        oracle.update_actor(actor, oracle.with_grpo_advantages(samples))

    # With the default seed, one token's ratio is within rounding of a bound of the clipping.
    bypass = ["algorithm.rollout_correction.bypass_mode=true", "rollout.seed=1"]
    run = train(*asynchronous(3), *bypass, steps(6))
    History.of(run, model).assert_updates(update)
    assert max(run.series("actor/pg_clipfrac")) > 0


def test_zero_staleness_gives_the_synchronous_run(train):
    run, synchronous = train(*asynchronous(0), steps(3)), train(*staleness.BUSY, steps(3), name="s")
    assert all(run.samples(step) == synchronous.samples(step) for step in (1, 2, 3))
    assert_same_weights(run, synchronous)


def test_a_paused_response_keeps_its_limit_and_no_cache_outlives_an_update(train, model, tmp_path):
    # Each step has the same two prompts, and each response would go on for ever.
    endless = ["rollout.ignore_eos=true", "data.max_response_length=16", "trainer.total_epochs=8"]
    # Prompts are read in chunks, so the groups begin and end in different passes.
    staggered = "rollout.max_num_batched_tokens=8"
    run = train(*asynchronous(3), *endless, staggered, numbered_rows(tmp_path, 2, {}), steps(8))
    history = History.of(run, model)
    lengths = {len(it["response_ids"]) for samples in history.samples.values() for it in samples}
    assert lengths == {16} and staleness.spans(run) > 0
    history.assert_log_probs(staleness=3)


def test_a_prompt_that_would_last_three_steps_is_waited_for(train, model, tmp_path):
    # The bound keeps the third step from ever coming, so only the patience ends this wait.
    slow = {"waits_for": "run/rollouts/3.jsonl", "patience": 1.5}
    run = train(*asynchronous(1), GATED_REWARD, numbered_rows(tmp_path, 8, {0: slow}), steps(4))
    assert 0 in rows_of(run, 1) + rows_of(run, 2)
    staleness.assert_each_row_once_an_epoch(run, rows=8, epochs=1)
    History.of(run, model).assert_log_probs(staleness=1)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_resume_trains_the_slow_prompt_and_repeats_none(train, settings, model, tmp_path, stop):
    rows = numbered_rows(tmp_path, 8, {0: {"waits_for": "go"}})
    common = [*asynchronous(1), GATED_REWARD, rows, "trainer.total_epochs=2", steps(8)]
    # After Ctrl-C, the only checkpoint is the one that it makes.
    saving = ["trainer.save_freq=-1"] * (stop == signal.SIGINT)
    with started("train", *settings(), *common, *saving, cwd=tmp_path) as child:
        # This row is started in step 2, which cannot end without the slow one.
        wait_until(lambda: (tmp_path / "scored-5").exists() or child.poll() is not None)
        child.send_signal(stop)
        error = child.communicate()[1]
    assert child.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130}[stop], error

    (tmp_path / "go").touch()
    run = train(*common)
    assert list(run.metrics) == list(range(1, 9))
    assert 0 not in rows_of(run, 1)
    staleness.assert_each_row_once_an_epoch(run, rows=8, epochs=2)
    history = History.of(run, model)
    worst = history.assert_log_probs(staleness=1)
    history.assert_updates()
    if stop == signal.SIGINT:
        # Only a group that the checkpoint held can be older than the checkpoint.
        assert worst == 1 and min(min(it["weight_versions"]) for it in run.samples(2)) == 0


def test_an_episode_ends_and_is_scored_during_an_update(train, tmp_path):
    seen = []

    @ferl.register_policy_loss("watchful")
    def loss(log_prob, advantages, response_mask, **_):
        """The driver calls it before each optimiser step."""
        (tmp_path / "go").touch()
        seen.append((tmp_path / "scored-0").exists())
        time.sleep(0 if seen[-1] else 0.2)
        return -(log_prob * advantages)[response_mask].mean(), {}

    (tmp_path / "gates.py").symlink_to(GATES)
    (tmp_path / "users.yaml").write_text("interaction: [{class_name: gates.Latecomer}]")
    # The first step's own rows are scored only once row 0 has nothing left to sample.
    prompt = {"waits_for": "waiting", "interaction_kwargs": {"is_late": False}}
    late = prompt | {"interaction_kwargs": {"is_late": True}}
    epochs = 30
    train(
        *asynchronous(1),
        GATED_REWARD,
        numbered_rows(tmp_path, 4, {0: late, 1: prompt, 2: prompt, 3: prompt}),
        "rollout.multi_turn.interaction_config_path=users.yaml",
        "rollout.agent.default_agent_loop=tool_agent",
        "rollout.multi_turn.max_turn_length=8",
        "actor.policy_loss.loss_mode=watchful",
        "actor.ppo_micro_batch_size_per_gpu=2",
        f"actor.ppo_epochs={epochs}",
        steps(2),
    )
    assert not seen[0] and seen[epochs - 1]
