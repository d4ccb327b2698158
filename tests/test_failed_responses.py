"""A response that breaks its reward or its agent is a bad response, in training and validation."""

import json
import zlib
from collections import defaultdict
from statistics import mean

import pytest

from support import oracle
from support.data import make_row, question, write_rows

GRADERS = """\
import zlib

def kind(text):
    return zlib.crc32(text.encode()) % 3

def compute_score(data_source, solution_str, **_):
    answer = int(["7", "9", "dunno"][kind(solution_str)])
    wrong = -1.0 if data_source == "signed" else 0.0
    return {"score": 1.0 if answer == 7 else wrong, "acc": answer == 7, "pred": str(answer)}

def by_truth(data_source, solution_str, ground_truth, extra_info):
    return float(solution_str == ground_truth)

class Game:
    def reset(self, seed, options):
        assert options["extra_info"]["index"] != 0, "this row has no game"
        self.turns = 0
        return "Go."

    def step(self, action):
        self.turns += 1
        assert self.turns == 1 or kind(action) != 2, "no such move"
        return "Again.", 1.0, self.turns == 2, False, {}
"""
VALIDATE = ["trainer.test_freq=1", "rollout.val_kwargs={n:4,temperature:1}"]


def kind(sample: dict) -> str:
    return ["right", "wrong", "failed"][zlib.crc32(sample["output"].encode()) % 3]


@pytest.fixture
def graded(train, tmp_path):
    (tmp_path / "graders.py").write_text(GRADERS)

    def run(*settings, **options):
        reward = ["custom_reward_function.path=graders.py", "reward.max_failure_fraction=0.9"]
        return train(*reward, *settings, **options)

    return run


@pytest.fixture
def two_sources(tmp_path) -> list[str]:
    rows = [make_row(i) | {"data_source": ["plain", "signed"][i % 2]} for i in range(24)]
    file = write_rows(tmp_path / "two.jsonl", rows)
    sizes = ["data.train_batch_size=8", "actor.ppo_mini_batch_size=8", "data.shuffle=false"]
    return [f"data.train_files={file}", f"data.val_files={file}", *sizes]


def test_a_failure_scores_the_lowest_of_its_group_or_of_its_source(graded, two_sources, model):
    run = graded(*two_sources, *VALIDATE)
    samples, metrics = run.samples(), run.metrics[1]
    penalties = set()
    for group in oracle.groups(samples):
        lowest = min([0, *(sample["score"] for sample in group if kind(sample) != "failed")])
        for sample in group:
            assert ("reward_error" in sample) == (kind(sample) == "failed")
            if kind(sample) == "failed":
                assert (sample["score"], sample["acc"]) == (lowest, 0)
                penalties.add(lowest)
    assert penalties == {0, -1}
    assert metrics["reward/unscored"] == sum(kind(sample) == "failed" for sample in samples)
    assert metrics["reward/left_out"] == 0 and "will get the lowest score" in run.err
    assert metrics["reward/field/acc"] == mean(kind(sample) == "right" for sample in samples)
    actor = oracle.Learner(oracle.load(model))
    oracle.update_actor(actor, oracle.with_grpo_advantages(samples), prompts=8)
    actor.assert_metrics(metrics)

    for source, lowest in [("plain", 0), ("signed", -1)]:
        own = [sample for sample in run.validation(1) if sample["data_source"] == source]
        scores = [1 if kind(sample) == "right" else lowest for sample in own]
        assert [sample["score"] for sample in own] == scores
        assert metrics[f"val-aux/{source}/reward/mean@4"] == pytest.approx(mean(scores))
        shares = [mean(kind(sample) == "right" for sample in group) for group in oracle.groups(own)]
        assert metrics[f"val-core/{source}/acc/mean@4"] == pytest.approx(mean(shares))
        best = mean(1 - (1 - share) ** 4 for share in shares)
        assert metrics[f"val-core/{source}/acc/best@4/mean"] == pytest.approx(best)
        assert metrics[f"val-core/{source}/acc/maj@4/mean"] < mean(shares) + 0.1
    failed = sum(kind(sample) == "failed" for sample in run.validation(1))
    assert (metrics["val-aux/unscored"], metrics["val-aux/left_out"]) == (failed, 0)


