"""Rows from a columnar table, in which every struct has the fields of its whole column."""

import json
from typing import Any

_LIBRARIES = {"datasets", "pandas", "polars", "pyarrow"}
# They go to rewards and tools, which may read any field of the column's type.
_PLUGINS_COLUMNS = ("extra_info", "reward_model")


def is_columnar(table: object) -> bool:
    return any(kind.__module__.partition(".")[0] in _LIBRARIES for kind in type(table).__mro__)


def without_null_fields(row: str) -> str:
    """Drops the nulls inside an encoded row's mappings, as the Parquet reader does."""
    if "null" not in row:
        return row
    columns = {
        name: value if name in _PLUGINS_COLUMNS else _without_nulls(value)
        for name, value in json.loads(row).items()
    }
    return json.dumps(columns, ensure_ascii=False)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
