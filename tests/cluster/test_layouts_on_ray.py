"""Several kinds of parallelism at once give a single process's update, and survive faults."""

import json
import shutil
from pathlib import Path

import pytest

from support import families
from support.data import question, write_rows
from support.faults import Sabotage, faults_in, workers_in
from support.runs import KL_LOSS, LORA, PPO, Run, assert_same_weights, steps
from support.seeing import Row, Scene
from support.updates import (
    TWO_STEPS,
    UNCLIPPED,
    assert_same_metrics,
    assert_same_tokens,
    assert_same_update,
    resume_first_step,
)

pytestmark = pytest.mark.usefixtures("cluster")

STORED = Path(__file__).parents[1] / "stored" / "format_1_origins"
KEYS = {
    "context": "actor.ulysses_sequence_parallel_size",
    "tensor": "actor.tensor_model_parallel_size",
    "expert": "actor.expert_model_parallel_size",
    "shards": "actor.fsdp_config.fsdp_size",
}


def mesh(**sizes: int) -> dict[str, int]:
    return dict.fromkeys(["data", *KEYS], 1) | sizes


def ask_for(learners: dict[str, int], sampling_split: int = 1) -> list[str]:
    workers = learners["data"] * learners["context"] * learners["tensor"]
    return [
        f"trainer.n_workers_per_node={workers}",
        f"rollout.tensor_model_parallel_size={sampling_split}",
        *(f"{key}={learners[axis]}" for axis, key in KEYS.items()),
    ]


def assert_ran_in(run: Run, learners: dict[str, int], sampling_split: int = 1) -> None:
    workers = workers_in(run.folder)
    samplers = mesh(data=len(workers) // sampling_split, tensor=sampling_split)
    for worker in workers:
        assert (worker["mesh"], worker.get("sampling_mesh", learners)) == (learners, samplers)


# The models have 4 heads and 2 KV heads. gpt_oss runs through transformers.
@pytest.mark.parametrize(
    ("name", "method", "learners", "sampling_split"),
    [
        ("qwen2_windows", [*PPO, *KL_LOSS], mesh(data=2, context=2, shards=4), 4),
        ("qwen3_next", [*LORA, *KL_LOSS], mesh(context=2, tensor=2, expert=2, shards=2), 1),
        ("qwen3_moe", [], mesh(tensor=4), 2),
        ("gpt_oss", KL_LOSS, mesh(context=2, shards=2), 1),
    ],
    ids=["dense", "hybrid", "repeated heads", "transformers"],
)
def test_the_update_of_a_single_process(train, tmp_path, name, method, learners, sampling_split):
    model = families.write_model(tmp_path / "model", name)
    common = [f"model.path={model}", f"critic.model.path={model}", *method, *UNCLIPPED, *TWO_STEPS]
    alone = train(*common, name="alone")
    # After a step the actor differs from its reference, and an adapter's A has a gradient.
    run = train(*common, *resume_first_step(alone), *ask_for(learners, sampling_split))

    assert_ran_in(run, learners, sampling_split)
    assert_same_tokens(run, alone, 2)
    assert_same_metrics(run, alone, 2)
    assert_same_update(run, alone, alone.adapter(1) if LORA[0] in method else alone.model(1))
    if PPO[0] in method:
        assert_same_update(run, alone, alone.model(1, "critic"), "critic")


def test_a_step_on_images_is_that_of_transformers(train, vision_model, tmp_path):
    rows = [Row("<image> or <image>?", (0, 2)), Row("Neither.")]
    scene, learners = Scene(vision_model("qwen3_vl"), rows, tmp_path), mesh(context=2, shards=2)
    run = train(*scene.settings(), "data.max_response_length=12", *ask_for(learners))
    assert_ran_in(run, learners)
    scene.assert_step(run)


def test_supervised_training(cli, tmp_path):
    model = families.write_model(tmp_path / "model", "granitemoe")
    answers = [{"role": "assistant", "content": "It is" + " 7" * index} for index in range(5)]
    rows = [{"messages": [{"role": "user", "content": question(i)}, answers[i]]} for i in range(5)]
    common = [
        f"model.path={model}",
        f"data.train_files={write_rows(tmp_path / 'sft.parquet', rows)}",
        "data.train_batch_size=5",
        "optim.clip_grad=1e9",
        "trainer.device=cpu",
        steps(1),
    ]

    def sft(name: str, *arguments: str) -> Run:
        output = cli("sft", *common, f"trainer.default_local_dir={tmp_path / name}", *arguments)
        return Run(output.out, output.err, tmp_path / name)

    sizes = ["ulysses_sequence_parallel_size", "expert_model_parallel_size", "fsdp_size"]
    run = sft("run", "trainer.n_workers_per_node=3", *(f"engine.{size}=3" for size in sizes))
    assert workers_in(run.folder)[0]["mesh"] == mesh(context=3, expert=3, shards=3)
    assert_same_update(run, sft("alone"), model)


# The stored model has 2 heads and 1 KV head.
@pytest.mark.parametrize(
    ("name", "learners", "sampling_split"),
    [("ppo", mesh(context=2, shards=2), 2), ("grpo_lora", mesh(tensor=2), 1)],
)
def test_a_stored_run_goes_on_as_it_would_have(cli, tmp_path, name, learners, sampling_split):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    output = cli("train", f"{name}/settings.yaml", steps(3), *ask_for(learners, sampling_split))
    run = Run(output.out, output.err, tmp_path / name)

    assert_ran_in(run, learners, sampling_split)
    assert "after step 1" in run.out + run.err
    expected = json.loads((tmp_path / f"{name}_step_3.json").read_text())
    assert {key: run.metrics[3][key] for key in expected} == pytest.approx(expected, 1e-4, 1e-5)


def test_a_run_outlives_a_kill_in_a_gather_an_exchange_and_a_save(train, tmp_path):
    model = families.write_model(tmp_path / "model", "granitemoe")
    learners = mesh(data=2, expert=2, shards=2)
    common = [f"model.path={model}", steps(4), "trainer.save_freq=1", *ask_for(learners)]
    sabotage = Sabotage(tmp_path / "run")
    sabotage.while_gathering_weights(step=2)
    sabotage.while_exchanging_tokens(step=3)
    sabotage.while_saving(step=4)
    run = train(*common, *sabotage.settings())

    assert_ran_in(run, learners)
    faults = faults_in(run.folder)
    moments = [("updating", 2), ("updating", 3), ("saving", 4)]
    assert [(fault["phase"], fault["step"]) for fault in faults] == moments
    for fault in faults:
        assert (fault["rank"], fault["cause"]) == (1, "was killed by SIGKILL")
        assert f"worker 1 on {fault['host']} (127.0.0.1), pid {fault['pid']}: while" in run.err
        assert f"Going on after step {fault['step'] - 1}" in run.err
    assert_same_weights(run, train(*common, name="undisturbed"))
