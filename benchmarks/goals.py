"""What ferl aims at, judged from the figures that have been measured."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Goal:
    text: str
    # A figure is named "WORKLOAD TOOL FIGURE". The goal is about this one, or its ratio to another.
    figure: str
    over: str | None = None
    least: float | None = None
    most: float | None = None

    def line(self, measurements: dict[str, dict], this_run: str) -> str:
        named = [name.rsplit(" ", 1) for name in (self.figure, self.over) if name]
        if any(key not in measurements for key, _ in named):
            return f"  {self.text:<58}not measured"
        value, *divisor = (measurements[key][figure] for key, figure in named)
        value /= divisor[0] if divisor else 1
        if self.least is not None:
            is_met, bound = value >= self.least, f"at least {self.least:g}"
        else:
            is_met, bound = value <= self.most, f"at most {self.most:.3g}"
        verdict = "met" if is_met else "MISSED"
        (first, _), (last, _) = named[0], named[-1]
        if (run := measurements[first]["run"]) != measurements[last]["run"]:
            verdict += ", from two runs"
        else:
            if last in measurements[first].get("took_turns_with", []):
                verdict += ", in turns"
            if run != this_run:
                verdict += f", from the run of {run}"
        return f"  {self.text:<58}{value:>7.2f}  {bound:<15}{verdict}"


def faster(text: str, workload: str, least: float, figure: str = "step") -> Goal:
    return Goal(text, f"{workload} trl {figure}", f"{workload} ferl {figure}", least=least)


GOALS = [
    faster("short: speed over TRL's", "short", 4.5),
    faster("long: speed over TRL's", "long", 11),
    faster("short: sampling speed over transformers' generate", "short", 5, "sampling"),
    Goal("short: peak memory over TRL's", "short ferl peak_gb", "short trl peak_gb", most=2 / 3),
    faster("natural: speed over TRL's", "natural", 3),
    Goal("batch: time over short's", "batch ferl step", "short ferl step", most=10),
    Goal("batch: peak memory over short's", "batch ferl peak_gb", "short ferl peak_gb", most=1.5),
    Goal("response: tokens in a response that trained", "response ferl tokens", least=4096),
    Goal("startup: seconds to the first token", "startup ferl first_token", most=5),
    faster("bf16: speed over TRL's", "bf16", 4),
    faster("experts: speed over TRL's", "experts", 3),
    Goal("experts: peak memory over TRL's", "experts ferl peak_gb", "experts trl peak_gb", most=1),
    faster("hybrid: speed over TRL's", "hybrid", 4),
    Goal("hybrid: peak memory over TRL's", "hybrid ferl peak_gb", "hybrid trl peak_gb", most=1),
    faster("vision: speed over TRL's", "vision", 5),
    Goal(
        "dataset: peak memory over vision's",
        "dataset ferl peak_gb",
        "vision ferl peak_gb",
        most=1.05,
    ),
    Goal("transformers: time over short's", "transformers ferl step", "short ferl step", most=1.5),
]
