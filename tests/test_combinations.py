"""Every estimator with every loss, and each with LoRA, KL and dynamic sampling on and off."""

import math
from itertools import combinations

import pytest

from support.runs import KL_LOSS, LORA

ESTIMATORS = [
    *("gae", "grpo", "grpo_vectorized", "grpo_passk", "gdpo", "gpg", "opo", "remax"),
    *("rloo", "rloo_vectorized", "reinforce_plus_plus", "reinforce_plus_plus_baseline"),
    *("optimal_token_baseline", "tir_optimal_token_baseline"),
]
LOSSES = [
    *("vanilla", "gspo", "cispo", "gpg", "sapo", "dro", "dppo_tv", "dppo_kl"),
    *("clip_cov", "kl_cov", "geo_mean", "bypass_mode", "dpo"),
]
REQUIRED = {
    "gdpo": ["+algorithm.gdpo_reward_keys=[score,acc]"],
    "dro": ["actor.policy_loss.dro_beta=0.1"],
}
SWITCHES = {
    "lora": LORA,
    "kl": [*KL_LOSS, "algorithm.use_kl_in_reward=true"],
    "filter": ["algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=acc"],
}
# Any two switches take all four pairs of values here.
PATTERNS = [(), ("lora", "kl"), ("lora", "filter"), ("kl", "filter")]
TABLE = [
    (estimator, loss, PATTERNS[(row + column) % len(PATTERNS)])
    for row, estimator in enumerate(ESTIMATORS)
    for column, loss in enumerate(LOSSES)
]


def test_the_table_covers_every_pair():
    cases = [(estimator, loss, *(name in on for name in SWITCHES)) for estimator, loss, on in TABLE]
    sizes = [len(ESTIMATORS), len(LOSSES), 2, 2, 2]
    for a, b in combinations(range(len(sizes)), 2):
        assert len({(case[a], case[b]) for case in cases}) == sizes[a] * sizes[b]


@pytest.mark.parametrize(
    ("estimator", "loss", "on"), TABLE, ids=["-".join([e, loss, *on]) for e, loss, on in TABLE]
)
def test_it_trains(train, estimator, loss, on):
    run = train(
        f"algorithm.adv_estimator={estimator}",
        f"actor.policy_loss.loss_mode={loss}",
        *REQUIRED.get(estimator, []),
        *REQUIRED.get(loss, []),
        *(setting for name in on for setting in SWITCHES[name]),
        "actor.ppo_mini_batch_size=2",
        "data.max_response_length=6",
        "trainer.total_training_steps=2",
        "trainer.save_last=false",
        # A Python process takes longer to start than these steps take.
        "reward.num_workers=1",
    )
    assert list(run.metrics) == [1, 2]
    for data in run.metrics.values():
        assert all(value is not None and math.isfinite(value) for value in data.values()), data
        assert data["actor/grad_norm"] > 0


@pytest.mark.parametrize(
    ("method", "conflict"),
    [
        ("actor.policy_loss.loss_mode=dpo", "rollout.n=1"),
        ("actor.policy_loss.loss_mode=dpo", "critic.enable=true"),
        ("algorithm.adv_estimator=gae", "critic.enable=false"),
        ("algorithm.adv_estimator=grpo", "algorithm.use_pf_ppo=true"),
        ("algorithm.adv_estimator=grpo_passk", "rollout.n=1"),
    ],
)
def test_a_combination_without_meaning_is_refused_at_start_up(train, method, conflict):
    assert conflict.partition("=")[0] in train("--dry-run", method, conflict, status=1).err
