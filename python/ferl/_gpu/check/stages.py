"""The stages of the check, and what they report.

A stage is a generator of results. It is given the sizes and an empty scratch folder.
"""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._errors import describe, problem


class Stage(NamedTuple):
    title: str
    # The module in this package that has a function of the stage's name.
    module: str
    # Its share of the time. If all stages run, its deadline is about this or later.
    seconds: int


STAGES = {
    "kernels": Stage("Each kernel against its plain twin", "basics", 35),
    "limits": Stage("The card's bandwidth and matrix peak", "limits", 10),
    "families": Stage("Each family against transformers, on long contexts", "parity", 55),
    "methods": Stage("Preemption, PPO, LoRA, offloading and a resume", "parity", 40),
    "vision": Stage("A step on images against transformers", "parity", 30),
    "staleness": Stage("Responses that go on across updates", "parity", 15),
    "learning": Stage("A short learning run", "basics", 15),
    "decode": Stage("A steady decode pass", "decoding", 35),
    "attention": Stage("Decode attention beside torch's", "decoding", 15),
    "step": Stage("A GRPO step of ferl", "training", 40),
    "baseline": Stage("The same step in plain transformers", "baseline", 45),
    "learner": Stage("The learner on long sequences", "training", 30),
    "memory": Stage("Each phase's memory, on a plan that fills the card", "memory", 50),
    "profile": Stage("A profile of the device during a step", "profile", 35),
}


def choose(names: Sequence[str]) -> list[str]:
    """The stages named, once each and in their usual order. No names stand for all."""
    if unknown := [name for name in names if name not in STAGES]:
        cause = f"there is no stage `{unknown[0]}`"
        raise problem("gpu-check", cause, f"choose from {', '.join(STAGES)}")
    return [name for name in STAGES if name in names or not names]


@dataclass
class Result:
    """One entry of the report: `text` for the reader, and its `figures` for programs."""

    name: str
    text: str
    figures: dict[str, float] = field(default_factory=dict)
    passed: bool = True


def guarded(name: str, results: Iterator[Result]) -> Iterator[Result]:
    """An error ends these results with a failure, and the caller goes on to its next case."""
    try:
        yield from results
    except Exception as error:
        traceback.print_exc()
        yield Result(name, describe(error), passed=False)
