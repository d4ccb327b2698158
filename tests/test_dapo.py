"""Dynamic sampling and overlong shaping."""

import re

import pytest
from transformers import AutoModelForSequenceClassification as Classifier

from support import oracle, rewards, tiny
from support.data import make_rows, write_rows
from support.runs import DAPO, steps

FILTER = ["algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=seq_reward"]
HALF_CONSTANT = [*FILTER, "custom_reward_function.name=constant_on_even_rows", "data.shuffle=false"]


def rows_of(run, step):
    return [int(group[0]["gts"]) for group in oracle.groups(run.samples(step))]


def test_survivors_are_taken_in_draw_order_and_trained_on(train, model):
    run = train(*HALF_CONSTANT)
    assert rows_of(run, 1) == [1, 3, 5, 7]
    assert run.metrics[1]["train/num_gen_batches"] == 2
    actor = oracle.Learner(oracle.load(model))
    oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples()))
    actor.assert_metrics(run.metrics[1])


def test_extra_sampling_does_not_shorten_the_run(train, tmp_path):
    run = train(
        *HALF_CONSTANT,
        f"data.train_files={write_rows(tmp_path / 'sixteen.jsonl', make_rows(16))}",
        "trainer.total_training_steps=6",
        "trainer.test_freq=100",
    )
    assert len(run.series("actor/grad_norm")) == 6
    for step in range(1, 7):
        assert [row % 2 for row in rows_of(run, step)] == [1] * 4
    assert run.metrics[6]["training/epoch"] >= 2
    assert "val-core/toy/acc/mean@1" in run.metrics[6]
    assert run.saved_steps() == [6]


def test_too_few_survivors_reports_all_wrong_and_all_right(train):
    run = train(
        *FILTER,
        "custom_reward_function.name=right_on_every_fourth_row",
        "data.shuffle=false",
        "algorithm.filter_groups.max_num_gen_batches=3",
        status=1,
    )
    assert re.search(r"\b9\b\D*all.wrong", run.err)
    assert re.search(r"\b3\b\D*all.right", run.err)
    assert "on_shortfall" in run.err


def test_too_few_survivors_saves_first(train, tmp_path):
    rows = make_rows(40)
    file = write_rows(tmp_path / "dries_up.jsonl", rows[1:8:2] + rows[::2])
    run = train(
        *HALF_CONSTANT,
        f"data.train_files={file}",
        "algorithm.filter_groups.max_num_gen_batches=3",
        "trainer.total_training_steps=3",
        status=1,
    )
    assert run.saved_steps() == [1]


def test_a_reward_of_zero_ends_after_three_rounds(train):
    rounds = "algorithm.filter_groups.max_num_gen_batches=3"
    train()
    run = train(*FILTER, "custom_reward_function.name=constant", rounds, steps(2), status=1)
    assert "survived 12 draws: 12 were all wrong, 0 all right" in run.err
    assert "Step 1 is saved" in run.err and "on_shortfall=short_batch" in run.err


def test_the_recipe_filters_a_reward_without_acc_by_its_score(train, tmp_path):
    file = tmp_path / "no_acc.py"
    file.write_text(
        "def compute_score(solution_str, ground_truth, **_):\n"
        "    return {'score': int(ground_truth) % 2 * sum(solution_str.encode())}\n"
    )
    run = train(*DAPO, f"custom_reward_function.path={file}", "data.shuffle=false")
    assert rows_of(run, 1) == [1, 3, 5, 7]


def test_a_reward_model_has_no_fields(train, tmp_path):
    folder = tiny.write_model(tmp_path / "judge", "qwen2", Classifier, num_labels=1)
    judge = [
        "custom_reward_function.path=null",
        "reward.reward_model.enable=true",
        f"reward.reward_model.model_path={folder}",
    ]
    for key, *others in [
        ["algorithm.filter_groups.metric", *DAPO],
        ["algorithm.gdpo_reward_keys", "algorithm.adv_estimator=gdpo"],
    ]:
        error = train(*judge, *others, f"{key}=style", "--dry-run", status=1).err
        assert f"{key}: it names the field `style`" in error
    assert train(*judge, *DAPO).metrics[1]["actor/grad_norm"] > 0


def test_a_short_batch_on_request(train):
    run = train(
        *HALF_CONSTANT,
        "algorithm.filter_groups.max_num_gen_batches=1",
        "algorithm.filter_groups.on_shortfall=short_batch",
    )
    assert rows_of(run, 1) == [1, 3]
    assert run.metrics[1]["actor/grad_norm"] > 0


def test_the_recipe_penalises_overlong_responses(train):
    run = train(*DAPO, "reward_model.overlong_buffer.len=4")
    lengths, scores = [], []
    for sample in run.samples():
        lengths.append(len(sample["response_ids"]))
        plain = rewards.compute_score("toy", sample["output"], sample["gts"])["score"]
        scores.append(plain - max(0, lengths[-1] - 8) / 4)
    assert min(lengths) < 8 < max(lengths)
    assert run.metrics[1]["critic/score/mean"] == pytest.approx(sum(scores) / 16, abs=1e-6)
    assert all({s["acc"] for s in group} == {0, 1} for group in oracle.groups(run.samples()))
