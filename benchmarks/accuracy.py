"""The rounding errors of one GRPO step in ferl and in transformers, against transformers in f64."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from compare import cpu_field
from measure import Trial
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar
from turns import run
from workloads import MODEL, Workload, word_problems

BETA = 0.9


@dataclass(frozen=True)
class Step:
    # [response tokens of all samples]
    log_probs: torch.Tensor
    gradients: dict[str, torch.Tensor]

    def errors(self, exact: "Step") -> tuple[float, float]:
        """The log-probs' root mean square error, and the gradient's relative error by norm."""
        error = sum((self.gradients[n] - g).square().sum() for n, g in exact.gradients.items())
        size = sum(gradient.square().sum() for gradient in exact.gradients.values())
        mean_square = (self.log_probs - exact.log_probs).square().mean()
        return float(mean_square.sqrt()), float((error / size).sqrt())


def with_ferl(trial: Trial, program: str) -> tuple[Step, list[dict]]:
    """The sampler's log-probs and the update's gradient, with the samples that they are of."""
    folder = trial.folder / "run"
    settings = [
        "trainer.save_last=true",
        f"trainer.rollout_data_dir={folder / 'rollouts'}",
        f"actor.optim.betas=[{BETA},0.999]",
        "actor.optim.clip_grad=1e9",
    ]
    run([*trial.ferl_command(program, folder), *settings], folder)
    samples = list(map(json.loads, (folder / "rollouts/1.jsonl").read_text().splitlines()))
    # After one step, the first moments are the gradients, scaled.
    files = folder.glob("global_step_1/actor/optimizer*.safetensors")
    gradients = {
        name.removesuffix(".exp_avg"): moment.double() / (1 - BETA)
        for file in files
        for name, moment in load_file(file).items()
        if name.endswith(".exp_avg")
    }
    log_probs = [value for sample in samples for value in sample["log_probs"]]
    return Step(torch.tensor(log_probs, dtype=torch.float64), gradients), samples


def load(name: str, dtype: torch.dtype):
    # With a padding token, transformers would drop that token's gradient.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, pad_token_id=None)
    if dtype == torch.float64:
        # transformers' own norm works in f32, whatever its input.
        for path, norm in list(model.named_modules()):
            if type(norm).__name__.endswith("RMSNorm"):
                exact = torch.nn.RMSNorm(norm.weight.shape, norm.variance_epsilon)
                exact.weight = norm.weight
                model.set_submodule(path, exact)
    return model


def with_transformers(name: str, dtype: torch.dtype, samples: list[dict]) -> Step:
    """`samples` are one group. On policy, the clipped loss has the plain policy gradient."""
    model, log_probs = load(name, dtype), []
    scores = torch.tensor([sample["score"] for sample in samples], dtype=dtype)
    advantages = (scores - scores.mean()) / (scores.std() + 1e-6)
    tokens = sum(len(sample["response_ids"]) for sample in samples)
    for sample, advantage in zip(samples, advantages, strict=True):
        response = sample["response_ids"]
        ids = torch.tensor([sample["prompt_ids"] + response[:-1]])
        logits = model(input_ids=ids, logits_to_keep=len(response)).logits[0]
        chosen = logits.log_softmax(-1)[range(len(response)), response]
        (-advantage * chosen.sum() / tokens).backward()
        log_probs.append(chosen.detach())
    return Step(torch.cat(log_probs), {name: w.grad for name, w in model.named_parameters()})


def show(name: str, step: Step, exact: Step) -> None:
    print("{:<24}{:>12.1e}{:>12.1e}".format(name, *step.errors(exact)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help=f"a model's name or folder (default: {MODEL})")
    add("--questions", type=Path, help="a file like GSM8K's, whose first question is the prompt")
    add("--ferl", default=str(Path(sys.executable).with_name("ferl")), help="the ferl command")
    args = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
    disable_progress_bar()

    workload = Workload(1, prompt_tokens=None, samples=8, response_tokens=100, model=args.model)
    print(f"{workload}; {cpu_field('model name')}")
    print(f"{'':<24}{'log-probs':>12}{'gradient':>12}")
    with tempfile.TemporaryDirectory(prefix="ferl-bench-") as folder:
        trial = Trial("accuracy", workload, 1, Path(folder))
        trial.write_prompts(word_problems(1, args.questions))
        step, samples = with_ferl(trial, args.ferl)
    exact = with_transformers(args.model, torch.float64, samples)
    show("ferl", step, exact)
    show("transformers in f32", with_transformers(args.model, torch.float32, samples), exact)


if __name__ == "__main__":
    main()
