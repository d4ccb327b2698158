"""The manual's table of families is complete, and a sample of its rows comes out the same again."""

import pytest

from support import sweep
from support.sweep import table

QUICK = ["bloom", "gemma2", "lfm2"]
SLOW = [
    "bart",
    "cohere",
    "mvp",
    "minimax",
    "mixtral",
    "phi3",
    "qwen2",
    "roberta",
    "xlm",
]


def test_the_table_has_every_family_and_none_is_wrong():
    rows = table.read()
    assert rows.keys() == set(sweep.MODEL_TYPES)
    assert table.page(rows) == table.PAGE.read_text(), "run make sweep"
    refused = [row for row in rows.values() if row.result not in sweep.MATCHING]
    assert all(row.result == sweep.REFUSED and row.note for row in refused)
    assert len(rows) - len(refused) >= 50


@pytest.mark.parametrize(
    "model_type", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_a_row_comes_out_the_same(model_type):
    assert sweep.try_family(model_type) == table.read()[model_type]