def test_a_key_leaves_failures_out_and_a_lone_survivor_learns_nothing(graded, two_sources):
    unscaled = "algorithm.norm_adv_by_std_in_grpo=false"
    run = graded(*two_sources, *VALIDATE, "reward.on_failure=leave_out", "rollout.n=2", unscaled)
    metrics, advantages, survivors = run.metrics[1], [], 0
    for group in oracle.groups(run.samples()):
        scored = [sample for sample in group if kind(sample) != "failed"]
        assert [sample for sample in group if sample["score"] is not None] == scored
        survivors += len(scored) == 1 and scored[0]["score"] != 0
        for sample in scored:
            advantage = sample["score"] - mean(other["score"] for other in scored)
            advantages += [advantage] * len(sample["response_ids"])
    assert survivors > 0 and "will be left out" in run.err
    assert metrics["critic/advantages/mean"] == pytest.approx(mean(advantages), abs=1e-9)
    assert metrics["critic/advantages/max"] == max(advantages)
    assert metrics["reward/left_out"] == metrics["reward/unscored"] > 0
    plain = [kind(sample) for sample in run.validation(1) if sample["data_source"] == "plain"]
    share = plain.count("right") / (len(plain) - plain.count("failed"))
    assert metrics["val-core/plain/acc/mean@4"] == pytest.approx(share)


def test_a_failed_greedy_response_is_a_low_baseline(graded, two_sources):
    run = graded(*two_sources, "algorithm.adv_estimator=remax")
    samples = run.samples()
    assert run.metrics[1]["reward/unscored"] > sum(kind(sample) == "failed" for sample in samples)
    assert None not in [sample[name] for sample in samples for name in ("score", "greedy_score")]


def test_a_source_on_which_all_fail_has_no_accuracy_and_gdpo_goes_on(train):
    gdpo = ["algorithm.adv_estimator=gdpo", "algorithm.gdpo_reward_keys=[format]"]
    broken = ["custom_reward_function.name=broken", "reward.max_failure_fraction=1"]
    metrics = train(*gdpo, *broken, "trainer.test_freq=1").metrics[1]
    assert metrics["val-core/toy/acc/mean@1"] == metrics["critic/score/max"] == 0
    assert "the grader is broken" in train(broken[0], name="stopped", status=1).err


def test_a_move_that_breaks_the_environment_forfeits_the_episode(graded):
    game = ["rollout.agent.environment=graders.py:Game", "rollout.multi_turn.max_turn_length=6"]
    run = graded(*game, "data.max_response_length=120", "data.shuffle=false", "rollout.n=6")
    scores = defaultdict(set)
    for sample in run.samples():
        scores[sample.get("reward_error", "").rpartition(": ")[2]].add(sample["score"])
    assert scores == {"": {2}, "no such move": {0}, "this row has no game": {None}}
    assert run.metrics[1]["reward/left_out"] == 6


def test_rows_with_no_ground_truth_are_reported_with_their_columns(graded, tmp_path):
    rows = [{"prompt": question(index), "solution": "7"} for index in range(4)]
    data = [f"data.train_files={write_rows(tmp_path / 'a.jsonl', rows)}", "data.val_files=[]"]
    warning = graded(*data, "custom_reward_function.name=by_truth", "--dry-run").err
    assert "has a ground truth" in warning and "`solution`" in warning
    assert "ground truth" not in graded(*data, "--dry-run").err
    named = ["custom_reward_function.name=by_truth", "data.answer_key=solution"]
    assert "ground truth" not in graded(*data, *named, "--dry-run").err
    built_in = ["custom_reward_function.path=null", "data.default_data_source=openai/gsm8k"]
    assert "`solution`" in graded(*data, *built_in, "--dry-run", status=1).err

    rows = [{"prompt": question(index), "answer": "77 7"[index]} for index in range(4)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "row 3" in graded(*data, *built_in, "--dry-run", status=1).err
