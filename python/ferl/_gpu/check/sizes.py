"""How large each stage's work is. The tests rehearse the same stages with smaller values."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .pictures import VisionShape, VisionWorkload
from .shape import Shape
from .variants import HybridShape, MoeShape
from .workload import Workload


class KernelShape(NamedTuple):
    is_bf16: bool
    # H, G and d.
    heads: tuple[int, int, int]
    value_width: int | None = None
    window: int | None = None
    soft_cap: float | None = None

    def __str__(self) -> str:
        text = "{}, {} and {} heads of {}".format("bf16" if self.is_bf16 else "f32", *self.heads)
        traits = {
            f"values of {self.value_width}": self.value_width,
            "a window": self.window,
            "a soft cap": self.soft_cap,
        }
        return ", ".join([text, *(trait for trait, value in traits.items() if value)])


@dataclass(frozen=True)
class Size:
    device: str
    kernel_shapes: list[KernelShape]
    # Of the copy and of the square matrices that measure the card's limits.
    copy_bytes: int
    matrix_side: int
    # Compared with transformers: on long contexts, and for each method.
    families: list[Workload]
    methods: Workload
    # Its longest sequence and one KV block more leave no block for each sample of that prompt.
    preempted: Workload
    vision: list[VisionWorkload]
    learning: Workload
    learning_steps: int
    # Decoding is timed for each number of rows with each context, over `passes` passes.
    decoder: Shape
    rows: tuple[int, ...]
    contexts: tuple[int, ...]
    passes: int
    step: Workload
    profiled: Workload
    learner: Shape
    learner_tokens: int
    # It gets as many layers as fill the card.
    filling: Workload
    # What `step`, `profiled` and `learner` need of the GPU.
    least_memory: int
    # Stands for the GPU's own.
    given_memory: int | None = None

    @property
    def gpu(self) -> int | None:
        return 0 if self.device == "cuda" else None

    def memory(self) -> int:
        return self.given_memory or int(torch.cuda.get_device_properties(0).total_memory)


QWEN_2_5_1_5B = Shape("Qwen2", 151_936, 1536, 8960, 28, (12, 2, 128))
QWEN_3_0_6B = Shape("Qwen3", 151_936, 1024, 3072, 28, (16, 8, 128))
LLAMA_3_8B = Shape("Llama", 128_256, 4096, 14_336, 32, (32, 8, 128), is_tied=False)
# The heads of Llama-3-8B, Qwen2.5-7B and Qwen3-0.6B. A checkpoint takes 12 bytes a parameter, so
# the rest is small, but for one real vocabulary.
FAMILIES = [
    Shape("Llama", 8000, 1024, 2048, 2, (32, 8, 128), is_tied=False),
    Shape("Qwen2", 8000, 896, 2048, 2, (28, 4, 128)),
    Shape("Qwen3", 151_936, 512, 2048, 2, (16, 8, 128)),
]
# The heads of Qwen3-30B-A3B and Qwen3.5-4B. transformers is slow on them, so prompts are shorter.
VARIANTS = [
    MoeShape("Qwen3Moe", 8000, 512, 256, 2, (32, 4, 128)),
    HybridShape("Qwen3_5", 8000, 512, 1024, 3, (16, 4, 256)),
]
# The heads of Qwen2.5-VL-3B and Qwen3-VL-8B, and those of their towers.
SEEING = [
    VisionShape("Qwen2_5_VL", 8000, 2048, 1024, 2, (16, 2, 128), False, tower_heads=(16, 80)),
    VisionShape("Qwen3VL", 8000, 512, 1024, 2, (32, 8, 128), tower_heads=(16, 72)),
]
# Two prompts differ only in their pixels, one has three images, and one has none.
IMAGES = (((18, 13),), ((18, 13),), ((32, 24), (3, 2), (9, 21)), ())
SMALL = Shape("Qwen3", 4000, 512, 1024, 2, (16, 8, 128))

FULL_SIZE = Size(
    device="cuda",
    kernel_shapes=[
        KernelShape(True, (12, 2, 128)),  # Qwen2.5-1.5B
        KernelShape(True, (14, 2, 64)),  # Qwen2.5-0.5B
        KernelShape(True, (28, 4, 128)),  # Qwen2.5-7B
        KernelShape(True, (32, 8, 128)),  # Llama-3-8B
        KernelShape(False, (9, 3, 64)),  # SmolLM2-135M
        KernelShape(True, (64, 8, 64), window=128),  # gpt-oss
        KernelShape(True, (8, 4, 256), window=4096, soft_cap=50),  # Gemma 2 2B
        KernelShape(True, (8, 2, 512)),  # Gemma 4's layers of full attention
        KernelShape(True, (16, 16, 192), value_width=128),  # An eighth of DeepSeek-V3's heads
    ],
    copy_bytes=2**30,
    matrix_side=8192,
    families=[
        *(Workload(shape, (8000, 3001, 517, 33, 2), 4, 160, 64) for shape in FAMILIES),
        *(Workload(shape, (1500, 517, 33, 2), 4, 160, 64) for shape in VARIANTS),
    ],
    methods=Workload(SMALL, (1000, 300, 65, 7), 4, 96, 48),
    preempted=Workload(SMALL, (2000, 900, 31), 8, 96, 96),
    vision=[VisionWorkload(shape, (40, 40, 200, 33), 4, 96, 48, IMAGES) for shape in SEEING],
    learning=Workload(Shape("Qwen2", 1000, 256, 512, 2, (4, 2, 64)), (70,) * 8, 8, 16),
    learning_steps=40,
    decoder=LLAMA_3_8B,
    rows=(1, 16, 128, 512),
    contexts=(1000, 4000, 16_000),
    # Each sequence begins one new KV block in that many.
    passes=32,
    step=Workload(QWEN_2_5_1_5B, (256,) * 64, 8, 256),
    profiled=Workload(QWEN_2_5_1_5B, (256,) * 64, 8, 96),
    learner=QWEN_3_0_6B,
    learner_tokens=16_384,
    # The plan must allow for 1,024 responses of 4,096 tokens, but the step is short.
    filling=Workload(QWEN_2_5_1_5B, (64,) * 128, 8, 4096, 32),
    least_memory=39 * 10**9,
)
