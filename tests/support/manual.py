"""The manual's pages, and their fenced blocks."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^ *```(\w*)(.*)\n((?s:.*?))^ *```$", re.M)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    # Where a reader saves it: from a first line such as `# reward.py`, or the fence's `title=`.
    file: str | None

    @property
    def commands(self) -> list[str]:
        return self.text.replace("\\\n", "").splitlines() if self.language == "sh" else []


def blocks(page: str) -> list[Block]:
    source, found = PAGES[page].read_text(), []
    for match in FENCE.finditer(source):
        line, text = source.count("\n", 0, match.start()) + 1, textwrap.dedent(match[3])
        name = re.search(r'title="(.+)"', match[2]) or re.match(r"# ([\w/]+\.\w+)\n", text)
        found.append(Block(f"{PAGES[page].name}:{line}", match[1], text, name and name[1]))
    return found


def prose(path: Path) -> str:
    return FENCE.sub("", path.read_text())


def table_rows(page: str) -> list[list[str]]:
    """The cells of each row of the page's tables, without their headings."""
    bodies = re.findall(r"^\|[-| ]+\|\n((?:\|.*\n)+)", prose(PAGES[page]), re.M)
    return [row.strip("| ").split(" | ") for body in bodies for row in body.splitlines()]
