"""Rows from a columnar table, in which every struct has the fields of its whole column."""

import json
from typing import Any

_LIBRARIES = {"datasets", "pandas", "polars", "pyarrow"}


def is_columnar(table: object) -> bool:
    return any(kind.__module__.partition(".")[0] in _LIBRARIES for kind in type(table).__mro__)


def without_null_fields(row: str) -> str:
    """Drops the nulls in a row's messages, calls and schemas, as the Parquet reader does."""
    if "null" not in row:
        return row
    columns = {name: _without_nulls(value, False) for name, value in json.loads(row).items()}
    return json.dumps(columns, ensure_ascii=False)


def _without_nulls(value: Any, is_in_chat: bool) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item, is_in_chat) for item in value]
    if not isinstance(value, dict):
        return value
    is_message = "role" in value and ("content" in value or "tool_calls" in value)
    is_function = "name" in value and ("arguments" in value or "parameters" in value)
    is_in_chat = is_in_chat or is_message or is_function
    kept = (field for field in value.items() if field[1] is not None or not is_in_chat)
    return {name: _without_nulls(item, is_in_chat) for name, item in kept}
