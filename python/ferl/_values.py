"""Users' values on their way to Rust as JSON, and settings on their way back."""

import datetime
import enum
import json
import math
import numbers
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from ._columnar import is_columnar, without_null_fields
from ._errors import problem

_MAX_DEPTH = 64
_CONVERT = "convert it to text, a number, a list or a dict"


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
            values[str(key)] = _plain(value, nan="nan")
        except TypeError as error:
            raise problem(key, f"holds {error}", _CONVERT) from None
    return _dump(values)


def encode_rows(name: str, data: Iterable[Mapping[str, Any]]) -> str:
    """A pandas frame, or any iterable of mappings, as a JSON array."""
    rows: Any = data
    if hasattr(rows, "iterrows"):
        rows = rows.to_dict("records")
    if isinstance(rows, str | bytes | Mapping) or not _is_iterable(rows):
        raise problem(
            name,
            f"this is a {type(rows).__name__}, not a collection of rows",
            "give a list of dicts, a pandas frame or one split of a dataset; "
            "files go in data.train_files and data.val_files",
        )
    encoded = (encode_row(f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
    return f"[{','.join(map(without_null_fields, encoded) if is_columnar(data) else encoded)}]"


def encode_row(location: str, row: object) -> str:
    if not isinstance(row, Mapping):
        cause = f"this is a {type(row).__name__}, not a mapping"
        raise problem(location, cause, "make each row a dict of its columns")
    columns = {}
    for column, value in row.items():
        try:
            columns[str(column)] = _plain(value, nan=None)  # NaN is pandas' missing value.
        except TypeError as error:
            cause = f"column `{column}` holds {error}"
            raise problem(location, cause, f"{_CONVERT}, or drop the column") from None
    return _dump(columns)


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _dump(value: object) -> str:
    """A lone surrogate, which Rust cannot hold, becomes a question mark."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()


def _plain(value: Any, nan: str | None, depth: int = 0) -> Any:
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
        return {str(key): _plain(item, nan, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(item, nan, depth + 1) for item in value]
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars.
        return _plain(value.tolist(), nan, depth + 1)
    if isinstance(value, enum.Enum):
        return _plain(value.value, nan, depth + 1)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"a value of type {type(value).__name__}")


def _is_missing_in_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)
