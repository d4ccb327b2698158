"""Rewards in a run: reward models, failing functions and `ferl eval`."""

import json
from statistics import mean, pstdev

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from support import oracle, tiny
from support.data import make_row, read_lines
from support.runs import REWARDS

NOTHING_SCORED = [
    "custom_reward_function.name=broken",
    "reward.max_failure_fraction=1",
    "reward.on_failure=leave_out",
]


def test_a_reward_model_scores_the_conversation(train, tmp_path):
    kind = AutoModelForSequenceClassification
    folder = tiny.write_model(tmp_path / "judge", "qwen2", kind, seed=2, num_labels=1)
    run = train(
        "custom_reward_function.path=null",
        "reward.reward_model.enable=true",
        f"reward.reward_model.model_path={folder}",
    )
    judge, tokenizer = oracle.load(folder, kind), tiny.load_tokenizer(folder)
    for sample in run.samples():
        answer = {"role": "assistant", "content": sample["output"]}
        ids = tokenizer.apply_chat_template([*make_row(int(sample["gts"]))["prompt"], answer])
        expected = judge(torch.tensor([ids["input_ids"]])).logits.item()
        assert sample["score"] == pytest.approx(expected, abs=1e-4)


def test_reward_kwargs_reach_the_function(train):
    run = train(
        "custom_reward_function.name=constant", "+custom_reward_function.reward_kwargs.value=0.95"
    )
    assert run.metrics[1]["critic/score/mean"] == pytest.approx(0.95)
    assert run.metrics[1]["actor/grad_norm"] == 0


def test_a_function_that_always_raises_stops_the_run(train):
    assert "the grader is broken" in train("custom_reward_function.name=broken", status=1).err


def test_eval_reports_mean_best_and_majority(cli, settings, tmp_path):
    output = cli("eval", *settings(), "rollout.val_kwargs.n=4", "rollout.val_kwargs.temperature=1")
    metrics = json.loads(output.out)
    groups = oracle.groups(read_lines(tmp_path / "run" / "validation" / "0.jsonl"))
    accuracies = [[sample["acc"] for sample in group] for group in groups]
    assert [len(group) for group in accuracies] == [4] * 6

    assert metrics["val-core/toy/acc/mean@4"] == pytest.approx(mean(map(mean, accuracies)))
    assert metrics["val-aux/toy/acc/std@4"] == pytest.approx(mean(map(pstdev, accuracies)))
    # The chance that four draws with replacement hold a right answer, which resampling estimates.
    best = mean(1 - (1 - mean(group)) ** 4 for group in accuracies)
    assert metrics["val-core/toy/acc/best@4/mean"] == pytest.approx(best, abs=0.04)
    assert 0 < metrics["val-core/toy/acc/maj@4/mean"] < best


def test_eval_of_a_checkpoint_equals_the_runs_own_validation(train, cli, val_file):
    run = train("trainer.test_freq=1")
    output = cli(
        "eval",
        f"model.path={run.model()}",
        f"data.val_files={val_file}",
        "data.max_response_length=12",
        f"custom_reward_function.path={REWARDS}",
        "trainer.device=cpu",
    )
    expected = {name: value for name, value in run.metrics[1].items() if name.startswith("val-")}
    assert expected
    assert json.loads(output.out) == pytest.approx(expected)


def test_eval_says_that_it_does_not_resume(train, cli, settings):
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={train().checkpoint()}"]
    assert "scores model.path" in cli("eval", *settings(), *resume).err


def test_a_step_with_no_reward_at_all_says_that_it_learnt_nothing(train):
    run = train(*NOTHING_SCORED)
    assert "update was skipped" in run.err
    assert run.metrics[1]["reward/unscored"] == 16


def test_a_temperature_too_small_to_divide_by_is_greedy(train):
    run, greedy = train("rollout.temperature=1e-40"), train("rollout.temperature=0", name="greedy")
    assert run.samples() == greedy.samples()
    assert run.metrics[1]["actor/grad_norm"] == 0


@pytest.mark.parametrize("labels", [None, 2], ids=["language model", "two labels"])
def test_a_reward_model_must_give_one_score(train, model, tmp_path, labels):
    if labels:
        kind = AutoModelForSequenceClassification
        model = tiny.write_model(tmp_path / "judge", "qwen2", kind, num_labels=labels)
    run = train(
        "custom_reward_function.path=null",
        "reward.reward_model.enable=true",
        f"reward.reward_model.model_path={model}",
        status=1,
    )
    assert "sequence classifier with one label" in run.err


def test_a_step_with_nothing_scored_reports_no_score(train):
    run = train(*NOTHING_SCORED)
    assert run.metrics[1]["reward/unscored"] == 16
    assert "critic/score/mean" not in run.metrics[1]
