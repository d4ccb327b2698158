"""Reward functions as a user writes them. ferl loads this file as a plug-in."""

import zlib


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """Arbitrary but repeatable, so that even a random model's rewards vary within a group."""
    noise = zlib.crc32(f"{ground_truth} {solution_str}".encode())
    return {"score": noise % 1000 / 1000, "acc": float(noise >> 16 & 1), "pred": str(noise % 3)}


def score_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(compute_score, data_sources, solution_strs, ground_truths))


def letters(solution_str, **_):
    """Learnable in a few steps: the share of small letters in the response."""
    return sum("a" <= char <= "z" for char in solution_str) / max(1, len(solution_str))


def constant(value=0.0, **_):
    return value


def constant_on_even_rows(data_source, solution_str, ground_truth, extra_info):
    if int(ground_truth) % 2 == 0:
        return 0.0
    return compute_score(data_source, solution_str, ground_truth)["score"]


def right_on_every_fourth_row(ground_truth, **_):
    return float(int(ground_truth) % 4 == 0)


def sometimes_unscorable(data_source, solution_str, ground_truth, extra_info):
    score = compute_score(data_source, solution_str, ground_truth)["score"]
    return None if score < 0.2 else score - 2


def broken(**_):
    raise ZeroDivisionError("the grader is broken")


def numbers_and_dicts(solution_str, ground_truth, **_):
    """A bare number on some rows, and a field that only some responses to the others have."""
    score = compute_score(None, solution_str, ground_truth)["score"]
    if int(ground_truth) % 3 == 0:
        return score
    return {"score": score, "note": "text"} | ({"style": 2 * score} if score > 0.4 else {})


def listed(values, **_):
    """Gives out the values in turn. They are Python expressions."""
    return eval(values.pop(0))


def stuck_on_the_first_row(ground_truth, **_):
    while ground_truth == "0":
        pass
    return 1
