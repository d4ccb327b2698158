"""Dry runs of jobs for GPUs, from configs alone. They assume nodes of 80 GB GPUs and 1 TB."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from support.data import make_rows, write_rows
from support.runs import KL_LOSS, PPO

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it would plan for this GPU")

MANUAL = Path(__file__).parents[1] / "docs" / "memory.md"
FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
# The family, the published sizes in the order of FIELDS, the vocabulary and billions of weights.
CONFIGS = {
    "Qwen2.5-7B": ("qwen2", [3584, 18944, 28, 28, 4], 152064, 7.62),
    "Qwen2.5-32B": ("qwen2", [5120, 27648, 64, 40, 8], 152064, 32.76),
    "Qwen2.5-72B": ("qwen2", [8192, 29568, 80, 64, 8], 152064, 72.71),
    "Qwen3-8B": ("qwen3", [4096, 12288, 36, 32, 8], 151936, 8.19),
    "Qwen3-32B": ("qwen3", [5120, 25600, 64, 64, 8], 151936, 32.76),
    "Llama-3.1-8B": ("llama", [4096, 14336, 32, 32, 8], 128256, 8.03),
    "Qwen3-30B-A3B": ("qwen3", [2048, 6144, 48, 32, 4], 151936, 30.53),
    "Qwen3-235B-A22B": ("qwen3", [4096, 12288, 94, 64, 4], 151936, 235.09),
}
# The mixtures have 128 experts of this width in every layer, and send a token to 8.
EXPERT_WIDTHS = {"Qwen3-30B-A3B": 768, "Qwen3-235B-A22B": 1536}
# The sizes of verl's GRPO examples.
JOB = [
    "trainer.device=auto",
    "trainer.n_gpus_per_node=8",
    "data.train_batch_size=1024",
    "data.max_prompt_length=512",
    "data.max_response_length=1024",
    "actor.ppo_mini_batch_size=256",
    "rollout.n=5",
    *KL_LOSS,
]
SPLIT_OF_2 = "rollout.tensor_model_parallel_size=2"
AS_GIVEN = "trainer.sizes_as_given=true"
SIX_AND_TWO = [
    "trainer.v1.trainer_mode=separate_async",
    "trainer.n_gpus_per_node=6",
    "rollout.n_gpus_per_node=2",
]
LARGE_BUCKET = "rollout.checkpoint_engine.update_weights_bucket_megabytes=4096"
CAPPED = "all that rollout.gpu_memory_utilization allows"
NO_OFFLOAD = ["actor.fsdp_config.optimizer_offload=false", "ref.megatron.param_offload=false"]
VERL_HINTS = [
    SPLIT_OF_2,
    "rollout.gpu_memory_utilization=0.4",
    "model.enable_gradient_checkpointing=true",
    "actor.ppo_micro_batch_size_per_gpu=32",
    "ref.fsdp_config.param_offload=true",
    *(
        f"{section}.{part}_offload=true"
        for section in ["actor.fsdp_config", "critic.model.fsdp_config"]
        for part in ["param", "optimizer"]
    ),
]
with_and_without_hints = pytest.mark.parametrize("hints", [[], VERL_HINTS], ids=["plain", "hints"])


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("plans") / "train.parquet", make_rows(1024))


@pytest.fixture
def plan(train, models, rows, tmp_path, monkeypatch):
    """Gives the lines under `as asked`, or for a job that is refused, all that is printed."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def run(name: str, *keys: str, status: int = 0) -> str:
        (family, sizes, vocabulary, _), folder = CONFIGS[name], tmp_path / name
        weights = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(models[family], folder, ignore=weights, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        config.pop("layer_types", None)
        config |= dict(zip(FIELDS.split(), sizes, strict=True))
        config |= {"head_dim": 128, "vocab_size": vocabulary, "tie_word_embeddings": False}
        if name in EXPERT_WIDTHS:
            config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
            config |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
            config["moe_intermediate_size"] = EXPERT_WIDTHS[name]
        (folder / "config.json").write_text(json.dumps(config))
        paths = [f"model.path={folder}", f"critic.model.path={folder}", f"data.train_files={rows}"]
        err = train("--dry-run", *paths, *JOB, *keys, status=status).err
        lines = err if status else err.partition("as asked")[2]
        assert ("needs" in lines) == (status != 0)
        return lines

    return run


def gigabytes(plan: str, before: str) -> float:
    return float(re.search(rf"{before} ([\d.]+) GB", plan)[1])


def split(plan: str) -> int:
    return int(re.search(r"x (\d+) tensor-parallel", plan)[1])


def kv_tokens(plan: str) -> int:
    return int(re.search(r"(\d+) tokens of KV cache", plan)[1])


def step_seconds(plan: str) -> dict[int, float]:
    return {int(size): float(time) for time, size in re.findall(r"([\d.]+) s at (\d+)", plan)}


@with_and_without_hints
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Qwen2.5-7B", [*PPO, "rollout.n=1"]),
        ("Qwen2.5-32B", ["trainer.nnodes=2", SPLIT_OF_2]),
        ("Qwen3-32B", ["trainer.nnodes=2", SPLIT_OF_2]),
        ("Qwen3-8B", ["data.max_response_length=32768"]),
        ("Llama-3.1-8B", ["data.max_response_length=32768"]),
    ],
)
def test_ordinary_jobs_fit_with_a_margin(plan, name, keys, hints):
    found = plan(name, *keys, *hints)
    assert "assumes nodes with GPUs of 80.0 GB and 1.0 TB of host memory" in found
    peaks = [gigabytes(found, phase) for phase in ["sampling", "scoring", "updating"]]
    assert gigabytes(found, "up to about") == max(peaks) <= 72
    assert "a tight fit:" not in found
    # Whatever is parked, an update has the actor's bf16 weights and a shard of its f32 gradient.
    workers = int(re.search(r"(\d+) workers", found)[1])
    assert peaks[2] > CONFIGS[name][3] * (2 / split(found) + 4 / workers)


