"""Runs one workload with TRL's GRPOTrainer, and logs metrics and a profile in ferl's forms."""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import pictures
import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    TrainerCallback,
)
from transformers.image_utils import SizeDict
from trl import GRPOConfig, GRPOTrainer
from workloads import LEARNING_RATE, TILE_SIDE, WORKLOADS, Workload, compute_score

# Passes of this many tokens multiply at full speed, and larger ones only take more memory.
MOST_PASS_TOKENS = 2000
# A tile's activations in the tower take about as much memory as this many tokens'.
TILE_TOKENS = 700
# A smaller pass is as fast as the best if it is within this factor.
AS_FAST = 1.03


class Stopwatch(TrainerCallback):
    """Records each step, and the call of `generate` inside it."""

    def __init__(self, model, output: Path):
        self.output, self.events = output, []
        self.generate = model.generate
        model.generate = self.timed_generate

    def record(self, name: str, start: float) -> None:
        self.events.append({"name": name, "ts": start * 1e6, "dur": (time.time() - start) * 1e6})

    def timed_generate(self, *args, **kwargs):
        start = time.time()
        ids = self.generate(*args, **kwargs)
        self.record("gen", start)
        return ids

    def on_step_begin(self, args, state, control, **_):
        self.start = time.time()

    def on_step_end(self, args, state, control, **_):
        self.record("step", self.start)

    def on_log(self, args, state, control, logs, **_):
        if "completions/min_length" in logs:
            data = {
                "response_length/min": logs["completions/min_length"],
                "response_length/mean": logs["completions/mean_length"],
            }
            with (self.output / "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": state.global_step, "data": data}), file=file)

    def on_train_end(self, args, state, control, **_):
        profile = self.output / "profile/1/driver.json"
        profile.parent.mkdir(parents=True)
        profile.write_text(json.dumps(self.events))


def reward(completions, **_) -> list[float]:
    return [compute_score(messages[0]["content"]) for messages in completions]


def one_tile_processor(workload: Workload):
    processor = AutoProcessor.from_pretrained(workload.model, padding_side="left")
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size = SizeDict(longest_edge=TILE_SIDE)
    return processor


def trial_inputs(workload: Workload, size: int, vocabulary: int) -> dict:
    """A pass of `size` random sequences, each after a picture if the workload has them."""
    tokens = (workload.prompt_tokens or 110) + workload.response_tokens
    if not workload.pictures:
        return {"input_ids": torch.randint(vocabulary, (size, tokens))}
    processor, images = one_tile_processor(workload), [[pictures.picture(0)]] * size
    shown = processor(text=[processor.image_token] * size, images=images, return_tensors="pt")
    words = torch.randint(processor.tokenizer.vocab_size, (size, tokens))
    ids = torch.cat([shown["input_ids"], words], dim=1)
    return {"input_ids": ids, "pixel_values": shown["pixel_values"]}


def choose_micro_batch(workload: Workload) -> int:
    """The fewest sequences in a pass that train as fast as any number: the best of three tries."""
    loader = AutoModelForImageTextToText if workload.pictures else AutoModelForCausalLM
    model = loader.from_pretrained(workload.model, dtype=workload.dtype).train()
    scored = workload.response_tokens
    tokens = (workload.prompt_tokens or 110) + scored + (TILE_TOKENS if workload.pictures else 0)
    sizes = [size for size in (1, 2, 4, 8) if size == 1 or size * tokens <= MOST_PASS_TOKENS]
    seconds = dict.fromkeys(sizes, float("inf"))
    for size in sizes * 3:
        inputs = trial_inputs(workload, size, model.config.get_text_config().vocab_size)
        ids, start = inputs["input_ids"], time.perf_counter()
        logits = model(**inputs, logits_to_keep=scored, use_cache=False).logits
        logits.log_softmax(-1).gather(-1, ids[:, -scored:, None]).sum().backward()
        seconds[size] = min(seconds[size], (time.perf_counter() - start) / size)
    return min(size for size in sizes if seconds[size] <= AS_FAST * min(seconds.values()))


def train(workload: Workload, data: Path, output: Path, micro_batch: int, steps: int) -> None:
    # TRL has no switch to ignore EOS. Forbidding it gives as many tokens.
    lengths = {} if workload.is_natural else {"min_new_tokens": workload.response_tokens}
    config = GRPOConfig(
        output_dir=str(output),
        # bf16 weights are TRL's fastest way in bf16, though ferl also keeps f32 masters.
        model_init_kwargs={"dtype": workload.dtype},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        beta=workload.kl_coefficient,
        num_generations=workload.samples,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.samples // micro_batch,
        max_completion_length=workload.response_tokens,
        generation_kwargs=lengths,
        shuffle_dataset=False,
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    if workload.pictures:
        rows = pictures.first_rows(data, workload.prompts * steps)
    else:
        rows = [{"prompt": json.loads(line)["prompt"]} for line in data.read_text().splitlines()]
    trainer = GRPOTrainer(
        workload.model,
        reward,
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=one_tile_processor(workload) if workload.pictures else None,
    )
    output.mkdir(parents=True, exist_ok=True)
    trainer.add_callback(Stopwatch(trainer.model, output))
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("model")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("choose", help="print the number of sequences to take in a pass")
    training = commands.add_parser("train")
    for name, kind in [("data", Path), ("output", Path), ("micro_batch", int), ("steps", int)]:
        training.add_argument(name, type=kind)
    args = parser.parse_args()

    workload = replace(WORKLOADS[args.workload], model=args.model)
    if args.command == "choose":
        print(choose_micro_batch(workload))
    else:
        train(workload, args.data, args.output, args.micro_batch, args.steps)


if __name__ == "__main__":
    main()
