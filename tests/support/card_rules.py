"""The pictures and rewards of `cards`, which only a plug-in host can import."""

import zlib

from PIL import Image

FINAL_REWARD = 0.25


def card(seed: int, turn: int) -> Image.Image:
    picture = Image.new("RGB", (64, 64), (seed * 70 % 256, turn * 90, 128))
    picture.paste((255, 255, 0), (8 * turn, 0, 8 * turn + 24, 40))
    return picture


def reward(text: str, turn: int) -> float:
    return turn + zlib.crc32(text.encode()) % 8 / 8


def turns_to_win(seed: int) -> int:
    return 2 if seed % 2 else 9
