"""What a phase does not use waits in pinned host memory, and each phase stays within its plan."""

import itertools

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from ferl._gpu.allocator import avoid_fragmentation
from support import tiny
from support.runs import KL_LOSS, LORA, PPO, SPIN, assert_same_weights, read_tensors, steps, tokens

# Its weights outweigh a pass's activations and the logits. The heads are those of the tiny Qwen3.
HEAVY = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
# Two mini-batches, in passes whose size does not depend on the free memory.
SMALL_PASSES = [
    "rollout.dtype=bfloat16",
    "data.max_prompt_length=64",
    "data.max_response_length=6",
    "rollout.n=2",
    "rollout.max_num_seqs=8",
    "rollout.max_num_batched_tokens=128",
    *(f"{role}.ppo_mini_batch_size=2" for role in ["actor", "critic"]),
    *(f"{role}.ppo_micro_batch_size_per_gpu=2" for role in ["actor", "critic"]),
]
PARAM_OFFLOAD = [
    f"{section}.param_offload=true"
    for section in ["actor.fsdp_config", "critic.fsdp", "ref.fsdp_config"]
]
OFFLOAD = [
    *PARAM_OFFLOAD,
    "actor.fsdp_config.optimizer_offload=true",
    "critic.fsdp.optimizer_offload=true",
]
PHASES = ["sampling", "scoring", "updating"]


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("heavy"), "qwen3", **HEAVY)


def count_weights(model) -> int:
    return sum(tensor.numel() for tensor in read_tensors(model).values())


def peak(run, kind: str, phase: str, step: int = 2) -> float:
    return run.metrics[step][f"perf/{kind}_{phase}_gb"] * 2**30


def in_background(calls, kind: str) -> int:
    return sum(call.size for call in calls if (call.kind, call.name) == (kind, "background"))


def assert_within_plan(run) -> None:
    for step in run.metrics:
        for phase in PHASES:
            allocated = peak(run, "allocated", phase, step)
            assert 0 < allocated <= peak(run, "reserved", phase, step)
            assert allocated <= peak(run, "planned", phase, step), (step, phase)


def assert_same_training(run, other) -> None:
    def moments(run) -> dict:
        files = run.checkpoint().glob("*/optimizer.safetensors")
        return {file.parent.name: load_file(file) for file in files}

    assert tokens(run, run.latest) == tokens(other, other.latest)
    assert_same_weights(run, other)
    torch.testing.assert_close(moments(run), moments(other), rtol=0, atol=0)
    assert min(run.series("actor/grad_norm")) > 0


@pytest.mark.parametrize(
    "method",
    [
        KL_LOSS,
        [*PPO, *KL_LOSS, "trainer.test_freq=1"],
        # In f32 the master weights are a view of the weights.
        [*PPO, "rollout.dtype=float32"],
        [*PPO, *KL_LOSS, *LORA, "critic.model.lora_rank=4"],
        [*SPIN, "trainer.ref_update_freq=2"],
    ],
    ids=["grpo", "ppo", "f32", "lora", "spin"],
)
def test_parking_changes_no_bit_across_a_resume(gpu, train, method):
    settings = [*SMALL_PASSES, *method]
    train(*settings, *OFFLOAD, steps(1), name="parked")
    with gpu.logging() as calls:
        parked = train(*settings, *OFFLOAD, steps(3), name="parked")
    assert in_background(calls, "download") > 0
    with gpu.logging() as calls:
        plain = train(*settings, steps(3))
    assert in_background(calls, "download") == 0
    assert_same_training(parked, plain)


def test_a_card_that_is_too_small_without_parking(gpu, train, heavy):
    paths = [f"model.path={heavy}", f"critic.model.path={heavy}"]
    settings, weights = [*SMALL_PASSES, *PPO, *KL_LOSS, *paths, steps(2)], count_weights(heavy)
    with gpu.holding(gpu.total):
        roomy = train(*settings, name="roomy")
    assert_within_plan(roomy)
    # Three models in bf16 and two optimisers' state. Gradients exist only in an update.
    assert 30 * weights < peak(roomy, "allocated", "sampling") < 32 * weights

    gpu.total = 33 * weights
    assert peak(roomy, "allocated", "updating") > gpu.total
    with gpu.holding(gpu.total), gpu.logging() as calls:
        run = train(*settings)
    assert "warning" not in run.err
    assert_within_plan(run)
    assert_same_training(run, roomy)
    for phase in PHASES:
        assert peak(run, "planned", phase) < peak(roomy, "allocated", phase)
    # In each of the two steps, the sampler also pins two staging buffers of 128 KiB.
    parked = sum(call.size for call in calls if call.kind == "pin") - 4 * 2**17
    assert in_background(calls, "upload") == 2 * parked


