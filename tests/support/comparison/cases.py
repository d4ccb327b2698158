"""The commands that two builds are compared on, and the files that those read."""

import json
import shutil
from pathlib import Path

import transformers

from support import callers, tiny
from support.comparison.builds import Case
from support.data import make_rows, question, write_rows
from support.runs import DAPO, KL_LOSS, LORA, PPO, REWARDS, SPIN, steps

SPEED = "speed"
# 29 million parameters, so that a step's time is that of its arithmetic.
SPEED_SHAPE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}
SPEED_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 8192}

# Models that are a config alone: the family, then the fields of `SIZE_FIELDS`.
SIZE_FIELDS = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SIZE_FIELDS += ["num_key_value_heads", "head_dim", "vocab_size"]
PLANNED = {
    "0.5B": ("qwen2", 896, 4864, 24, 14, 2, 64, 151936),
    "8B": ("llama", 4096, 14336, 32, 32, 8, 128, 128256),
    "32B": ("qwen3", 5120, 25600, 64, 64, 8, 128, 151936),
}

# A second step is the first in which LoRA's A, the KL terms and the old moments have any effect.
COMMON = [steps(2), "trainer.device=cpu", "trainer.logger=[console]", "trainer.test_freq=2"]
COMMON += ["trainer.save_freq=1", "trainer.default_local_dir=run", "data.train_batch_size=4"]
RL = [
    "data.val_files=../inputs/val.parquet",
    "data.max_prompt_length=256",
    "data.max_response_length=24",
    "data.seed=7",
    f"custom_reward_function.path={REWARDS}",
    "reward.num_workers=1",
]
BF16 = "rollout.dtype=bfloat16"
RECOMPUTE = "model.enable_gradient_checkpointing=true"
TRUNCATED = ["rollout.temperature=0.7", "rollout.top_k=40", "rollout.top_p=0.9"]
TWO_UPDATES = ["actor.ppo_mini_batch_size=2", "actor.ppo_micro_batch_size_per_gpu=3"]
TOOLS = [*callers.EPISODES, *callers.TOOLS, "rollout.agent.num_workers=1"]
LONG = ["data.train_batch_size=64", "data.max_response_length=2048", "rollout.n=8"]


def train(model: str, *arguments: str) -> list[str]:
    return [
        "train",
        *COMMON,
        *RL,
        f"model.path=../inputs/{model}",
        f"critic.model.path=../inputs/{model}",
        "data.train_files=../inputs/train.parquet",
        "algorithm.adv_estimator=grpo",
        "rollout.n=4",
        "actor.ppo_mini_batch_size=4",
        "actor.optim.lr=1e-3",
        "trainer.val_before_train=false",
        "trainer.rollout_data_dir=run/rollouts",
        "trainer.validation_data_dir=run/validation",
        *arguments,
    ]


def sft(model: str, *arguments: str) -> list[str]:
    data = [f"data.{part}_files=../inputs/chats.parquet" for part in ("train", "val")]
    return ["sft", *COMMON, *data, f"model.path=../inputs/{model}", "optim.lr=1e-3", *arguments]


def workers(data: int, tensor: int) -> list[str]:
    count = f"trainer.n_workers_per_node={data * tensor}"
    return [count, f"rollout.tensor_model_parallel_size={tensor}"]


def gpus(nodes: int, per_node: int, tensor: int = 1) -> list[str]:
    shape = [f"trainer.nnodes={nodes}", f"trainer.n_gpus_per_node={per_node}"]
    return ["trainer.device=auto", *shape, f"rollout.tensor_model_parallel_size={tensor}"]


def case(*commands: list[str], needs_ray: bool = False) -> Case:
    return Case(list(commands), needs_ray)


def plans(*commands: list[str]) -> Case:
    return Case([[*command, "--dry-run"] for command in commands])


