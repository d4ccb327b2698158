"""Mappings that differ from row to row, which Parquet and Arrow give the fields of all the rows."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from ferl._custom_dataset import CustomDataset
from ferl._native import read_rows
from ferl._rows import hand_over
from support.data import write_rows


def make_row(tool: str, arguments: dict, **more) -> dict:
    properties = {name: {"type": "string"} for name in arguments}
    call = {"function": {"name": tool, "arguments": arguments}}
    return {
        "prompt": "Go.",
        "messages": [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "tool_calls": [call]},
        ],
        "tools": [{"function": {"name": tool, "parameters": {"properties": properties}}}],
        "notes": {"n": [1, None], "name": None if arguments else tool},
        # A reward may read `extra_info["tolerance"]` of any row, so there a null stays.
        "extra_info": {"tolerance": None} | more,
    }


ROWS = [
    make_row("weather", {"city": "Graz"}, tolerance=0.5),
    make_row("toss", {"side": "heads"}),
    make_row("now", {}),
]


def as_text(rows) -> list[str]:
    """With the order of the keys, which a template prints."""
    return [
        json.dumps([row["messages"], row["tools"], row["notes"], row["extra_info"]]) for row in rows
    ]


@pytest.fixture
def parquet(tmp_path) -> str:
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    return str(tmp_path / "rows.parquet")


def test_parquet_structs_are_read_as_they_were_written(parquet):
    assert as_text(json.loads(read_rows([parquet]))) == as_text(ROWS)


def test_a_dataset_in_memory_gains_no_nulls_and_a_list_keeps_its_own():
    datasets = pytest.importorskip("datasets")
    assert json.loads(hand_over("rows", datasets.Dataset.from_list(ROWS))) == ROWS
    explicit = [{"call": {"name": "f", "arguments": {"limit": None}}}]
    assert json.loads(hand_over("rows", explicit)) == explicit


def test_a_custom_dataset_gains_no_nulls(tmp_path):
    (tmp_path / "sparse.py").write_text("from verl.utils.dataset import RLHFDataset as Mine")
    file = str(write_rows(tmp_path / "rows.jsonl", ROWS))
    dataset = CustomDataset(str(tmp_path / "sparse.py"), "Mine", [file], "unused", {})
    rows = [json.loads(dataset.row(index, "here")) for index in range(dataset.length)]
    assert [{name: row[name] for name in ROWS[0]} for row in rows] == ROWS
