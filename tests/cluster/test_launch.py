"""Joining a cluster or starting one, the checks before anything loads, and leaving nothing."""

import contextlib
import importlib.metadata
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

import ferl
from ferl._ray.private import lacks_tokens
from support.cluster import (
    LOOPBACK,
    PATIENCE_S,
    Namespace,
    descendants,
    is_alive,
    kill_tree,
    wait_until,
)
from support.data import make_rows
from support.faults import faults_in, workers_in
from support.runs import Run

TWO = ["trainer.n_workers_per_node=2"]
ENDLESS = [
    "reward.num_workers=1",
    "trainer.total_training_steps=100000",
    "trainer.total_epochs=100000",
    "+ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN=CANARY",
]


@pytest.fixture
def endless(settings, tmp_path):
    """Starts a run of two workers as a process, and returns when it has taken a step."""
    with contextlib.ExitStack() as cleanup:

        def start(*prefix: str) -> subprocess.Popen:
            command = [*prefix, sys.executable, "-m", "ferl", "train", *settings(), *TWO, *ENDLESS]
            with (tmp_path / "log").open("w") as log:
                driver = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            cleanup.callback(lambda: driver.poll() is None and kill_tree(driver))
            metrics = tmp_path / "run" / "metrics.jsonl"
            wait_until(lambda: driver.poll() or (metrics.exists() and metrics.read_text()))
            assert driver.poll() is None, (tmp_path / "log").read_text()
            return driver

        yield start


def scratch_folder(processes: list[int]) -> Path:
    """Of the private cluster that these belong to."""
    for pid in processes:
        for word in Path(f"/proc/{pid}/cmdline").read_text().split("\0"):
            if word.startswith("--temp_dir="):
                return Path(word.removeprefix("--temp_dir=")).parent
    raise AssertionError("there is no raylet among them")


def test_sigterm_saves_and_a_private_cluster_on_one_core_leaves_nothing(endless, tmp_path):
    driver = endless("taskset", "-c", str(min(os.sched_getaffinity(0))))
    processes = descendants(driver.pid)
    scratch = scratch_folder(processes)
    assert scratch.stat().st_mode & 0o777 == 0o700
    assert {worker["pid"] for worker in workers_in(tmp_path / "run")} < set(processes)
    for worker in workers_in(tmp_path / "run"):
        assert b"HF_TOKEN=CANARY" in Path(f"/proc/{worker['pid']}/environ").read_bytes()
    seen = [*scratch.rglob("*"), *(Path(f"/proc/{pid}/cmdline") for pid in processes)]
    assert not [path for path in seen if path.is_file() and b"CANARY" in path.read_bytes()]
    os.killpg(driver.pid, signal.SIGTERM)
    assert driver.wait(PATIENCE_S) == 130

    run = Run("", (tmp_path / "log").read_text(), tmp_path / "run")
    assert "in a private Ray cluster" in run.err
    assert "cpu, 1 thread for each worker" in run.err
    assert run.latest == max(run.metrics)
    assert not faults_in(run.folder)
    assert not list(filter(is_alive, processes))
    assert not scratch.exists()


@pytest.mark.oldest_ray
def test_a_private_cluster_needs_a_ray_with_tokens(train, monkeypatch):
    installed = importlib.metadata.version
    if not lacks_tokens(installed("ray")):
        monkeypatch.setattr(
            importlib.metadata, "version", lambda it: "2.51.2" if it == "ray" else installed(it)
        )
    for more in ([], ["--dry-run"]):
        run = train(*TWO, *more, status=1)
        assert "has no token authentication" in run.err and "'ray>=2.52'" in run.err
        assert not run.folder.exists()


def test_an_older_ray_that_comes_first_on_the_path_starts_nothing(train, monkeypatch, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "ray.py").write_text("__version__ = '2.9.3'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"), prepend=os.pathsep)
    assert "Ray 2.9.3 has no token authentication" in train(*TWO, status=1).err


def test_a_private_cluster_is_quiet_and_goes_with_a_killed_driver(endless):
    try:
        network = Namespace()
    except OSError as error:
        pytest.skip(f"counting packets needs a network namespace ({error})")
    # A way out that leads nowhere, on which any attempt to leave shows as packets.
    network.ip("link add out type veth peer name nowhere")
    for device in ("out", "nowhere"):
        network.ip(f"link set {device} addrgenmode none")
        network.ip(f"link set {device} up")
    network.ip("address add 10.77.0.1/24 dev out")
    network.ip("route add default via 10.77.0.2")

    def packets() -> int:
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
        return next(int(line.split()[10]) for line in lines if line.split()[0] == "out:")

    with network.entered():
        driver = endless()
        processes = descendants(driver.pid)
        scratch = scratch_folder(processes)
        driver.kill()
        wait_until(lambda: not any(map(is_alive, processes)))
        assert not scratch.exists()
        assert packets() == 0
        with socket.socket(type=socket.SOCK_DGRAM) as control:
            control.sendto(b"", ("10.77.0.2", 9))
        wait_until(packets)


