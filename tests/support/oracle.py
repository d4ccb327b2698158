"""Training steps redone from a rollout file, one sequence at a time, in transformers and torch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from statistics import mean, stdev

import pytest
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM


def load(folder: Path | str, kind=AutoModelForCausalLM, **options):
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval()


def sequences(sample: dict) -> list[dict]:
    return [sample, *sample.get("further_sequences", [])]


def own(sample: dict, column: Callable[[dict], Sequence]) -> Tensor:
    """The entries for the model's own tokens, from all of an episode's sequences."""
    if "further_sequences" not in sample:
        return torch.as_tensor(column(sample))
    masks = [torch.tensor(part["response_mask"]).bool() for part in sequences(sample)]
    return torch.cat([torch.as_tensor(column(part)) for part in sequences(sample)])[
        torch.cat(masks)
    ]


def runs(part: dict, mask: int) -> list[list[int]]:
    pairs = groupby(zip(part["response_mask"], part["response_ids"], strict=True), itemgetter(0))
    return [[token for _, token in run] for kind, run in pairs if kind == mask]


def turns(sample: dict) -> list[list[int]]:
    """The ids that the model sampled in each turn."""
    return [run for part in sequences(sample) for run in runs(part, 1)]


def outputs(model, sample: dict) -> Tensor:
    """[own tokens, outputs]: each is read one position before its token."""

    def logits(part: dict) -> Tensor:
        ids = torch.tensor([part["prompt_ids"] + part["response_ids"]])
        inputs = part.get("inputs", {"input_ids": ids})
        return model(**inputs).logits[0, len(part["prompt_ids"]) - 1 : -1]

    return own(sample, logits)


def distributions(model, sample: dict, temperature: float = 1.0) -> Tensor:
    return (outputs(model, sample) / temperature).log_softmax(-1)


def chosen(distribution: Tensor, sample: dict) -> Tensor:
    return distribution[range(len(distribution)), own(sample, itemgetter("response_ids"))]


def log_probs(model, sample: dict, temperature: float = 1.0) -> Tensor:
    return chosen(distributions(model, sample, temperature), sample)


@torch.no_grad()
def assert_log_probs(model, samples: list[dict], temperature=1.0, actual=None, atol=1e-4) -> None:
    """Checks `actual`, or else the sampler's own log-probs, against the model."""
    assert samples
    actual = [own(s, itemgetter("log_probs")) for s in samples] if actual is None else actual
    for sample, values in zip(samples, actual, strict=True):
        expected = log_probs(model, sample, temperature)
        torch.testing.assert_close(torch.as_tensor(values), expected, atol=atol, rtol=0)


def groups(samples: list[dict]) -> list[list[dict]]:
    return [list(group) for _, group in groupby(samples, key=lambda sample: sample["uid"])]


def mini_batches(samples: list[dict], prompts: int) -> list[list[dict]]:
    every = groups(samples)
    return [
        [sample for group in every[start : start + prompts] for sample in group]
        for start in range(0, len(every), prompts)
    ]


class Learner:
    """A model under AdamW with verl's defaults. It records each update's metrics."""

    def __init__(self, model, lr: float = 1e-3):
        self.model = model
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.start = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.optimiser = torch.optim.AdamW(self.weights.values(), lr=lr, weight_decay=0.01)
        self.history = defaultdict(list)

    @torch.no_grad()
    def go_on_from(self, model) -> None:
        """Takes that model's weights as its start, and keeps the optimiser's state."""
        for name, weight in self.weights.items():
            self.start[name] = weight.copy_(model.get_parameter(name)).detach().clone()

    def update(self, loss: Tensor, /, **metrics: Tensor) -> None:
        self.optimiser.zero_grad()
        loss.backward()
        metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimiser.step()
        for name, value in metrics.items():
            self.history[name].append(value.item())

    def assert_metrics(self, logged: dict, role: str = "actor", rel: float = 1e-4) -> None:
        """`logged` has the means over the updates since the last call."""
        assert min(self.history["grad_norm"]) > 0
        for name, values in self.history.items():
            expected = pytest.approx(mean(values), rel=rel, abs=0 if name == "grad_norm" else 1e-5)
            assert logged[f"{role}/{name}"] == expected, name
        self.history.clear()

    @torch.no_grad()
    def assert_same_change(self, trained) -> None:
        """`trained` has moved from the start as this model has, within 1% by norm."""
        theirs = dict(trained.named_parameters())
        change = torch.cat([(w - self.start[name]).flatten() for name, w in self.weights.items()])
        error = torch.cat([(w - theirs[name]).flatten() for name, w in self.weights.items()])
        assert error.norm() < 0.01 * change.norm()


