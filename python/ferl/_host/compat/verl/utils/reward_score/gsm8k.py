"""The GSM8K scorer."""

from typing import Any, cast

from ferl._host.builtin import call


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """The answer after the last `####` ("strict"), or the last number of all ("flexible")."""
    return cast("str | None", call("gsm8k.extract_solution", solution_str, method))


def compute_score(
    solution_str: str,
    ground_truth: Any,
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    is_right = call("gsm8k.compute_score", solution_str, ground_truth, method)
    if is_right is None:
        return 0
    return score if is_right else format_score
