"""Router replay and the experts' auxiliary loss, as hooks on transformers' Qwen3-MoE."""

from collections import defaultdict

import torch

from support import oracle


class Routers:
    """A sequence's first pass is its record. With `replays`, later passes use those routes."""

    def __init__(self, model, replays: bool):
        self.model, self.replays, self.records = model, replays, {}
        # For each layer, the probabilities, experts and mismatches of each pass with gradients.
        self.passes = defaultdict(list)
        model.register_forward_pre_hook(self.note_ids, with_kwargs=True)
        self.gates = [gate for name, gate in model.named_modules() if name.endswith("mlp.gate")]
        for gate in self.gates:
            gate.register_forward_hook(self.route)

    def note_ids(self, _model, _args, kwargs):
        self.ids = tuple(kwargs["input_ids"][0].tolist())

    def route(self, router, _args, output):
        logits, _, own = output
        record = self.records.setdefault((self.ids, router), own)
        experts, probabilities = record if self.replays else own, logits.softmax(-1)
        if torch.is_grad_enabled():
            differs = (own.sort().values != record.sort().values).any(-1)
            # The last token predicts nothing, so ferl never computes it.
            self.passes[router].append((probabilities[:-1], experts[:-1], differs[:-1]))
        weights = probabilities.gather(1, experts)
        if router.norm_topk_prob:
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, weights, experts

    @torch.no_grad()
    def record_versions(self, sample: dict, samplers: dict[int, "Routers"]) -> None:
        """Gives each position the routes that it had in the version that drew the next token."""
        ids = sample["prompt_ids"] + sample["response_ids"]
        start, records = len(sample["prompt_ids"]) - 1, {}
        drawn = enumerate(zip(sample["response_mask"], sample["weight_versions"], strict=True))
        ends = {version: start + at + 1 for at, (is_own, version) in drawn if is_own}
        for version, end in sorted(ends.items(), reverse=True):
            sampler = samplers[version]
            sampler.model(input_ids=torch.tensor([ids]))
            for ours, theirs in zip(self.gates, sampler.gates, strict=True):
                routes = sampler.records[tuple(ids), theirs]
                records.setdefault((tuple(ids), ours), routes.clone())[:end] = routes[:end]
        self.records |= records

    def take_metrics(self) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Of the passes since the last call: the sum of the layers' losses, and ferl's metrics."""
        layers = []
        for passes in self.passes.values():
            probabilities, experts, differs = map(torch.cat, zip(*passes, strict=True))
            count = probabilities.shape[1]
            shares = experts.flatten().bincount(minlength=count) / experts.numel()
            layers.append(
                {
                    "moe/balance_loss": count * shares @ probabilities.mean(0),
                    "moe/max_load": count * shares.max(),
                    "moe/idle_experts": (shares == 0).float().mean(),
                    "moe/route_mismatch": differs.float().mean(),
                }
            )
        self.passes.clear()
        means = {name: sum(layer[name] for layer in layers) / len(layers) for name in layers[0]}
        return means["moe/balance_loss"] * len(layers), means


class Learner(oracle.Learner):
    """Adds the auxiliary loss to each update, and records the routers' metrics."""

    def __init__(self, model, replays: bool, coefficient: float, lr: float):
        super().__init__(model, lr)
        self.routers, self.coefficient = Routers(model, replays), coefficient

    def update(self, loss, /, **metrics):
        balance, own = self.routers.take_metrics()
        super().update(loss + self.coefficient * balance, **metrics, **own)
