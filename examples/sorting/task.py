"""Sorting shapes into bins by their colour, under a rule that only the rewards tell.

The question never changes, so only the picture gives the answer. Run as a script, this file writes
the data. As a reward file, it scores the answers.
"""

import argparse
import json
import random
import re
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "<image>Which bin is for this colour: A, B, C or D? Answer with the letter."
SIDE = 256
BINS = {"A": (40, 160, 60), "B": (220, 40, 40), "C": (240, 210, 40), "D": (40, 80, 220)}


def compute_score(solution_str: str, ground_truth: str, **_) -> float:
    """The first bin that is named counts, in any wording."""
    named = re.search(r"\b[A-D]\b", solution_str)
    return float(named is not None and named[0] == ground_truth)


def draw(colour: tuple[int, ...], rng: random.Random) -> Image.Image:
    """A polygon of any size, place and angle, in a shade of `colour`."""
    picture, radius = Image.new("RGB", (SIDE, SIDE), "white"), rng.randint(50, 110)
    x, y = (rng.randint(radius, SIDE - radius) for _ in "xy")
    shade = tuple(level + rng.randint(-15, 15) for level in colour)
    sides, angle = rng.choice([3, 4, 5, 6, 40]), rng.randrange(360)
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), sides, angle, fill=shade)
    return picture


def make_rows(folder: Path, name: str, count: int, is_blank: bool) -> list[dict]:
    """Each bin is the answer equally often. `name` seeds the pictures, and names their files."""
    rng, rows = random.Random(name), []
    for index in range(count):
        letter, file = list(BINS)[index % len(BINS)], f"pictures/{name}-{index}.png"
        picture = Image.new("RGB", (SIDE, SIDE), "white") if is_blank else draw(BINS[letter], rng)
        picture.save(folder / file)
        rows.append(
            {
                "prompt": [{"role": "user", "content": QUESTION}],
                "images": [file],
                "data_source": name,
                "reward_model": {"ground_truth": letter},
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blank", action="store_true", help="leave every picture white")
    args = parser.parse_args()
    (args.folder / "pictures").mkdir(parents=True, exist_ok=True)
    for name, count in [("train", 16), ("test", 100)]:
        rows = make_rows(args.folder, name, count, args.blank)
        (args.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
