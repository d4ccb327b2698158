"""The stage `memory`: PPO with a reference model, as large as the card allows."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from .sizes import Size
from .stages import Result
from .workload import Workload

PHASES = ("sampling", "scoring", "updating")
# The actor and the critic take 18 bytes for each parameter, and the reference 2.
PARAMETER_BYTES = 38
# The share of the card that they get. The KV pool and the activations can each use all the rest.
MODELS_SHARE = 0.7


def filling(size: Size) -> Workload:
    shape, parameters = size.filling.shape, MODELS_SHARE * size.memory() / PARAMETER_BYTES
    layers = max(int((parameters - shape.head_parameters) / shape.layer_parameters), 1)
    return dataclasses.replace(size.filling, shape=dataclasses.replace(shape, layers=layers))


def memory(size: Size, folder: Path) -> Iterator[Result]:
    """The second step, whose sampling follows an update."""
    workload, card = filling(size), size.memory() / 2**30
    yield Result("workload", f"{workload}, on {card:.1f} GiB")
    keys = {
        "algorithm.adv_estimator": "gae",
        "critic.model.path": str(workload.write_model(folder, size.device)),
        "actor.use_kl_loss": True,
    }
    metrics = workload.train(folder, size.device, 2, keys)[-1]
    for phase in PHASES:
        predicted, allocated, reserved = (
            metrics[f"perf/{kind}_{phase}_gb"] for kind in ("planned", "allocated", "reserved")
        )
        yield Result(
            phase,
            f"predicted {predicted:.1f}, allocated {allocated:.1f}, reserved {reserved:.1f} GiB",
            {"predicted_gib": predicted, "allocated_gib": allocated, "reserved_gib": reserved},
            allocated <= predicted,
        )
