"""The Geometry3K scorer."""

from typing import Any

from ferl._host.builtin import call


def compute_score(
    predict_str: str, ground_truth: Any, use_boxed: bool = True, format_score: float = 0.1
) -> float:
    return float(call("geo3k.compute_score", predict_str, ground_truth, use_boxed, format_score))


def acc_reward(predict_str: str, ground_truth: Any, use_boxed: bool = True) -> float:
    return compute_score(predict_str, ground_truth, use_boxed, format_score=0.0)


def format_reward(predict_str: str) -> float:
    return float(call("geo3k.format_reward", predict_str))
