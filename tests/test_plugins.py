"""Registered estimators and losses, against the built-in ones that they rewrite."""

import collections

import pytest
import torch

import ferl
from support.runs import read_tensors

MODES = [
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
]
# Several updates on each batch, so that the ratio leaves 1 and is clipped.
OFF_POLICY = ["actor.ppo_mini_batch_size=2", "actor.ppo_epochs=2", "actor.clip_ratio=0.01"]


def grpo(token_level_rewards, response_mask, index, epsilon=1e-6, config=None):
    scores, groups = token_level_rewards.sum(-1), collections.defaultdict(list)
    for row, group in enumerate(index):
        groups[group].append(row)
    for rows in groups.values():
        spread = scores[rows].std() + epsilon if config.norm_adv_by_std_in_grpo else 1
        scores[rows] = (scores[rows] - scores[rows].mean()) / spread
    advantages = scores[:, None] * response_mask
    return advantages, advantages


def clipped(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config):
    ratio = (log_prob - old_log_prob).exp()
    bounded = ratio.clamp(1 - config.clip_ratio_low, 1 + config.get("clip_ratio_high"))
    losses = torch.maximum(-advantages * ratio, -advantages * bounded)
    loss = ferl.agg_loss(losses, response_mask, loss_agg_mode, **config.global_batch_info)
    return loss, {"actor/my_kl": ferl.masked_mean(old_log_prob - log_prob, response_mask)}


def assert_same_update(one, other, model):
    start = read_tensors(model)
    one, other = (
        torch.cat([(read_tensors(run.model())[key] - start[key]).flatten() for key in start])
        for run in (one, other)
    )
    assert (one - other).norm() < 0.01 * other.norm()


@pytest.mark.parametrize("normalise", ["true", "false"])
def test_an_estimator(train, model, normalise):
    ferl.register_adv_est("mine")(grpo)
    setting = f"algorithm.norm_adv_by_std_in_grpo={normalise}"
    mine, built_in = train(setting, "algorithm.adv_estimator=mine", name="mine"), train(setting)
    for name in ("critic/advantages/max", "actor/grad_norm"):
        assert mine.series(name) == pytest.approx(built_in.series(name), rel=1e-4)
    assert_same_update(mine, built_in, model)


@pytest.mark.parametrize("mode", MODES)
def test_a_loss(train, model, mode):
    ferl.register_policy_loss("mine")(clipped)
    common = [*OFF_POLICY, f"actor.loss_agg_mode={mode}", "actor.clip_ratio_c=1e9"]
    mine, built_in = train(*common, "actor.policy_loss.loss_mode=mine", name="mine"), train(*common)
    assert built_in.metrics[1]["actor/pg_clipfrac"] > 0
    for name in ("actor/pg_loss", "actor/grad_norm"):
        assert mine.series(name) == pytest.approx(built_in.series(name), rel=1e-3, abs=1e-5)
    assert mine.series("actor/my_kl") == pytest.approx(built_in.series("actor/ppo_kl"), abs=1e-4)
    assert_same_update(mine, built_in, model)


def test_keyword_arguments_take_all_that_verl_passes(settings):
    seen = {}

    @ferl.register_policy_loss("mine")
    def loss(**arguments):
        seen.update(arguments)
        return (arguments["log_prob"] * arguments["rollout_is_weights"]).sum()

    choices = {"actor.policy_loss.loss_mode": "mine"}
    with torch.no_grad():
        result = ferl.train(choices, *settings(), "algorithm.rollout_correction.rollout_is=token")
    assert result.metrics["actor/grad_norm"] > 0
    assert seen["config"].policy_loss.loss_mode == "mine"
    assert seen["config"].global_batch_info["batch_num_tokens"] == seen["response_mask"].sum()
    assert seen["advantages"].shape == seen["old_log_prob"].shape == seen["response_mask"].shape


def test_an_exception_names_the_users_line(train):
    @ferl.register_adv_est("mine")
    def estimator(response_mask):
        return response_mask @ response_mask.flatten()

    error = train("algorithm.adv_estimator=mine", status=1).err
    line = estimator.__code__.co_firstlineno + 2
    assert f"error: {__file__}, line {line}: `mine` raised RuntimeError" in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda response_mask: response_mask, "returned Tensor[16, "),
        (lambda response_mask: (response_mask[:, 0],) * 2, "(Tensor[16], Tensor[16])"),
        (lambda response_mask: (response_mask[:2],) * 2, "shape [2, "),
        (lambda response_mask: (response_mask / 0,) * 2, "inf"),
        (lambda config: config.gama, "no setting `gama`"),
    ],
)
def test_a_faulty_estimator(train, function, cause):
    ferl.register_adv_est("mine")(function)
    assert cause in train("algorithm.adv_estimator=mine", status=1).err


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: None, "returned NoneType"),
        (lambda log_prob: (log_prob, {}), "as its loss"),
        (lambda old_log_prob: (old_log_prob.sum(), {}), "does not depend on log_prob"),
        (lambda log_prob: (log_prob.sum(), {"rows": log_prob}), "the metric `rows`"),
    ],
)
def test_a_faulty_loss(train, function, cause):
    ferl.register_policy_loss("mine")(function)
    assert cause in train("actor.policy_loss.loss_mode=mine", status=1).err


def test_mistakes_in_registering_are_raised_at_once():
    with pytest.raises(ferl.FerlError, match="reward_baselines"):
        ferl.register_adv_est("mine")(lambda response_mask, reward_baselines: None)
    with pytest.raises(ferl.FerlError, match="needs a name"):
        ferl.register_policy_loss(clipped)


@pytest.mark.parametrize(("mode", "expected"), [*zip(MODES, [4, 12, 6, 4.5, 2], strict=True)])
def test_agg_loss_ignores_what_is_masked(mode, expected):
    losses = torch.tensor([[2, torch.nan, 4], [6, 7, 8], [9, 9, 9]])
    mask = torch.tensor([[1, 0, 1], [1, 0, 0], [0, 0, 0]])
    assert ferl.agg_loss(losses, mask, mode) == expected
    assert ferl.agg_loss(losses, mask * 0, mode) == 0
    assert ferl.masked_mean(losses, mask, axis=-1).tolist() == [3, 6, 0]
