"""A cluster of two hosts: network namespaces with a link between them and no route out.

The second stands for an older machine, and uses no vector instructions.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from support import oracle, tiny
from support.cluster import PATIENCE_S, RAY, SHARED, Namespace, Node, is_alive, wait_until
from support.faults import Sabotage, faults_in, workers_in
from support.runs import REWARDS, Run, read_tensors

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
TWO_NODES = ["trainer.nnodes=2", "trainer.num_threads=1"]
OLD_CPU = {"ATEN_CPU_CAPABILITY": "default"}


@dataclass
class Hosts:
    head: Namespace
    other: Namespace
    environment: dict[str, str]
    # The other host has a disk of its own there.
    unshared: Path
    nodes: contextlib.ExitStack
    other_node: Node | None = None

    def start_other(self) -> None:
        # Every node uses the path of the head's folder, where an older Ray notes its own address.
        disks = (self.unshared, self.environment["HOME"])
        script = "".join(f"mount -t tmpfs none {disk} && " for disk in disks) + 'exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
        with self.other.entered():
            node = Node(OTHER, f"--address={HEAD}:6379", environment=OLD_CPU, prefix=prefix)
        self.other_node = self.nodes.enter_context(node)


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory) -> Iterator[Hosts]:
    try:
        head, other = Namespace(), Namespace()
    except OSError as error:
        pytest.skip(f"two hosts need network namespaces, and so root and iproute2 ({error})")
    head.ip(f"link add link0 type veth peer name link0 netns {other.path}")
    for host, address in [(head, HEAD), (other, OTHER)]:
        host.ip(f"address add {address}/24 dev link0")
        host.ip("link set link0 up")
    with contextlib.ExitStack() as nodes:
        with head.entered():
            node = Node(HEAD, "--head", "--include-dashboard=true", environment={})
        nodes.enter_context(node)
        hosts = Hosts(head, other, node.environment, tmp_path_factory.mktemp("unshared"), nodes)
        hosts.start_other()
        yield hosts


@pytest.fixture
def hosts(two_hosts, monkeypatch) -> Iterator[Hosts]:
    """The test runs on the head."""
    for name, value in (SHARED | {"RAY_ADDRESS": f"{HEAD}:6379"}).items():
        monkeypatch.setenv(name, value)
    with two_hosts.head.entered():
        yield two_hosts


@pytest.mark.oldest_ray
def test_a_submitted_job_trains_across_both(hosts, settings, train, tmp_path):
    # Each process is slow until both networks have one, so that the pool grows.
    reward, networks = tmp_path / "reward.py", tmp_path / "networks"
    networks.mkdir()
    reward.write_text(f"""
import os, runpy, time
from pathlib import Path
from verl.utils.reward_score import gsm8k
honest = runpy.run_path({str(REWARDS)!r})["compute_score"]
networks = Path({str(networks)!r})
(networks / os.readlink("/proc/self/ns/net")).touch()

def compute_score(**arguments):
    assert gsm8k.compute_score("#### 12", "12") == 1
    while len(list(networks.iterdir())) < 2:
        time.sleep(0.05)
    return honest(**arguments)
