"""The part of docs/families.md that the sweep writes."""

import re
from collections import Counter
from pathlib import Path

import transformers

from .outcome import NATIVE, REFUSED, TRANSFORMERS, Outcome

PAGE = Path(__file__).parents[3] / "docs" / "families.md"
HEADING = "## The table\n"


def read() -> dict[str, Outcome]:
    table = PAGE.read_text().partition(HEADING)[2]
    rows = re.findall(r"^\| `([^`]+)` \| ([a-z]+) \| (.*?) ?\|$", table, re.MULTILINE)
    return {name: Outcome(result, note.replace(r"\|", "|")) for name, result, note in rows}


def page(rows: dict[str, Outcome]) -> str:
    counts = Counter(row.result for row in rows.values())
    lines = [
        f"Of the {len(rows)} causal language models in transformers {transformers.__version__}, "
        f"{counts[NATIVE] + counts[TRANSFORMERS]} match: {counts[NATIVE]} natively and "
        f"{counts[TRANSFORMERS]} through transformers. {counts[REFUSED]} are refused. "
        "A model type and that of its text part are counted apart.",
        "",
        "| `model_type` | Result | Note |",
        "|---|---|---|",
    ]
    for name, (result, note) in sorted(rows.items()):
        lines.append(
            " ".join(["|", f"`{name}` | {result} |", *note.replace("|", r"\|").split(), "|"])
        )
    return PAGE.read_text().partition(HEADING)[0] + HEADING + "\n" + "\n".join(lines) + "\n"


def write(rows: dict[str, Outcome]) -> None:
    PAGE.write_text(page(rows))
