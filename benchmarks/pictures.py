"""A Parquet file of prompts with pictures, in verl's layout."""

import io
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SIDE = 128
# What `datasets` writes for images.
ROW_GROUP = 100


def picture(seed: int) -> Image.Image:
    """Noise, so that no two are alike and each takes 49 kB in any file."""
    return Image.frombytes("RGB", (SIDE, SIDE), random.Random(seed).randbytes(3 * SIDE * SIDE))


def write(path: Path, prompts: list[str], rows: int) -> None:
    def row(index: int) -> dict:
        file = io.BytesIO()
        picture(index).save(file, "PNG", compress_level=0)
        return {
            "prompt": [{"role": "user", "content": f"<image>{prompts[index % len(prompts)]}"}],
            "images": [{"bytes": file.getvalue(), "path": f"{index}.png"}],
            "data_source": "bench",
        }

    with pq.ParquetWriter(path, pa.Table.from_pylist([row(0)]).schema) as writer:
        for start in range(0, rows, ROW_GROUP):
            indices = range(start, min(start + ROW_GROUP, rows))
            writer.write_table(pa.Table.from_pylist([row(index) for index in indices]))


def first_rows(path: Path, count: int) -> list[dict]:
    """In TRL's layout, which puts the picture before the text itself."""
    return [
        {
            "prompt": [
                message | {"content": message["content"].removeprefix("<image>")}
                for message in row["prompt"]
            ],
            "image": Image.open(io.BytesIO(row["images"][0]["bytes"])),
        }
        for row in next(pq.ParquetFile(path).iter_batches(count)).to_pylist()
    ]