@with_and_without_hints
@pytest.mark.parametrize("name", ["Qwen3-8B", "Llama-3.1-8B"])
def test_an_8b_model_on_8_gpus_gets_a_large_kv_cache(plan, name, hints):
    found = plan(name, *hints, *(["rollout.gpu_memory_utilization=0.6"] if hints else []))
    assert kv_tokens(found) >= 2_400_000 and split(found) == 1
    assert "the reference parks weights" in found
    _, (_, _, layers, _, heads), _, billions = CONFIGS[name]
    pool = kv_tokens(found) / 8 * (2 * layers * heads * 128 * 2) / 1e9
    assert pool + 2 * billions < gigabytes(found, "sampling") <= 72
    for adapted in [f"{SPLIT_OF_2}: the plan chose 1", CAPPED, "param_offload"]:
        assert (adapted in found) == bool(hints)
    asked = "the actor parks master weights when idle, moments between optimiser steps"
    assert (asked in found) == bool(hints)


def test_nothing_is_parked_unless_it_pays(plan):
    short = ["rollout.n=1", "data.max_response_length=64"]
    found = plan("Qwen3-8B", *short, *NO_OFFLOAD)
    assert "all that a batch can fill" in found and "parks" not in found
    # A GPU's shard of the f32 master weights comes and goes at 25 GB/s, and both ways are charged.
    parked, shard = plan("Qwen3-8B", *short, "actor.fsdp_config.param_offload=true"), 4 * 8.19 / 8
    assert f"({shard:.1f} GB of it parked" in parked
    delay = step_seconds(parked)[1] - step_seconds(found)[1]
    assert delay == pytest.approx(2 * shard / 25, abs=0.1)


def test_offload_keys_that_are_off_are_adapted_aloud_or_kept(plan):
    found = plan("Qwen3-8B", *NO_OFFLOAD)
    adapted = re.findall(r"the (\S+ \w+)=false: the plan parks", found)
    assert adapted == ["actor's optimizer_offload", "reference's param_offload"]
    assert "park" not in plan("Qwen3-8B", *NO_OFFLOAD, AS_GIVEN)
    found = plan("Qwen3-8B", "ref.fsdp_config.param_offload=true", AS_GIVEN)
    assert re.findall(r"the \w+ parks .*", found) == ["the reference parks weights when idle"]
    found = plan("Qwen3-8B", *NO_OFFLOAD, AS_GIVEN, "trainer.n_gpus_per_node=2")
    assert "optimizer_offload=false: the job fits only with parking" in found


def test_a_job_on_part_of_a_node_pins_more_than_its_share_only_to_fit(plan):
    def pinned(name: str, gpus: int) -> float:
        found = plan(name, *PPO, f"trainer.n_gpus_per_node={gpus}")
        return float(re.search(r"([\d.]+) GB of a node's", found)[1])

    # Two GPUs of eight have a quarter of the 900 GB. There is 231 GB that could be parked.
    assert 150 < pinned("Qwen3-8B", 2) < 900 / 4
    assert pinned("Qwen2.5-7B", 1) > 900 / 8


