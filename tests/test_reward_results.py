"""What a run makes of rewards that differ in form, or are missing."""

import json
from statistics import mean

import pytest


def test_a_field_is_averaged_over_the_samples_that_have_it(train):
    run = train(
        "custom_reward_function.name=numbers_and_dicts",
        "data.shuffle=false",
        "algorithm.filter_groups={enable:true,metric:score}",
        "trainer.test_freq=1",
        "rollout.val_kwargs={n:4,temperature:1}",
    )
    for samples, names in [
        (run.samples(), {"acc": "reward/field/acc", "style": "reward/field/style"}),
        (
            run.validation(1),
            {"acc": "val-core/toy/acc/mean@4", "style": "val-aux/toy/style/mean@4"},
        ),
    ]:
        for field, metric in names.items():
            values = [sample[field] for sample in samples if field in sample]
            assert 0 < len(values) < len(samples)
            assert run.metrics[1][metric] == pytest.approx(mean(values))
    assert not any("note" in name for name in run.metrics[1])


@pytest.mark.parametrize(
    ("unscorable", "on_failure", "advantages"),
    [
        ("None", "lowest_score", (-2 / 3, 1 / 3)),
        ("float('nan')", "leave_out", (-2 / 3, 1 / 3)),
        ("float('inf')", "lowest_score", (-1 / 2, 1 / 2)),
        ("'text'", "lowest_score", (-1 / 2, 1 / 2)),
    ],
)
def test_an_unscorable_sample_is_left_out_or_scores_lowest(
    train, unscorable, on_failure, advantages
):
    values = json.dumps(["-1", "-2", unscorable, "-1"])
    run = train(
        f"reward.on_failure={on_failure}",
        "data.train_batch_size=1",
        "actor.ppo_mini_batch_size=1",
        "algorithm.norm_adv_by_std_in_grpo=false",
        "custom_reward_function.name=listed",
        f"custom_reward_function.reward_kwargs.values={values}",
        "reward.num_workers=1",
        "reward.max_failure_fraction=0.25",
    )
    metrics = run.metrics[1]
    assert metrics["reward/unscored"] == 1
    found = metrics["critic/advantages/min"], metrics["critic/advantages/max"]
    assert found == pytest.approx(advantages)


def test_a_step_whose_rewards_are_all_none_stops_the_run(train):
    nothing = ["custom_reward_function.name=listed", "data.train_batch_size=1"]
    values = f"custom_reward_function.reward_kwargs.values={['None'] * 4}"
    run = train(*nothing, values, "actor.ppo_mini_batch_size=1", status=1)
    assert "the function returned None" in run.err


def test_timeouts_are_counted(train):
    run = train(
        "custom_reward_function.name=stuck_on_the_first_row",
        "data.shuffle=false",
        "rollout.n=3",
        "reward.num_workers=2",
        "reward.timeout_s=1",
        "reward.max_failure_fraction=0.5",
    )
    scores = [sample["score"] for sample in run.samples()]
    assert scores[:3] == [0] * 3 and 1 in scores
    assert run.metrics[1]["reward/timeouts"] == scores.count(0)
