"""The run watches itself: each trouble gets one warning, with the key to change."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ferl
from support.runs import KL_LOSS, read_tensors, steps

FAST = ["trainer.save_last=false", "trainer.rollout_data_dir=null", "trainer.total_epochs=1000"]


def warnings(run) -> dict[str, tuple[int, str]]:
    """The step and the text of each, by its metric. None may come twice."""
    found = re.findall(r"warning: step (\d+): (.*) \((\S+)\)\n  hint: (.*)", run.err)
    by_metric = {metric: (int(step), f"{what} {hint}") for step, what, metric, hint in found}
    assert len(by_metric) == len(found), run.err
    return by_metric


@pytest.fixture
def reward(tmp_path):
    def write(body: str) -> str:
        file = tmp_path / "reward.py"
        file.write_text(f"import time, zlib\ndef compute_score(solution_str, **_):\n    {body}\n")
        return f"custom_reward_function.path={file}"

    return write


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_run_gets_none(train, dtype):
    sound = ["data.max_response_length=40", "actor.optim.lr=1e-4", f"rollout.dtype={dtype}"]
    assert "warning" not in train(*FAST, *KL_LOSS, *sound, steps(12)).err


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["custom_reward_function.name=constant"], "custom_reward_function.path"),
        (["custom_reward_function.name=right_on_every_fourth_row"], "filter_groups.enable"),
        (["rollout.temperature=0"], "rollout.do_sample"),
    ],
)
def test_equal_rewards(train, overrides, key):
    run = train(*FAST, *overrides, "data.train_batch_size=16", "rollout.n=2", steps(6))
    step, text = warnings(run)["critic/score/mean"]
    assert step == 4 and key in text
    assert run.series("reward/constant_groups_ratio") == [1] * 6


def test_cut_off_answers(train):
    run = train(*FAST, "data.max_response_length=2", steps(12))
    assert "data.max_response_length" in warnings(run)["response_length/clip_ratio"][1]


def test_entropy_collapse(train):
    run = train(*FAST, "actor.entropy_coeff=-10", "actor.optim.lr=3e-2", steps(30))
    assert "actor.entropy_coeff" in warnings(run)["actor/entropy"][1]


def test_a_jump_in_kl_is_seen_across_a_resume(train):
    assert not warnings(train(*KL_LOSS, "actor.optim.lr=1e-5", steps(7))).get("actor/kl_loss")
    step, text = warnings(train(*KL_LOSS, "actor.optim.lr=3e-2", steps(10)))["actor/kl_loss"]
    assert step == 9 and "actor.kl_loss_coef" in text


def test_a_jump_in_the_gradient_norm(train, reward):
    unscaled = "algorithm.norm_adv_by_std_in_grpo=false"
    train(unscaled, steps(6))
    run = train(unscaled, steps(8), reward("return zlib.crc32(solution_str.encode()) % 1000"))
    step, text = warnings(run)["actor/grad_norm"]
    assert step == 7 and "actor.optim.lr" in text


def test_a_reward_that_often_fails_is_explained_and_not_repeated(train, reward):
    failing = reward("return 1 / (zlib.crc32(solution_str.encode()) % 4)")
    run = train(*FAST, failing, "data.train_batch_size=16", steps(8))
    assert "reward_error" in warnings(run)["reward/unscored_ratio"][1]
    assert 1 <= run.err.count("ZeroDivisionError") <= 2
    counts = run.series("reward/unscored")
    assert run.series("reward/unscored_ratio") == [count / 64 for count in counts]


def test_a_trouble_that_outlasts_a_resume_is_reported_once_more(train):
    constant = ["custom_reward_function.name=constant", "data.train_batch_size=32", "rollout.n=2"]
    assert warnings(train(*constant, steps(3)))["critic/score/mean"][0] == 2
    assert warnings(train(*constant, steps(6)))["critic/score/mean"][0] == 4


class Catcher(TorchDispatchMode):
    """Finds the tensors that a worker fills with `values` as it loads a model."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self.values, self.caught = values, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.copy_.default and result.flatten().equal(self.values):
            self.caught.append(result)
        return result


def test_the_samplers_gap_stays_flat_until_a_tensor_is_perturbed(train, model):
    still = ["actor.optim.lr=0", "trainer.total_epochs=1000", "trainer.rollout_data_dir=null"]
    run = train(*still, steps(200))
    gaps = run.series("training/rollout_probs_diff_max")
    assert len(gaps) == 200 and max(gaps) < 1e-5
    assert sum(gaps[-50:]) <= 2 * sum(gaps[:50])
    assert "rollout_corr/k3_kl" not in warnings(run)

    catcher = Catcher(read_tensors(model)["model.norm.weight"])

    @ferl.register_adv_est("perturbing")
    def perturbing(token_level_rewards, response_mask):
        """It runs between sampling and learning, so the two see the tensor in different states."""
        catcher.caught[0].copy_(catcher.caught[0].flip(0))
        advantages = token_level_rewards.sum(-1, keepdim=True) * response_mask
        return advantages, advantages

    with catcher:
        run = train(*still, "algorithm.adv_estimator=perturbing", steps(203))
    step, text = warnings(run)["rollout_corr/k3_kl"]
    assert step == 202 and "rollout_correction.rollout_is" in text
