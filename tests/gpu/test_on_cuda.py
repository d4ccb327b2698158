"""What only a real GPU shows: torch's allocator, its bf16 operators, copies to the host, NCCL."""

import contextlib

import pytest
import torch

from ferl._gpu.check.shape import Shape
from ferl._gpu.check.workload import Workload
from support import oracle, tiny
from support.runs import KL_LOSS, LORA, PPO, SPIN, Run, gradient_error, tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU")

BF16 = ["trainer.device=cuda", "rollout.dtype=bfloat16"]
# Its activations take gigabytes, and all else much less.
WIDE = Workload(Shape("Qwen2", 1000, 256, 4096, 4, (4, 2, 64)), (70,) * 16, 8, 128)


@contextlib.contextmanager
def only(gigabytes: float):
    """torch refuses more, though the driver says that more is free."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(gigabytes * 1e9 / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("dtype", "gigabytes", "tolerance"),
    [("float32", 1.5, 1e-4), ("bfloat16", 1.2, 2e-2), ("bfloat16", 0.9, 2e-2)],
)
def test_running_out_of_memory_leads_to_the_same_update(
    tmp_path, capfd, dtype, gigabytes, tolerance
):
    def step(name: str) -> Run:
        folder = tmp_path / name
        WIDE.write_model(folder, "cpu")
        kept = {"trainer.save_last": True, "trainer.rollout_data_dir": str(folder / "run/rollouts")}
        WIDE.train(folder, "cuda", 1, kept | {"rollout.dtype": dtype}, len)
        return Run(*capfd.readouterr(), folder / "run")

    roomy = step("roomy")
    with only(gigabytes):
        short = step("short")
    assert "ran out of memory" in short.err and "ran out of memory" not in roomy.err
    assert tokens(short) == tokens(roomy) and gradient_error(short, roomy) < tolerance


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_samples_as_transformers_does(train, models, family):
    lengths = ["data.max_response_length=70", "rollout.max_num_batched_tokens=40"]
    run = train(*BF16, *lengths, "rollout.max_num_seqs=12", f"model.path={models[family]}")
    assert "self-check" not in run.err
    oracle.assert_log_probs(oracle.load(models[family]), run.samples(), atol=0.15)


@pytest.mark.parametrize("method", [PPO, SPIN, LORA + KL_LOSS], ids=["ppo", "spin", "lora"])
def test_recomputation_changes_no_gradient(train, method):
    kept = train(*method, *BF16)
    again = train(*method, *BF16, "model.enable_gradient_checkpointing=true", name="again")
    assert tokens(again) == tokens(kept) and gradient_error(again, kept) < 2e-2


def test_offloading_changes_no_result(train):
    settings = [*PPO, *KL_LOSS, "trainer.device=cuda", "rollout.dtype=float32"]
    two_steps = "trainer.total_training_steps=2"
    offloads = [
        "actor.fsdp_config.optimizer_offload=true",
        "critic.model.fsdp_config.optimizer_offload=true",
        "ref.fsdp_config.param_offload=true",
    ]
    train(*settings, *offloads, name="offloaded")
    offloaded, plain = (
        train(*settings, two_steps, *offloads, name="offloaded"),
        train(*settings, two_steps),
    )
    assert tokens(offloaded, 2) == tokens(plain, 2) and offloaded.metrics[2]["actor/kl_loss"] > 0
    assert max(gradient_error(offloaded, plain, role) for role in ["actor", "critic"]) < 1e-3


def test_nccl_works_in_place_on_the_workers_memory(monkeypatch):
    """In a group of one, since NCCL allows each GPU only one member."""
    from ferl._ray.collectives import Collectives, Torch

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    worker = Torch()
    worker.join(worker.open_store(None), 0, 1, [], on_gpu=True)
    try:
        collectives = Collectives(torch.device("cuda:0"), [torch.distributed.group.WORLD])
        vectors = [torch.arange(5.0).cuda(), torch.zeros(5).cuda(), torch.zeros(5).cuda()]
        first, second, third = ((v.data_ptr(), v.nbytes, "float32") for v in vectors)
        collectives.all_reduce(0, first)()
        collectives.all_gather(0, second, first)()
        collectives.reduce_scatter(0, third, second)()
        assert [vector.tolist() for vector in vectors] == [[0, 1, 2, 3, 4]] * 3
    finally:
        torch.distributed.destroy_process_group()
