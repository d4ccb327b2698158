"""Users' values on their way to Rust as JSON, and settings on their way back."""

import datetime
import enum
import json
import math
import numbers
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from ._errors import problem

_MAX_DEPTH = 64
CONVERT = "convert it to text, a number, a list or a dict"


class Config(dict[str, Any]):
    """A section of the settings, read as verl's are: `config.gamma` or `config.get("gamma")`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(
            {key: Config(item) if isinstance(item, dict) else item for key, item in values.items()}
        )

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no setting `{name}` here; docs/settings.md lists them")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def encode_settings(settings: Mapping[str, Any]) -> str:
    if not isinstance(settings, Mapping):
        raise problem(
            "settings",
            f"this is a {type(settings).__name__}, not a mapping",
            'give a dict or None first, then "key=value" overrides; a file goes in config=',
        )
    values = {}
    for key, value in settings.items():
        try:
            values[str(key)] = plain(value, nan="nan")
        except TypeError as error:
            raise problem(key, f"holds {error}", CONVERT) from None
    return dump(values)


def dump(value: object) -> str:
    """A lone surrogate, which Rust cannot hold, becomes a question mark."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()


def plain(
    value: Any, nan: str | None, encode_file: Callable[[Any], str] | None = None, depth: int = 0
) -> Any:
    """`value` in JSON's types. `encode_file`, if given, takes bytes and PIL images."""
    if depth > _MAX_DEPTH:
        raise TypeError("a value that is nested too deeply")
    if value is None or isinstance(value, bool | str):
        return value
    if _is_missing_in_pandas(value):
        return None
    if isinstance(value, numbers.Integral):
        # JSON readers round what is beyond 64 bits.
        return int(value) if -(2**63) <= int(value) < 2**64 else str(value)
    if isinstance(value, numbers.Real | Decimal):
        if math.isnan(value):
            return nan
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, Mapping):
        return {str(key): plain(item, nan, encode_file, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [plain(item, nan, encode_file, depth + 1) for item in value]
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars.
        return plain(value.tolist(), nan, encode_file, depth + 1)
    if isinstance(value, enum.Enum):
        return plain(value.value, nan, encode_file, depth + 1)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    pil_image = getattr(sys.modules.get("PIL.Image"), "Image", bytes)
    if encode_file and isinstance(value, (bytes, pil_image)):
        return encode_file(value)
    raise TypeError(f"a value of type {type(value).__name__}")


def _is_missing_in_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)
