"""Loggers get the metrics, and can never cost the run."""

import json
import os
import signal
import sys
import types

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ferl
from support.data import make_rows, read_lines
from support.tracking import mlflow_client, mlflow_runs, offline_wandb

WITH_SAMPLES = ["trainer.test_freq=1", "trainer.log_val_generations=2"]


def steps(count: int) -> str:
    return f"trainer.total_training_steps={count}"


def test_tensorboard(train, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBOARD_DIR", str(tmp_path / "board"))
    run = train("trainer.logger=[tensorboard]", "trainer.total_training_steps=2")
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("actor/grad_norm")
    assert [event.step for event in events] == [1, 2]
    assert [event.value for event in events] == pytest.approx(run.series("actor/grad_norm"))


def curve(folder) -> list[tuple[int, float]]:
    events = EventAccumulator(str(folder)).Reload().Scalars("actor/grad_norm")
    return [(event.step, pytest.approx(event.value)) for event in events]


def history(run) -> list[tuple[int, float]]:
    return [(step, data["actor/grad_norm"]) for step, data in run.metrics.items()]


@pytest.mark.parametrize("place", ["run/tensorboard", "board"])
def test_a_rewind_or_a_fresh_start_leaves_one_curve(train, monkeypatch, tmp_path, place):
    monkeypatch.setenv("TENSORBOARD_DIR", place if place == "board" else "")
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", "copy.jsonl")
    logged = ["trainer.logger=[tensorboard,file]", "trainer.save_freq=1"]
    first = train(*logged, steps(3))
    (first.folder / "latest_checkpointed_iteration.txt").write_text("1")
    rewound = history(train(*logged, steps(2), "rollout.seed=1"))
    assert curve(tmp_path / place) == rewound
    assert [line["step"] for line in read_lines(tmp_path / "copy.jsonl")] == [1, 2]

    train(*logged, "trainer.resume_mode=disable", "trainer.val_only=true")
    assert curve(tmp_path / place) == rewound
    assert [line["step"] for line in read_lines(tmp_path / "copy.jsonl")] == [1, 2, 0]

    fresh = train(*logged, "trainer.resume_mode=disable", "rollout.seed=2")
    assert curve(tmp_path / place) == history(fresh)
    assert curve(tmp_path / place / "superseded" / "1") == rewound


def test_two_runs_with_one_tensorboard_folder_stay_apart(train, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBOARD_DIR", "board")
    for count in (1, 2):
        one, other = (
            train("trainer.logger=[tensorboard]", steps(count), f"rollout.seed={seed}", name=seed)
            for seed in "12"
        )
    (inner,) = (tmp_path / "board").glob("gsm8k-*")
    assert (curve(tmp_path / "board"), curve(inner)) == (history(one), history(other))


def test_a_failing_logger_costs_a_warning(train, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORBOARD_DIR", str(tmp_path / "file" / "board"))
    run = train("trainer.logger=[tensorboard]")
    assert "tensorboard" in run.err.lower()
    assert run.latest == 1


def test_a_missing_logger_costs_a_warning(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    run = train("trainer.logger=[console,wandb]")
    assert "ferl[wandb]" in run.err
    assert run.latest == 1


def test_an_unknown_logger_costs_a_warning(train):
    run = train("trainer.logger=[swanlab]")
    assert "no logger `swanlab`" in run.err
    assert run.latest == 1


def test_tensorboard_writes_under_the_run_by_default(train, monkeypatch):
    monkeypatch.delenv("TENSORBOARD_DIR", raising=False)
    run = train("trainer.logger=[tensorboard]", *WITH_SAMPLES)
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    (text,) = events.Tensors("val/generations/text_summary")
    assert b"What is" in text.tensor_proto.string_val[0]


@pytest.mark.parametrize(
    ("variable", "value", "file"),
    [
        ("VERL_FILE_LOGGER_PATH", "logs/all.jsonl", "logs/all.jsonl"),
        ("VERL_FILE_LOGGER_PATH", "run/metrics.jsonl", "run/metrics.jsonl"),
        ("VERL_FILE_LOGGER_ROOT", "logs", "logs/verl_examples/gsm8k.jsonl"),
    ],
)
def test_the_file_logger_goes_on_after_a_resume(
    train, monkeypatch, tmp_path, variable, value, file
):
    monkeypatch.setenv(variable, value)
    train("trainer.logger=[file]")
    run = train("trainer.logger=[file]", steps(2))
    assert read_lines(tmp_path / file) == [{"step": n, "data": run.metrics[n]} for n in (1, 2)]
    assert run.out == ""


def test_wandb_offline_keeps_its_run_after_a_resume(train, monkeypatch, tmp_path):
    with offline_wandb(monkeypatch, tmp_path):
        first = train("trainer.logger=[wandb]", *WITH_SAMPLES)
        run = train("trainer.logger=[wandb]", *WITH_SAMPLES, steps(2))
    assert "without this logger" not in first.err + run.err
    records = list(run.folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({record.name for record in records}) == 1
    recorded = b"".join(record.read_bytes() for record in records)
    for expected in ("val/generations", "ppo_mini_batch_size", run.series("actor/grad_norm")[1]):
        assert str(expected).encode() in recorded


def test_wandb_without_a_login_asks_nothing(train, monkeypatch):
    def login(verify=True, prompt=True):
        assert not prompt
        return False

    session = types.SimpleNamespace(settings=types.SimpleNamespace(mode="online"))
    client = types.SimpleNamespace(__file__="wandb", run=None, login=login, setup=lambda: session)
    monkeypatch.setitem(sys.modules, "wandb", client)
    run = train("trainer.logger=[wandb]")
    assert "wandb login" in run.err
    assert run.latest == 1


@pytest.fixture
def client(monkeypatch, tmp_path):
    return mlflow_client(monkeypatch, tmp_path)


def test_mlflow_and_wandb_learn_how_a_run_ended(client, settings, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    exit_codes, finish = [], wandb.Run.finish
    monkeypatch.setattr(
        wandb.Run, "finish", lambda run, exit_code: finish(run, exit_codes.append(exit_code))
    )

    def run(name: str, reward, count: int = 1) -> None:
        named = [f"trainer.experiment_name={name}", "~custom_reward_function.path", steps(count)]
        ferl.train({}, *settings(name), *named, "trainer.logger=[mlflow,wandb]", reward=reward)

    signals = [signal.SIGINT]

    def interrupt(**_) -> float:
        if signals:
            os.kill(os.getpid(), signals.pop())
        return 0.0

    with offline_wandb(monkeypatch, tmp_path):
        run("FINISHED", lambda **_: 1.0)
        run("KILLED", interrupt, count=100)
        with pytest.raises(ferl.FerlError):
            run("FAILED", lambda **_: 1 / 0)
    assert exit_codes == [0, 255, 1]
    assert [name for name, it in mlflow_runs(client).items() if it.info.status != name] == []


def test_a_logger_that_fails_is_tried_again(client, train, monkeypatch):
    def fail(method: str, calls: set[int]) -> None:
        honest, made = getattr(type(client), method), []

        def flaky(*arguments, **options):
            made.append(method)
            if len(made) in calls:
                raise ConnectionError("the server is away")
            return honest(*arguments, **options)

        monkeypatch.setattr(type(client), method, flaky)

    fail("create_run", {1})
    # The first call has the settings, which follow the metrics of step 1 when it fails.
    fail("log_batch", {1, 4, 5})
    run = train("trainer.logger=[mlflow]", steps(4))
    assert run.err.count("the server is away") == 1
    logged = mlflow_runs(client)["gsm8k"]
    assert (logged.info.status, logged.data.params["rollout/n"]) == ("FINISHED", "4")
    points = client.get_metric_history(logged.info.run_id, "actor/grad_norm")
    assert [point.step for point in points] == [1, 4]


def test_mlflow_gets_valid_names_for_any_data_source(client, settings):
    sources = ["./data/x", "../data/x", "data/x", "/abs//y/", "é (v2)", "a" * 300, "a" * 301]
    rows = [row | {"data_source": it} for row, it in zip(make_rows(7), sources, strict=True)]
    logged = ["trainer.logger=[mlflow]", "trainer.test_freq=1", "~data.val_files"]
    result = ferl.train({}, *settings(), *logged, val_data=rows)
    names = mlflow_runs(client)["gsm8k"].data.metrics
    assert len(names) == len(result.metrics)
    assert "val-core/_/data/x/acc/mean_at_1" in names


def test_mlflow_keeps_its_run_after_a_resume(client, train, tmp_path):
    train("trainer.logger=[mlflow]", *WITH_SAMPLES)
    run = train("trainer.logger=[mlflow]", *WITH_SAMPLES, steps(2))

    (logged,) = client.search_runs([client.get_experiment_by_name("verl_examples").experiment_id])
    assert (logged.info.run_name, logged.info.status) == ("gsm8k", "FINISHED")
    assert logged.data.params["rollout/n"] == "4"
    history = client.get_metric_history(logged.info.run_id, "val-core/toy/acc/mean_at_1")
    assert {point.step: point.value for point in history} == {
        step: data["val-core/toy/acc/mean@1"] for step, data in run.metrics.items()
    }
    (samples,) = tmp_path.glob("**/generations/2.json")
    assert len(json.loads(samples.read_text())) == 2