def test_the_split_is_raised_beyond_the_smallest_that_fits(plan):
    found = plan("Qwen2.5-32B", "trainer.nnodes=2", SPLIT_OF_2, "data.max_response_length=8192")
    times = step_seconds(found)
    assert "no room at 1" in found and times[2] > 1.1 * min(times.values())
    assert split(found) > 2 and f"a tensor split of {split(found)}, chosen by" in found


def test_a_split_is_not_raised_for_a_small_gain(plan):
    found = plan("Qwen3-8B", "data.max_response_length=32768")
    times = step_seconds(found)
    near = [size for size, time in times.items() if time <= 1.1 * min(times.values())]
    assert split(found) == min(near) < min(times, key=times.get)


def test_a_micro_batch_bounds_the_activations(plan):
    def activations(sequences: int) -> float:
        found = plan("Qwen3-8B", f"actor.ppo_micro_batch_size_per_gpu={sequences}", AS_GIVEN, *keys)
        return gigabytes(found, "activations")

    keys = ["actor.use_kl_loss=false", "model.enable_gradient_checkpointing=false"]
    assert activations(2) == pytest.approx(2 * activations(1), abs=0.15)


def test_a_tight_fit_is_named_on_one_gpu(plan):
    keys = ["trainer.n_gpus_per_node=1", "model.lora_rank=16", "data.max_response_length=2048"]
    found = plan("Qwen3-32B", *keys)
    assert 72 < gigabytes(found, "up to about") <= 80 and "a tight fit:" in found


def sides(plan: str) -> list[str]:
    """The learners' lines, and the samplers'."""
    return ["\n".join(re.findall(rf"{side}: (.*)", plan)) for side in ["learners", "samplers"]]


def test_each_side_has_its_own_layout_and_memory(plan):
    found = plan("Qwen3-8B", *SIX_AND_TWO, SPLIT_OF_2, AS_GIVEN)
    learners, samplers = sides(found)
    assert "6 workers (6 data-parallel x 1 tensor-parallel) on 1 node of a cluster" in learners
    assert "2 workers (1 data-parallel x 2 tensor-parallel) on 1 node shared with" in samplers
    assert "KV cache" not in learners and "sampling" not in learners
    assert "scoring" not in samplers and "updating" not in samplers
    # For each weight, a sampler has half of 2 bytes. A learner has 2 + 2 and a sixth of 16.
    _, (_, _, layers, _, heads), _, billions = CONFIGS["Qwen3-8B"]
    assert gigabytes(samplers, "weights") == pytest.approx(billions, abs=0.1)
    state = gigabytes(learners, "weights and optimiser")
    assert state == pytest.approx(billions * (4 + 16 / 6), abs=0.1)
    assert "weights in transit 67 MB" in samplers
    pool = kv_tokens(samplers) / 2 * (2 * layers * heads * 128 * 2) / 1e9
    assert 55 < pool < gigabytes(samplers, "sampling") - billions <= 72

    given = "actor.megatron.tensor_model_parallel_size=2"
    found = plan(
        "Qwen3-8B", *SIX_AND_TWO, AS_GIVEN, given, LARGE_BUCKET, "rollout.n_gpus_per_node=8"
    )
    learners, samplers = sides(found)
    assert (split(learners), split(samplers)) == (2, 1) and "1 node of their own" in samplers
    assert gigabytes(samplers, "weights in transit") == 1.2  # The embedding is the largest layer.


def test_the_reward_model_is_the_samplers_and_lora_moves_only_adapters(plan, tmp_path):
    plain = sides(plan("Qwen3-8B", *SIX_AND_TWO, AS_GIVEN))
    scorer = shutil.copytree(tmp_path / "Qwen3-8B", tmp_path / "scorer")
    config = json.loads((scorer / "config.json").read_text())
    config |= {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "score"}}
    (scorer / "config.json").write_text(json.dumps(config))
    keys = ["reward.reward_model.enable=true", f"reward.reward_model.model_path={scorer}"]
    keys += ["custom_reward_function.path=null", AS_GIVEN]
    learners, samplers = sides(plan("Qwen3-8B", *keys, *SIX_AND_TWO))
    assert learners == plain[0]
    assert gigabytes(samplers, "weights") > 1.9 * gigabytes(plain[1], "weights")
    assert gigabytes(samplers, "KV cache") < gigabytes(plain[1], "KV cache") - 15
    # It scores in the midst of sampling on shared devices too, so its weights must stay there.
    assert "the reward model parks" in plan("Qwen3-8B", *keys[:-1])
    ahead = plan("Qwen3-8B", *keys[:-1], "trainer.v1.trainer_mode=colocate_async")
    assert "the reward model parks" not in ahead

    adapters = sides(plan("Qwen3-8B", *SIX_AND_TWO, "model.lora_rank=16", LARGE_BUCKET))[1]
    assert int(re.search(r"weights in transit (\d+)[\d.]* MB", adapters)[1]) < 100


