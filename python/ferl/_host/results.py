"""Turns whatever a reward function returns or raises into JSON outcomes."""

import importlib
import json
import math
import numbers
import os
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from concurrent import futures
from decimal import Decimal
from typing import Any

Outcome = dict[str, Any]

_NOT_THE_USERS = (
    *(os.path.dirname(file) + os.sep for file in (__file__, importlib.__file__, futures.__file__)),
    "<frozen ",
)
_MAX_DEPTH = 16


class UnscorableError(ValueError):
    """A built-in scorer cannot use the row, so no response to it is right or wrong."""


def encode(message: object) -> str:
    """JSON that Rust can read: a lone surrogate becomes a question mark."""
    text = json.dumps(message, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="replace").decode()


def failure(kind: str, detail: str) -> Outcome:
    return {"Err": {"kind": kind, "detail": detail}}


def raised(error: BaseException) -> Outcome:
    if isinstance(error, UnscorableError):
        return failure("skipped", str(error))
    return failure("exception", user_traceback(error))


def outcome(returned: object) -> Outcome:
    if returned is None:
        return failure("skipped", "the function returned None")
    if not isinstance(returned, Mapping):
        value = finite_number(returned)
        if value is None:
            return _invalid(returned, "not a finite number or a dict with 'score'")
        return {"Ok": {"value": value, "fields": {"acc": value}}}
    if "score" not in returned:
        return _invalid(returned, "a dict without 'score'")
    if returned["score"] is None:
        return failure("skipped", "the function returned None as its score")
    value = finite_number(returned["score"])
    if value is None:
        return _invalid({"score": returned["score"]}, "whose score is not a finite number")
    return {"Ok": {"value": value, "fields": plain(returned)}}


def batch_outcomes(returned: object, count: int) -> list[Outcome]:
    items = _unwrap(returned)
    if not isinstance(items, Sequence) or isinstance(items, str | bytes) or len(items) != count:
        return [_invalid(returned, f"not a list of {count} results, one for each sample")] * count
    return [outcome(item) for item in items]


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames that an exception passed through, without the host's and the importer's."""
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_NOT_THE_USERS)
    ]


def user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack = traceback.StackSummary.from_list(user_frames(error))
    return "".join(report.format()).rstrip()


def _invalid(returned: object, reason: str) -> Outcome:
    return failure("invalid", f"the function returned {reprlib.repr(returned)}, {reason}")


def _unwrap(value: object) -> object:
    """NumPy's and torch's scalars and arrays as Python's, without importing either."""
    to_list = getattr(value, "tolist", None)
    return to_list() if callable(to_list) else value


def finite_number(value: object) -> float | None:
    number = _unwrap(value)
    if number is not value:
        while isinstance(number, list) and len(number) == 1:  # An array of one element.
            number = number[0]
    if not isinstance(number, numbers.Real | Decimal):
        return None
    try:
        return float(number) if math.isfinite(number) else None
    except OverflowError:
        return None


def plain(value: object, depth: int = _MAX_DEPTH) -> Any:
    """A field as JSON. NaN and infinity become null, and unknown objects their text."""
    value = _unwrap(value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    if isinstance(value, numbers.Real | Decimal):
        return finite_number(value)
    if depth > 0 and isinstance(value, Mapping):
        return {str(key): plain(item, depth - 1) for key, item in value.items()}
    if depth > 0 and isinstance(value, list | tuple):
        return [plain(item, depth - 1) for item in value]
    return str(value)