def test_sigterm_to_every_process_of_a_job_still_saves(cluster, endless, tmp_path):
    """As `ray job stop` sends it."""
    driver = endless()
    for pid in [driver.pid, *descendants(driver.pid)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    status, run = driver.wait(PATIENCE_S), Run("", (tmp_path / "log").read_text(), tmp_path / "run")
    assert status == 130, run.err
    assert run.latest == max(run.metrics)


@pytest.mark.oldest_ray
def test_workers_on_a_joined_cluster_go_with_a_killed_driver(cluster, endless, tmp_path):
    driver = endless()
    processes = descendants(driver.pid)
    workers = [worker["pid"] for worker in workers_in(tmp_path / "run")]
    assert not set(workers) & set(processes)
    # One of them cannot even notice.
    os.kill(workers[0], signal.SIGSTOP)
    driver.kill()
    wait_until(lambda: not any(map(is_alive, processes + workers)))
    assert f"of the Ray cluster at {cluster}" in (tmp_path / "log").read_text()


@pytest.mark.oldest_ray
@pytest.mark.parametrize(
    ("asked", "needed"),
    [
        (["trainer.nnodes=3"], "3 nodes with a CPU each"),
        (["trainer.n_gpus_per_node=8", "trainer.device=auto"], "1 node with 8 GPUs each"),
    ],
)
def test_an_impossible_request_gives_what_is_needed_and_what_there_is(
    cluster, train, asked, needed
):
    run = train(*asked, status=1)
    assert f"this run needs {needed}, and the cluster has 1 node with 0 GPUs and 2 CPUs" in run.err
    assert "Waiting" not in run.err
    assert not run.folder.exists()


def test_another_version_on_a_node_is_named(cluster, train, tmp_path):
    other = tmp_path / "packages" / "torch-2.9.1.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: torch\nVersion: 2.9.1\n")
    run = train(
        *TWO, f"+ray_kwargs.ray_init.runtime_env.env_vars.PYTHONPATH={other.parent}", status=1
    )
    assert "(127.0.0.1): its version of torch is 2.9.1, and the driver's is 2.11.0" in run.err


@pytest.fixture
def on_loopback(monkeypatch):
    """Or Ray would want the user's token, and call the host's address in place of 127.0.0.1."""
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)


def test_a_port_that_is_not_ray_ends_at_the_start_deadline(on_loopback, train):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        limit = "trainer.ray_wait_register_center_timeout=3"
        run = train(*TWO, f"ray_kwargs.ray_init.address={address}", limit, status=1)
    assert f"cannot join the cluster at {address}" in run.err


def test_a_signal_ends_the_wait_for_a_cluster(on_loopback, train):
    def interrupt(server: socket.socket) -> None:
        # The first caller only knocks, and the second is Ray.
        for _ in range(2):
            server.accept()[0].close()
        os.kill(os.getpid(), signal.SIGINT)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=interrupt, args=(server,), daemon=True).start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        run = train(*TWO, f"ray_kwargs.ray_init.address={address}", status=130)
    assert "Interrupted while the workers were starting" in run.err


def test_eval_gives_what_one_worker_does(cluster, cli, settings):
    alone, together = (cli("eval", *settings(), *more) for more in ([], TWO))
    assert "2 workers" in together.err
    assert json.loads(together.out) == json.loads(alone.out)


def test_sft_from_python_gives_what_one_worker_does(cluster, model, tmp_path):
    answer = {"role": "assistant", "content": "It is hard to say."}
    rows = [{"messages": [*row["prompt"], answer]} for row in make_rows(6)]

    def sft(name: str, workers: int) -> dict[str, float]:
        trainer = {"total_training_steps": 2, "n_workers_per_node": workers, "device": "cpu"}
        settings = {
            "model.path": model,
            "data.train_batch_size": 3,
            "trainer": trainer | {"default_local_dir": tmp_path / name},
        }
        return ferl.sft(settings, train_data=rows).metrics

    alone, together = sft("alone", 1), sft("together", 2)
    assert len(workers_in(tmp_path / "together")) == 2
    for name in ("train/loss", "train/grad_norm"):
        assert together[name] == pytest.approx(alone[name], rel=1e-4)


def test_a_worker_sees_only_the_gpu_that_ray_gave_its_actor(monkeypatch):
    from ferl._ray import actor

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setattr(actor.ray, "get_gpu_ids", lambda: ["5"])
    with mock.patch("subprocess.Popen") as popen:
        actor.Worker().start("127.0.0.1", "/", {})
    assert popen.call_args.kwargs["env"]["CUDA_VISIBLE_DEVICES"] == "5"