def test_a_side_that_does_not_fit_is_named(plan):
    found = plan(
        "Qwen2.5-72B", *SIX_AND_TWO, "rollout.n_gpus_per_node=1", "trainer.nnodes=8", status=1
    )
    assert "each sampler needs at least" in found and "rollout.n_gpus_per_node" in found


def test_the_kv_cache_is_planned_for_the_prompts_that_are_sampled_ahead(plan):
    small = ["data.train_batch_size=8", "actor.ppo_mini_batch_size=8", "trainer.n_gpus_per_node=1"]
    ahead = [
        "trainer.v1.trainer_mode=colocate_async",
        "trainer.v1.colocate_async.num_warmup_batches=2",
    ]
    assert kv_tokens(plan("Qwen3-8B", *small, *ahead)) == 3 * kv_tokens(plan("Qwen3-8B", *small))


def size(plan: str, pattern: str) -> int:
    """A size of the learner's mesh, which the summary leaves out if it is 1."""
    found = re.search(pattern, re.search(r"workers \((.*?)\)", plan)[1])
    return int(found[1]) if found else 1


def sampling_split(plan: str) -> int:
    own = re.search(r"sampling: \d.*", plan)
    return split(own[0] if own else plan)


def parts(plan: str, when: str) -> dict[str, float]:
    """A phase's peak by part, in GB."""
    found = re.findall(r"(\w[\w ]*) ([\d.]+) ([kMG]B)", re.search(rf"{when}: (.*)", plan)[1])
    return {part: float(n) / {"GB": 1, "MB": 1e3, "kB": 1e6}[unit] for part, n, unit in found}


