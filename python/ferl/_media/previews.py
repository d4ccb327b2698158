"""Small pictures of items, for reports."""

import io
from collections.abc import Sequence

from PIL import Image

SIDE = 512
_FRAMES = 4


def preview(frames: Sequence[Image.Image]) -> bytes:
    """An image, or some frames of a video side by side: PNG if it is drawn, and JPEG if a photo."""
    count = min(len(frames), _FRAMES)
    shown = [frames[place * (len(frames) - 1) // max(count - 1, 1)] for place in range(count)]
    width, height = shown[0].size
    scale = min(1, SIDE / (width * count), SIDE / height)
    width, height = max(int(width * scale), 1), max(int(height * scale), 1)
    strip = Image.new("RGB", (width * count, height))
    for place, frame in enumerate(shown):
        small = frame.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
        strip.paste(small, (place * width, 0))
    file = io.BytesIO()
    if strip.getcolors(1024):
        strip.save(file, "PNG", compress_level=3)
    else:
        strip.save(file, "JPEG", quality=85)
    return file.getvalue()
