from typing import Literal, NamedTuple

Level = Literal["ok", "absent", "warning", "error"]


class Finding(NamedTuple):
    """One line of the report. `absent` is for a part that only some runs need."""

    level: Level
    topic: str
    text: str
    remedy: str = ""


def size(count: int) -> str:
    """Formats bytes in decimal units as everywhere in ferl."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