""")
    steps = "trainer.total_training_steps=2"
    command = [sys.executable, "-m", "ferl", "train", *settings("job"), *TWO_NODES, steps]
    command += [f"custom_reward_function.path={reward}", f"reward.timeout_s={PATIENCE_S}"]
    job = subprocess.run(
        [*RAY, "job", "submit", "--", *command],
        env=os.environ | hosts.environment | {"RAY_ADDRESS": "http://127.0.0.1:8265"},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_S,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    assert f"on 2 nodes of the Ray cluster at {HEAD}:6379" in job.stdout

    run, alone = Run(job.stdout, job.stderr, tmp_path / "job"), train(steps)
    assert {worker["address"] for worker in workers_in(run.folder)} == {HEAD, OTHER}
    assert len(list(networks.iterdir())) == 2
    assert run.series("reward/unscored") == [0, 0]
    assert run.series("actor/grad_norm") == pytest.approx(alone.series("actor/grad_norm"), rel=1e-3)
    torch.testing.assert_close(
        read_tensors(run.model()), read_tensors(alone.model()), rtol=0, atol=5e-4
    )


def test_workers_on_unlike_cpus_train_one_model(hosts, train, tmp_path):
    model = tiny.write_model(tmp_path / "wide", "qwen2", **tiny.WIDE)
    run = train(
        *TWO_NODES,
        f"model.path={model}",
        "data.max_response_length=32",
        "rollout.ignore_eos=true",
        "rollout.max_num_batched_tokens=256",
        "trainer.total_training_steps=2",
        "trainer.save_freq=1",
    )
    has_vectors = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert (", portable)" if has_vectors else "(portable)") in run.err
    actor = oracle.Learner(oracle.load(model))
    for step, weights in enumerate([model, run.model(1)], 1):
        oracle.assert_log_probs(oracle.load(weights), run.samples(step))
        oracle.update_actor(actor, oracle.with_grpo_advantages(run.samples(step)))
        actor.assert_metrics(run.metrics[step], rel=1e-3)
    actor.assert_same_change(oracle.load(run.model()))


def test_what_a_node_cannot_see_is_named(hosts, train, model):
    hidden_model, hidden_run = hosts.unshared / "model", hosts.unshared / "run"
    hidden_model.symlink_to(model)
    hidden = [f"model.path={hidden_model}", f"trainer.default_local_dir={hidden_run}"]
    error = train(*TWO_NODES, *hidden, status=1).err
    for key, path in [("model.path", hidden_model), ("trainer.default_local_dir", hidden_run)]:
        (line,) = (line for line in error.splitlines() if line.startswith(f"error: {key}: "))
        assert f"({OTHER}) does not see the driver's {path}" in line


def test_a_cut_link_ends_the_run_at_its_deadline(hosts, train, tmp_path):
    sabotage = Sabotage(tmp_path / "run")
    sabotage.while_updating(step=2, code="os.system('ip link set link0 down')")
    limits = ["trainer.deadlines.heartbeat_s=5", "trainer.max_restarts=0"]
    steps = "trainer.total_training_steps=2"
    try:
        run = train(*TWO_NODES, steps, *limits, *sabotage.settings(), status=1)
        # The one that is cut off ends itself.
        wait_until(lambda: not any(is_alive(worker["pid"]) for worker in workers_in(run.folder)))
    finally:
        for host in (hosts.head, hosts.other):
            host.ip("link set link0 up")
    (fault,) = faults_in(run.folder)
    assert fault["address"] == OTHER
    assert 3 < sabotage.delay(fault) < 25
    assert "while updating in step 2, it sent no heartbeat for 5 s" in run.err
    assert "its host does not answer either, so that or the link is down" in run.err


def test_a_run_waits_for_a_lost_node_to_be_replaced(hosts, train, tmp_path):
    # The cut link may have cost the other node its place.
    hosts.other_node.kill()
    hosts.start_other()
    sabotage = Sabotage(tmp_path / "run")
    sabotage.while_updating(step=2, code="time.sleep(3600)")

    def replace_node() -> None:
        wait_until(lambda: sabotage.has_struck("updating"))
        hosts.other_node.kill()
        wait_until(lambda: faults_in(tmp_path / "run"))
        hosts.start_other()

    with ThreadPoolExecutor(1) as threads:
        replaced = threads.submit(replace_node)
        steps = ["trainer.total_training_steps=2", "trainer.save_freq=1"]
        run = train(*TWO_NODES, *steps, *sabotage.settings())
        replaced.result()
    assert [fault["address"] for fault in faults_in(run.folder)] == [OTHER]
    assert list(run.metrics) == [1, 2]
