"""Draws a board of tiles."""

from typing import Any, NamedTuple

TILE_PIXELS = 32


class Shape(NamedTuple):
    kind: str
    """A method of Pillow's `ImageDraw`: `rectangle` or `ellipse`."""
    colour: str
    margin: int = 0


class Tile(NamedTuple):
    meaning: str
    look: str
    """How the system prompt refers to it, if the model sees pictures."""
    shapes: list[Shape]
    """From the bottom up."""


PLAYER = Shape("ellipse", "#1d4fd8", 6)


def draw(board: list[list[Tile]]) -> Any:
    from PIL import Image, ImageDraw  # Boards as text need no Pillow.

    size = (TILE_PIXELS * len(board[0]), TILE_PIXELS * len(board))
    picture = Image.new("RGB", size, "#9ca3af")
    canvas = ImageDraw.Draw(picture)
    for row, tiles in enumerate(board):
        for column, tile in enumerate(tiles):
            left, top = column * TILE_PIXELS, row * TILE_PIXELS
            for kind, colour, margin in tile.shapes:
                # A pixel of the background stays at each edge, as the lines of the grid.
                near, far = 1 + margin, TILE_PIXELS - 2 - margin
                getattr(canvas, kind)((left + near, top + near, left + far, top + far), colour)
    return picture
