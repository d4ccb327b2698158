"""Turns a simulator's frame into an observation's image."""

from typing import Any

from PIL import Image


def convert_numpy_to_PIL(numpy_array: Any) -> Image.Image:
    return Image.fromarray(numpy_array)
