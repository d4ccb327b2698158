"""The work that every tool is given: the same model, prompts, lengths and reward."""

import json
import random
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
WORDS = (
    "apple basket bridge candle doctor engine farmer garden harbor island jacket kitchen ladder "
    "market needle orange pencil river school ticket valley window buys counts finds gives holds "
    "keeps makes opens sells takes every seven three twelve after before under with"
)
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'
STORY = (
    "A farmer has {0} baskets with {1} apples in each. She sells {2} apples at the market and gives"
    " {3} to the school. She then picks {4} more every day for {5} days. If each apple sells for"
    " ${6}, how much are the apples that she now has worth?"
)


@dataclass(frozen=True)
class Share:
    """What a tool gets of the machine."""

    # In the proportion of the goal, so that tools which just meet it keep step with each other.
    turn_seconds: float
    # About its peak, with some to spare.
    memory_gb: float


@dataclass(frozen=True)
class Workload:
    prompts: int
    # None: word problems, whose responses end where the model ends them.
    prompt_tokens: int | None
    samples: int
    response_tokens: int
    # A name on the hub, or one of `random_models`.
    model: str = MODEL
    dtype: str = "float32"
    kl_coefficient: float = 0.0
    # Further settings for ferl.
    settings: tuple[str, ...] = ()
    tools: dict[str, Share] = field(default_factory=dict)
    # The workload that it is judged against, and so takes turns with.
    beside: str | None = None
    # For workloads that are too long to repeat.
    most_steps: int | None = None
    # If set, the dataset has this many rows, each with a picture of its own before its prompt.
    pictures: int = 0

    @property
    def is_natural(self) -> bool:
        return self.prompt_tokens is None

    def __str__(self) -> str:
        prompts = "word problems" if self.is_natural else f"prompts of {self.prompt_tokens} tokens"
        prompts += f" and a picture, out of {self.pictures:,}," if self.pictures else ""
        limit = "up to " if self.is_natural else ""
        responses = f"{self.samples} samples x {limit}{self.response_tokens} tokens"
        return f"{self.prompts} {prompts} x {responses}, {Path(self.model).name}, {self.dtype}"


FERL = {"ferl": Share(1, 5)}
SHORT = Workload(4, 110, samples=8, response_tokens=128, tools=FERL | {"trl": Share(4.5, 7)})
# Both tools train the tower, and show it a picture as one tile. The processor's default is 17.
TILE_SIDE = 512
VISION = replace(
    SHORT,
    prompts=2,
    pictures=2_000,
    model="HuggingFaceTB/SmolVLM-256M-Instruct",
    settings=(
        "+data.mm_processor_kwargs.do_image_splitting=false",
        f"+data.mm_processor_kwargs.size.longest_edge={TILE_SIDE}",
    ),
    tools={"ferl": Share(1, 7), "trl": Share(5, 10)},
)
WORKLOADS = {
    "startup": replace(SHORT, response_tokens=1, tools=FERL, most_steps=1),
    "short": SHORT,
    "long": Workload(2, 820, samples=8, response_tokens=32, tools=FERL | {"trl": Share(11, 10)}),
    "bf16": replace(SHORT, dtype="bfloat16", tools=FERL | {"trl": Share(4, 7)}),
    "experts": replace(
        SHORT, model="random-qwen3-moe", tools={"ferl": Share(1, 8), "trl": Share(3, 12.5)}
    ),
    "hybrid": replace(SHORT, model="random-qwen3.5", tools=FERL | {"trl": Share(4, 9)}),
    "transformers": replace(
        SHORT,
        settings=("model.backbone=transformers",),
        tools={"ferl": Share(1.5, 5.5)},
        beside="short",
    ),
    "vision": VISION,
    "dataset": replace(VISION, pictures=20_000, tools={"ferl": Share(1, 7)}),
    "batch": replace(SHORT, prompts=40, tools={"ferl": Share(5, 6)}, most_steps=2, beside="short"),
    "response": Workload(1, 110, samples=2, response_tokens=4096, tools=FERL, most_steps=1),
    "natural": replace(
        SHORT,
        prompt_tokens=None,
        response_tokens=256,
        model="HuggingFaceTB/SmolLM2-360M-Instruct",
        kl_coefficient=0.001,
        tools={"ferl": Share(1, 13), "trl": Share(3, 15)},
    ),
}


def random_prompts(count: int, tokens: int, tokenizer) -> list[str]:
    """Random words, so that prompts share no prefix but the chat template's."""
    rng = random.Random(0)

    def make_prompt() -> str:
        words = []
        while True:
            words.append(rng.choice(WORDS.split()))
            messages = [{"role": "user", "content": " ".join(words)}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            if len(ids) >= tokens:
                return " ".join(words)

    return [make_prompt() for _ in range(count)]


def word_problems(count: int, source: Path | None) -> list[str]:
    """The first questions of a file like GSM8K's, or else made-up ones of their length."""
    if source:
        questions = [json.loads(line)["question"] for line in source.read_text().splitlines()]
    else:
        rng = random.Random(0)
        questions = [STORY.format(*rng.sample(range(7, 30), 7)) for _ in range(count)]
    return [f"{questions[index % len(questions)]} {INSTRUCTION}" for index in range(count)]


def compute_score(solution_str: str, **_) -> float:
    """Varies within every group, so that no tool can skip a sample for its zero advantage."""
    return zlib.crc32(solution_str.encode()) / 2**32