CASES = {
    **{family: case(train(family)) for family in tiny.FAMILIES},
    "bf16": case(train("qwen2", BF16, *KL_LOSS, *TRUNCATED)),
    "bf16-lora": case(train("llama", BF16, *LORA, RECOMPUTE)),
    "lora": case(
        train("qwen3", *LORA, *KL_LOSS, "actor.entropy_coeff=0.1"),
        ["export", "run", "--output", "merged"],
        ["eval", "model.path=run", "trainer.device=cpu", *RL, "trainer.validation_data_dir=eval"],
    ),
    "ppo": case(train("qwen2", *PPO, *TWO_UPDATES, "algorithm.use_kl_in_reward=true")),
    "resume": case(train("llama", *PPO, steps(1)), train("llama", *PPO)),
    "dapo": case(train("qwen3", *DAPO, "custom_reward_function.name=compute_score", *TWO_UPDATES)),
    "dpo": case(train("llama", *SPIN, "trainer.ref_update_freq=2", steps(3))),
    "reward-model": case(
        train(
            "qwen2",
            "custom_reward_function.path=null",
            "reward.reward_model.enable=true",
            "reward.reward_model.model_path=../inputs/classifier",
        )
    ),
    "sft": case(sft("llama", "data.micro_batch_size_per_gpu=3")),
    "sft-lora": case(sft("qwen2", *LORA, "engine.dtype=bfloat16")),
    "tools": case(train("caller", *TOOLS)),
    "recompute": case(train("qwen3", RECOMPUTE, *TRUNCATED, *TWO_UPDATES)),
    "plan-cpu": plans(
        train("0.5B"),
        train("0.5B", *LONG, BF16, *LORA, *KL_LOSS),
        train("0.5B", *PPO, *LORA, *workers(1, 2)),
        sft("0.5B"),
    ),
    "plan-gpu": plans(
        train("0.5B", *LONG, *PPO, *gpus(1, 2)),
        train("8B", *LONG, *LORA, *KL_LOSS, *gpus(1, 2)),
        train("8B", *LONG, *PPO, *gpus(1, 8, tensor=2)),
        train("32B", *LONG, *KL_LOSS, *gpus(2, 8, tensor=8)),
        sft("8B", "trainer.device=auto", "trainer.n_gpus_per_node=8"),
    ),
    SPEED: case(
        train(
            SPEED,
            steps(4),
            "actor.optim.lr=1e-6",
            "rollout.ignore_eos=true",
            "data.max_response_length=32",
            "trainer.test_freq=-1",
            "trainer.save_freq=-1",
            "trainer.save_last=false",
        )
    ),
    # These come last, so that Ray's processes are not there while steps are timed.
    "ray-data": case(train("llama", *PPO, *workers(2, 1)), needs_ray=True),
    "ray-tensor": case(train("qwen3", *LORA, *KL_LOSS, RECOMPUTE, *workers(1, 2)), needs_ray=True),
    "ray-both": case(train("qwen2", BF16, *workers(2, 2)), needs_ray=True),
}


def write_inputs(folder: Path, names: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    for family in tiny.FAMILIES:
        tiny.write_model(folder / family, family)
    classifier = transformers.AutoModelForSequenceClassification
    tiny.write_model(folder / "classifier", "qwen2", classifier, seed=1, num_labels=1)
    callers.write_model(folder / "caller", "qwen2", callers.SUMS)
    if SPEED in names:
        tiny.write_model(folder / SPEED, "qwen2", **SPEED_SHAPE)
    for name, (family, *sizes) in PLANNED.items():
        write_config(folder / name, folder / family, dict(zip(SIZE_FIELDS, sizes, strict=True)))

    write_rows(folder / "train.parquet", make_rows(64))
    write_rows(folder / "val.parquet", make_rows(70)[64:])
    write_rows(folder / "chats.parquet", [{"messages": chat(index)} for index in range(8)])


def write_config(folder: Path, like: Path, fields: dict[str, int]) -> None:
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((like / "config.json").read_text()) | fields
    config.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(config))


def chat(index: int) -> list[dict]:
    answer = {"role": "assistant", "content": "It is" + " 7" * index}
    return [{"role": "user", "content": question(index)}, answer] * (1 + index % 2)
