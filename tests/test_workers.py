"""What can be told of several workers without Ray. Tests that use it are in `cluster/`."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from support.cluster import free_port
from support.runs import assert_same_weights

SEPARATE = "trainer.v1.trainer_mode=separate_async"
CLUSTER_JOB = [
    "trainer.device=auto",
    "trainer.nnodes=2",
    "trainer.n_gpus_per_node=8",
    "rollout.tensor_model_parallel_size=8",
]


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def test_a_cluster_job_runs_on_a_laptop_without_importing_ray(settings):
    script = "import ferl, sys; sys.exit(ferl.cli() or 'ray' in sys.modules)"
    command = [sys.executable, "-c", script, "train", *settings(), *CLUSTER_JOB]
    done = subprocess.run(
        ["env", "CUDA_VISIBLE_DEVICES=", *command], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "trainer.nnodes=2: this run uses one machine" in done.stderr
    assert "trainer.n_gpus_per_node=8: this run uses no GPU" in done.stderr
    assert "rollout.tensor_model_parallel_size=8: it is 1" in done.stderr


def resized(model, folder, **sizes):
    """A model of other sizes, without weights."""
    large = shutil.copytree(model, folder / "large", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((large / "config.json").read_text())
    config.pop("layer_types", None)
    (large / "config.json").write_text(json.dumps(config | sizes))
    return large


def test_a_dry_run_plans_a_job_that_this_machine_could_not_hold(train, model, tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64}
    sizes |= {"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    large = resized(model, tmp_path, **sizes, vocab_size=152064)

    as_given = "trainer.sizes_as_given=true"
    plan = train("--dry-run", f"model.path={large}", *CLUSTER_JOB, as_given).err
    assert "it would not run here" in plan
    as_asked = plan.partition("as asked")[2]
    assert "16 workers (2 data-parallel x 8 tensor-parallel) on 2 nodes" in as_asked
    # For each weight, 2 bytes over 8 workers and 16 over 16.
    weights = float(re.search(r"weights and optimiser ([\d.]+) GB", as_asked)[1])
    assert weights == pytest.approx(32 * (2 / 8 + 16 / 16), rel=0.1)


def test_a_cluster_that_cannot_be_reached_is_an_error(train, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("RAY_ADDRESS", address)
    run = train("trainer.n_workers_per_node=2", status=1)
    assert f"cannot reach the cluster at {address}" in run.err
    assert not run.folder.exists()
    assert "not contacted" in train("--dry-run", "trainer.n_workers_per_node=2").err
    assert "1 in this process" in train().err
    if not torch.cuda.is_available():
        one_gpu = train("trainer.device=auto", "trainer.n_gpus_per_node=1", name="gpu", status=1)
        assert "cannot reach the cluster" in one_gpu.err

    monkeypatch.setenv("RAY_ADDRESS", f"http://{address}")
    assert "ray job submit" in train("trainer.nnodes=2", name="other", status=1).err


def test_several_workers_without_ray_say_what_to_install(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install 'ferl[ray]'" in train("trainer.n_workers_per_node=2", status=1).err


def test_without_ray_separate_samplers_share_the_device_unless_they_are_insisted_on(
    train, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ray", None)
    run = train(SEPARATE, "rollout.nnodes=1", "rollout.n_gpus_per_node=2")
    assert "sampler and learner share a device, since Ray is not installed" in run.err
    assert list(run.metrics) == [1]
    insisted = train(SEPARATE, "rollout.n_workers_per_node=1", name="insisted", status=1)
    assert "pip install 'ferl[ray]'" in insisted.err


def test_a_run_that_only_validates_starts_no_samplers(train, cli, settings):
    keys = [SEPARATE, "rollout.n_workers_per_node=2"]
    for run in [train(*keys, "trainer.val_only=true"), cli("eval", *settings(), *keys)]:
        assert "only validates has no separate samplers" in run.err
        assert "Ray" not in run.err


def test_sides_on_one_host_divide_its_cores_and_memory(train, model, tmp_path):
    pytest.importorskip("ray")

    def gigabytes(plan: str, whose: str = "") -> float:
        return float(re.search(rf"{whose}up to about [\d.]+ \w+ of ([\d.]+) GB", plan)[1])

    keys = ["--dry-run", "trainer.device=cpu", "trainer.num_threads=4096"]
    alone = train(*keys).err
    # At 16 bytes for each weight, the learner takes more than half of the host. A sampler takes 4.
    width = round(gigabytes(alone) * 0.55e9 / 16 / (64 * 3 * 1024))
    sizes = {"hidden_size": 1024, "intermediate_size": width, "num_hidden_layers": 64}
    large = resized(model, tmp_path, **sizes, head_dim=16)
    plan = train(*keys, SEPARATE, f"model.path={large}", "data.max_prompt_length=48").err
    learner, sampler = gigabytes(plan, "learners: "), gigabytes(plan, "samplers: ")
    # The driver and Ray take 1.5 GB.
    assert learner + sampler + 1.5 == pytest.approx(gigabytes(alone), abs=0.2)
    assert learner > 0.55 * gigabytes(alone)
    threads = [int(re.search(r"cpu, (\d+) thread", it)[1]) for it in (alone, plan)]
    assert threads[1] == max(threads[0] // 2, 1)


def test_one_rolling_checkpoint_is_kept_until_a_later_one_replaces_it(train):
    rolling = ["trainer.rolling_save_s=1e-9", "trainer.save_last=false"]
    assert train(*rolling, "trainer.total_training_steps=4").saved_steps() == [3]
    resumed = train("trainer.total_training_steps=4")
    assert "after step 3" in resumed.err
    assert resumed.saved_steps() == [3, 4]  # No step has vouched for the last yet.
    assert train("trainer.total_training_steps=5").saved_steps() == [4, 5]
    assert_same_weights(resumed, train("trainer.total_training_steps=5", name="unbroken"))


@pytest.mark.parametrize(
    ("more", "saved"), [("trainer.save_freq=2", [2]), ("trainer.rolling_save_s=0", [])]
)
def test_no_checkpoint_rolls_if_saving_is_planned_or_rolling_is_off(train, more, saved):
    rolling = ["trainer.rolling_save_s=1e-9", "trainer.save_last=false", more]
    assert train(*rolling, "trainer.total_training_steps=3").saved_steps() == saved