def test_copies_are_once_a_phase_and_behind_a_pass(gpu, train, model):
    with gpu.logging() as calls:
        train(*SMALL_PASSES, *PPO, *KL_LOSS, *PARAM_OFFLOAD, steps(2))
    # In each step: two models' f32 masters and the critic's weights go both ways, and the
    # reference's weights only come. Buckets are padded a little.
    weights = count_weights(model)
    assert in_background(calls, "upload") == pytest.approx(2 * 12 * weights, rel=0.005)
    assert in_background(calls, "download") == pytest.approx(2 * 10 * weights, rel=0.005)

    # The actor's masters start after the loss, and the host waits for none of them.
    upload = max(i for i, call in enumerate(calls) if call[:2] == ("upload", "background"))
    assert [call.name for call in calls[:upload] if call.kind == "launch"][
        -1
    ] == "logits_to_gradient"
    hiding = list(itertools.takewhile(lambda call: call.name != "adamw", calls[upload:]))
    assert "swiglu_backward" in [call.name for call in hiding]
    assert "wait" not in [call.kind for call in hiding]

    # In the last optimiser step, each bucket's download starts before the next bucket is stepped.
    order = [
        call.name
        for call in calls
        if call.name == "adamw" or call[:2] == ("download", "background")
    ]
    assert order[-4:] == ["adamw", "background"] * 2


def test_a_reward_model_and_the_optimiser_make_way_for_sampling(gpu, train, heavy, tmp_path):
    kind = AutoModelForSequenceClassification
    judge = tiny.write_model(tmp_path / "judge", "qwen3", kind, seed=2, num_labels=1, **HEAVY)
    settings = [
        *SMALL_PASSES,
        f"model.path={heavy}",
        "custom_reward_function.path=null",
        "reward.reward_model.enable=true",
        f"reward.reward_model.model_path={judge}",
        # The sampler's largest pass is then what the card is short of room for.
        "rollout.max_num_batched_tokens=8192",
        steps(2),
    ]
    roomy, weights = train(*settings, name="roomy"), count_weights(heavy)
    gpu.total = int((peak(roomy, "planned", "sampling") - 13 * weights) / 0.9)
    with gpu.holding(gpu.total), gpu.logging() as calls:
        run = train(*settings)
    assert "moments while sampling" in run.out + run.err
    assert peak(run, "allocated", "sampling") < 4 * weights
    assert in_background(calls, "upload") == pytest.approx(2 * 14 * weights, rel=0.01)
    assert in_background(calls, "download") == pytest.approx(2 * 12 * weights, rel=0.01)
    assert_within_plan(run)
    assert_same_training(run, roomy)


def test_an_update_starts_again_while_its_state_is_on_its_way(gpu, train):
    def run(*keys, name):
        def is_out_of_memory(kernel, _, launches):
            return kernel == "swiglu_backward" and launches["failures"] == 0

        with gpu.watching(is_out_of_memory):
            run = train(*SMALL_PASSES, *PPO, *keys, name=name)
        assert "ran out of memory" in run.err
        return run

    train(*SMALL_PASSES, name="self-check")
    assert_same_training(run(*PARAM_OFFLOAD, name="parked"), run(name="plain"))


def test_a_cpu_run_reports_no_gpu_memory(gpu, train):
    gpu.is_used = False
    figures = train(*OFFLOAD).metrics[1]
    assert not [name for name in figures if name.endswith(tuple(f"{it}_gb" for it in PHASES))]


@pytest.mark.parametrize("variable", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_configured_the_allocator(monkeypatch, variable):
    asked, configure = [], torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", asked.append)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    if variable:
        monkeypatch.setenv(variable, "max_split_size_mb:128")
    avoid_fragmentation()
    assert asked == ([] if variable else ["expandable_segments:True"])
    # torch refuses a setting that it does not know.
    for setting in asked:
        configure(setting)