def aggregate(rows: list[Tensor], mode: str = "token-mean") -> Tensor:
    total = sum(row.sum() for row in rows)
    return {
        "token-mean": total / sum(map(len, rows)),
        "token-sum": total,
        "seq-mean-token-sum": total / len(rows),
        "seq-mean-token-mean": sum(row.mean() for row in rows) / len(rows),
    }[mode]


def with_grpo_advantages(samples: list[dict]) -> list[dict]:
    result = []
    for group in groups(samples):
        scores = [sample["score"] for sample in group]
        centre, spread = mean(scores), stdev(scores) + 1e-6
        result += [s | {"advantage": torch.tensor((s["score"] - centre) / spread)} for s in group]
    return result


@torch.no_grad()
def with_gae_advantages(samples: list[dict], critic, gamma: float, lam: float) -> list[dict]:
    result = []
    for sample in samples:
        values = outputs(critic, sample)[:, 0]
        rewards = torch.zeros_like(values)
        rewards[-1] = sample["score"]
        if sample.get("turn_rewards"):
            ends = [end - 1 for end in accumulate(map(len, turns(sample)))]
            rewards[ends] = torch.tensor(sample["turn_rewards"])
        gains = rewards + gamma * torch.cat([values[1:], torch.zeros(1)]) - values
        for t in reversed(range(len(gains) - 1)):
            gains[t] += gamma * lam * gains[t + 1]
        result.append(sample | {"values": values, "gains": gains, "returns": gains + values})
    every = torch.cat([sample["gains"] for sample in result])
    centre, spread = every.mean(), (every.var() + 1e-8).sqrt()
    return [sample | {"advantage": (sample["gains"] - centre) / spread} for sample in result]


def clipped_loss(log_ratio: Tensor, advantage: Tensor) -> Tensor:
    ratio = log_ratio.exp()
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
    return torch.where(advantage < 0, torch.minimum(loss, -3 * advantage), loss)


def importance_weights(sample: dict) -> Tensor:
    return (sample["old"] - own(sample, itemgetter("log_probs"))).exp()


def k3(log_ratio: Tensor) -> Tensor:
    return ((-log_ratio).exp() + log_ratio - 1).clamp(-10, 10)


def update_actor(
    actor: Learner,
    samples: list[dict],
    *,
    prompts: int = 4,
    epochs: int = 1,
    temperature: float = 1.0,
    mode: str = "token-mean",
    entropy_coeff: float = 0.0,
    kl_coef: float = 0.0,
    reference=None,
    weight_cap: float | None = None,
) -> None:
    """The clipped loss on samples that carry an `advantage`, and perhaps their `old` log-probs.

    With `weight_cap`, each token is weighted by its old probability over the sampler's, up to that.
    """
    with torch.no_grad():
        samples = [{"old": log_probs(actor.model, s, temperature)} | s for s in samples]
        if reference:
            samples = [s | {"ref": log_probs(reference, s, temperature)} for s in samples]
    for batch in mini_batches(samples, prompts) * epochs:
        policy, entropy, kl = [], [], []
        for sample in batch:
            distribution = distributions(actor.model, sample, temperature)
            current = chosen(distribution, sample)
            weights = importance_weights(sample).clamp(max=weight_cap) if weight_cap else 1
            policy.append(weights * clipped_loss(current - sample["old"], sample["advantage"]))
            entropy.append(-(distribution.exp() * distribution).sum(-1))
            if reference:
                kl.append(k3(current - sample["ref"]))
        metrics = {"pg_loss": aggregate(policy, mode)}
        loss = metrics["pg_loss"] - entropy_coeff * aggregate(entropy, mode)
        if reference:
            metrics["kl_loss"] = aggregate(kl, mode)
            loss = loss + kl_coef * metrics["kl_loss"]
        actor.update(loss, **metrics)


def update_critic(critic: Learner, samples: list[dict], prompts: int = 4) -> None:
    for batch in mini_batches(samples, prompts):
        errors = []
        for sample in batch:
            values, returns = outputs(critic.model, sample)[:, 0], sample["returns"]
            clipped = values.clamp(sample["values"] - 0.5, sample["values"] + 0.5)
            errors.append(torch.maximum((values - returns) ** 2, (clipped - returns) ** 2))
        loss = 0.5 * aggregate(errors)
        critic.update(loss, vf_loss=loss)


def update_dpo(actor: Learner, reference, samples: list[dict], pair_loss: Callable) -> None:
    """`pair_loss` takes the margin: how much more than the reference the actor prefers the best."""
    losses = []
    for first, second in groups(samples):
        pair = (first, second) if first["score"] >= second["score"] else (second, first)
        best, worst = (
            log_probs(actor.model, s).sum() - log_probs(reference, s).sum().detach() for s in pair
        )
        losses.append(pair_loss(best - worst))
    loss = torch.stack(losses).mean()
    actor.update(loss, dpo_loss=loss)
