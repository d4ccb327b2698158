"""`ferl eval` scores the model that the user means, and samples it as they mean."""

import json

import pytest

from support.runs import LORA, REWARDS, snapshot


@pytest.fixture
def evaluate(cli, model, val_file):
    def run(*arguments: str, status: int = 0):
        return cli(
            "eval",
            f"model.path={model}",
            f"data.val_files={val_file}",
            "data.max_response_length=12",
            f"custom_reward_function.path={REWARDS}",
            "trainer.device=cpu",
            *arguments,
            status=status,
        )

    return run


@pytest.mark.parametrize("from_adapter", [False, True])
def test_a_run_is_scored_by_its_folder_its_settings_or_a_checkpoint(train, cli, from_adapter):
    start = (
        [f"model.lora_adapter_path={train(*LORA, name='sft').adapter()}"] if from_adapter else []
    )
    run = train(
        *start,
        "actor.optim.lr=0.05",
        "rollout.val_kwargs={n:4,temperature:1}",
        "trainer.total_training_steps=2",
        "trainer.val_before_train=true",
        "trainer.test_freq=1",
        "trainer.save_freq=1",
    )
    before = snapshot(run.folder)
    scores = [
        {name: value for name, value in figures.items() if name.startswith("val-")}
        for figures in run.metrics.values()
    ]
    assert scores[0] != scores[1] != scores[2] != scores[0]
    for named, step in [("run", 2), (run.folder / "settings.yaml", 2), (run.checkpoint(1), 1)]:
        assert json.loads(cli("eval", named).out) == pytest.approx(scores[step])
    assert snapshot(run.folder) == before


def test_a_run_with_no_checkpoint_is_not_scored_as_its_starting_model(train, cli, model):
    run = train("trainer.save_last=false")
    assert "no checkpoint to score" in cli("eval", run.folder, status=1).err
    assert json.loads(cli("eval", run.folder, f"model.path={model}").out)


def test_the_keys_of_sampling_work_without_val_kwargs(evaluate):
    plain = evaluate("rollout.n=8", "rollout.temperature=0.7").out
    assert "mean@8" in plain
    assert plain == evaluate("rollout.val_kwargs={n:8,temperature:0.7}").out
    assert evaluate("rollout.n=2").out == evaluate("rollout.val_kwargs={n:2,temperature:1}").out


def test_a_key_in_the_command_wins_over_its_twin_in_a_file(evaluate, tmp_path):
    (tmp_path / "eval.yaml").write_text("rollout: {n: 3, val_kwargs: {n: 1, temperature: 0.5}}")
    assert "mean@1" in evaluate("eval.yaml").out
    expected = evaluate("rollout.val_kwargs={n:4,temperature:0.5}").out
    assert evaluate("eval.yaml", "rollout.n=4").out == expected


def test_beside_training_data_they_are_ambiguous(evaluate, train_file):
    training = [f"data.train_files={train_file}", "rollout.n=8", "rollout.temperature=0.7"]
    assert "write rollout.val_kwargs.temperature" in evaluate(*training, status=1).err
    greedy = evaluate(*training, "rollout.val_kwargs.temperature=0")
    assert "mean@1" in greedy.out and "rollout.n" in greedy.err


def test_equal_responses_are_never_reported_as_a_best_of_several(evaluate, train):
    for greedy in ("{n:4}", "{n:4,temperature:1,top_k:1}"):
        assert "would all be the same" in evaluate(f"rollout.val_kwargs={greedy}", status=1).err
    run = train("rollout.val_kwargs.n=4", "trainer.val_before_train=true")
    assert "would all be the same" in run.err
    assert {name.rpartition("/")[2] for name in run.metrics[0]} == {"mean@1"}