@pytest.mark.parametrize(
    ("name", "gpus", "response"),
    [
        ("Qwen3-30B-A3B", 16, 8192),
        ("Qwen2.5-72B", 64, 32768),
        ("Qwen3-235B-A22B", 128, 8192),
        ("Qwen3-8B", 8, 131072),
    ],
)
def test_large_models_and_long_responses_have_room_for_all_that_they_hold(
    plan, name, gpus, response
):
    found = plan(name, f"trainer.nnodes={gpus // 8}", f"data.max_response_length={response}")
    assert f"{gpus} workers" in found and "a tight fit:" not in found
    _, (hidden, _, layers, _, heads), _, billions = CONFIGS[name]
    sampling, updating = parts(found, "while sampling"), parts(found, "in an update")
    for phase, peak in [("sampling", sampling), ("updating", updating)]:
        assert sum(peak.values()) + 0.7 == pytest.approx(gigabytes(found, phase), abs=0.3)
        assert gigabytes(found, phase) <= 72

    # A sampler has its slice of every bf16 weight, and a whole KV head at least.
    tensor, tokens = sampling_split(found), 512 + response
    per_token = 2 * layers * max(heads // tensor, 1) * 128 * 2 / 1e9
    assert sampling["weights"] >= 2 * billions / tensor - 0.05
    assert sampling["KV cache"] == pytest.approx(kv_tokens(found) * tensor / gpus * per_token, 0.01)
    assert sampling["KV cache"] > tokens * per_token

    # An update keeps each layer's input for a whole sequence, and its share of the f32 gradient.
    context = size(found, r"(\d+) context")
    assert updating["activations"] > tokens / context * layers * hidden * 2 / 1e9
    assert updating["gradients"] >= 4 * billions / gpus - 0.05
    # The masters, the moments and the reference are on the GPUs while they sample, or on the hosts.
    pinned = float(re.search(r"([\d.]+) GB of a node's", found)[1])
    resident = sampling["weights"] + sampling.get("optimiser", 0) - 2 * billions / tensor
    assert 14 * billions <= gpus * (pinned / 8 + resident + 0.1) and pinned < 900 - 8 * 2

    mesh = re.search(r"workers \((.*?)\)", found)[1].replace("-parallel", "")
    sequences = re.search(r"holds (\d+) sequences", found)[1]
    figures = f"{mesh} | {gpus // tensor} x {tensor} | {sequences} | {pinned:.0f} GB"
    assert f"| {name} | {gpus} | {response:,} | {figures} |" in MANUAL.read_text()


@pytest.mark.slow
def test_a_refusal_names_the_fewest_gpus_that_would_do(plan):
    long = "data.max_response_length=8192"
    found = plan("Qwen3-235B-A22B", long, status=1)
    gpus = int(re.search(r"on which a layout fits are (\d+)", found)[1])
    assert f"{gpus} workers" in plan("Qwen3-235B-A22B", long, f"trainer.nnodes={gpus // 8}")
    found = plan("Qwen3-235B-A22B", long, f"trainer.nnodes={gpus // 8 - 1}", status=1)
    assert f"on which a layout fits are {gpus}" in found


def test_a_plain_layout_that_fits_is_kept_and_a_faster_one_is_named(plan):
    found = plan("Qwen2.5-72B", "trainer.nnodes=8")
    assert f"a tensor split of {split(found)}, chosen by" in found
    fastest = re.search(r"would take ([\d.]+) s, and runs if given.*weights sharded", found)
    assert 1.1 * float(fastest[1]) < min(step_seconds(found).values())


def test_verls_sizes_are_hints_unless_the_user_insists(plan):
    sizes = [
        "pipeline_model_parallel_size=2",
        "expert_model_parallel_size=4",
        "context_parallel_size=2",
        "tensor_model_parallel_size=2",
    ]
    keys = [f"actor.megatron.{key}" for key in sizes]
    keys += ["rollout.tensor_model_parallel_size=4", "trainer.nnodes=2"]
    found = plan("Qwen3-30B-A3B", *keys, AS_GIVEN)
    mesh = "4 data-parallel x 2 context-parallel x 2 tensor-parallel"
    assert f"({mesh}, experts over 4, weights sharded over 8)" in found
    assert sampling_split(found) == 4 and "=2: ferl has no pipeline, and shards" in found
    assert "actor.ulysses_sequence_parallel_size=2: the plan chose 1" in plan(
        "Qwen3-30B-A3B", *keys
    )


def test_the_manuals_table_has_these_plans(plan):
    manual = MANUAL.read_text()
    rows = re.findall(r"^\| (GRPO|PPO), (\S+) \| (\d+) \| ([\d,]+) \| (.*) \|$", manual, re.M)
    assert len(rows) == 5
    for method, name, gpus, response, figures in rows:
        keys = [
            f"trainer.nnodes={int(gpus) // 8}",
            f"data.max_response_length={response.replace(',', '')}",
        ]
        found = plan(name, *keys, *([*PPO, "rollout.n=1"] if method == "PPO" else []))
        full = ", all that a batch can fill" * ("all that a batch can fill" in found)
        pinned = float(re.search(r"([\d.]+) GB of a node's", found)[1])
        assert (
            figures
            == f"{split(found)} | {kv_tokens(found) / 1e6:.1f} million{full} | {pinned:.0f} GB"
        )


def test_a_sliding_window_lets_more_long_sequences_fit(plan):
    long = ["data.max_response_length=16384", AS_GIVEN]
    windows = {"use_sliding_window": "true", "sliding_window": 1024, "max_window_layers": 6}
    keys = [f"+model.override_config.{key}={value}" for key, value in windows.items()]
    full, windowed = plan("Qwen3-8B", *long), plan("Qwen3-8B", *long, *keys)
    assert kv_tokens(windowed) > 4 * kv_tokens(full)
    sequences = int(re.search(r"windows or states of (\d+) sequences", windowed)[1])
    assert sequences >= kv_tokens(windowed) / (512 + 16384)
    assert gigabytes(windowed, "sampling") <= 72


def test_sizes_as_given_bind_the_plan(plan):
    found = plan("Qwen3-8B", SPLIT_OF_2, "rollout.gpu_memory_utilization=0.4", AS_GIVEN)
    assert split(found) == 2 and gigabytes(found, "KV cache") == 32
    assert "chosen by" not in found and CAPPED in found


def test_a_job_that_does_not_fit_says_what_it_needs(plan):
    found = plan("Qwen2.5-32B", "trainer.nnodes=2", AS_GIVEN, status=1)
    assert "needs at least" in found and "without trainer.sizes_as_given, the plan finds" in found
    found = plan("Qwen2.5-72B", *PPO, status=1)
    assert re.search(r"each node needs [\d.]+ TB of host memory", found)


def test_offload_keys_give_way_to_the_hosts_memory(plan):
    found = plan("Qwen2.5-32B", *PPO, *VERL_HINTS, "trainer.nnodes=1")
    assert "the host has no room" in found


def test_a_job_for_one_gpu_is_planned_too(plan):
    found = plan("Qwen2.5-7B", "trainer.n_gpus_per_node=1", "model.lora_rank=16")
    assert kv_tokens(found) > 500_000 and "over 1 replica" in found
