"""Rewrites this folder: the same rows from each writer of Parquet, in each of its compressions.

pip install pandas polars duckdb datasets fastparquet
"""

import json
from importlib import import_module
from pathlib import Path

datasets, duckdb, pandas, polars = map(import_module, ["datasets", "duckdb", "pandas", "polars"])

HERE = Path(__file__).parent
CODECS = ["snappy", "gzip", "brotli", "lz4", "zstd"]
ROWS = [json.loads(line) for line in (HERE / "rows.jsonl").read_text().splitlines()]
MIXED = [{"answer": answer} for answer in [18, "18", 0.5, ["a", 1]]]

frame = pandas.DataFrame(ROWS).astype({"data_source": "category"})
enum = polars.col("data_source").cast(polars.Categorical)
for codec in [None, *CODECS]:
    name = codec or "uncompressed"
    frame.to_parquet(HERE / f"pandas-{name}.parquet", compression=codec)
    polars.DataFrame(ROWS).with_columns(enum).write_parquet(
        HERE / f"polars-{name}.parquet", compression=name
    )
    duckdb.read_json(str(HERE / "rows.jsonl")).write_parquet(
        str(HERE / f"duckdb-{name}.parquet"), compression=name
    )
# This one offers no choice.
datasets.Dataset.from_list(ROWS).to_parquet(HERE / "datasets.parquet")
pandas.DataFrame(ROWS).to_parquet(HERE / "fastparquet.parquet", engine="fastparquet")

features = datasets.Features({"answer": datasets.Json()})
texts = [{"answer": json.dumps(row["answer"])} for row in MIXED]
datasets.Dataset.from_list(texts, features=features).to_parquet(HERE / "mixed.parquet")
duckdb.sql(
    """SELECT {'n': 1, 'truth': '"7"'::JSON, 'text': '"7"'} AS struct, ['[1]'::JSON] AS list,
    MAP {'k': 'true'::JSON} AS map, '01234567-89ab-cdef-0123-456789abcdef'::UUID AS id"""
).write_parquet(str(HERE / "logical.parquet"))
