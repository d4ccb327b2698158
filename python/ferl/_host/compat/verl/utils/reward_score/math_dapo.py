"""DAPO's maths scorer."""

from typing import Any

from ferl._host.builtin import call


def compute_score(
    solution_str: str,
    ground_truth: Any,
    strict_box_verify: bool = False,
    pause_tokens_index: list[int] | None = None,
) -> dict[str, Any]:
    """A dict of `score` (1 or -1), `acc` and `pred`."""
    pause = None if pause_tokens_index is None else int(pause_tokens_index[-1])
    strict = bool(strict_box_verify)
    return dict(call("math_dapo.compute_score", solution_str, ground_truth, strict, pause))
