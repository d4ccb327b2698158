"""The MATH scorer."""

from typing import Any, cast

from ferl._host.builtin import call


def compute_score(solution_str: str, ground_truth: Any) -> float:
    return float(call("math_reward.compute_score", solution_str, ground_truth))


def is_equiv(str1: Any, str2: Any, verbose: bool = False) -> bool:
    """Whether the answer `str1` states the ground truth `str2`."""
    if str1 is None or str2 is None:
        return str1 is str2
    return bool(call("math_reward.is_equiv", str1, str2))


def last_boxed_only_string(string: str) -> str | None:
    return cast("str | None", call("math_reward.last_boxed_only_string", string))


def remove_boxed(s: str) -> str:
    """Raises what verl raises, since callers catch it by type."""
    if not isinstance(s, str):
        raise TypeError(f"remove_boxed takes a string, not {s!r}")
    content = call("math_reward.remove_boxed", s)
    if content is None:
        raise AssertionError(f"not a box: {s!r}")
    return str(content)
