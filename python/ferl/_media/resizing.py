"""The first resize, by an item's own bounds. The processor's follows.

Qwen's models were trained with qwen-vl-utils, which resizes every item so, to whole tokens. For
other models, an item without bounds stays as it is.
"""

import math
from collections.abc import Mapping
from typing import Any

from PIL import Image

from .._errors import problem
from .images import check_size

Options = Mapping[str, Any]
Size = tuple[int, int]
"""Width and height."""

MAX_ASPECT_RATIO = 200
_QWEN = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
# qwen-vl-utils' default bounds in tokens: of an image, of a pair of frames, and of a whole video.
_IMAGE_TOKENS = (4, 16384)
_FRAME_TOKENS = (128, 768)
_VIDEO_TOKENS = 0.9 * 128_000


def is_qwen(processor: Any) -> bool:
    return type(processor).__name__ in _QWEN


def token_side(processor: Any) -> int:
    """The pixels along one side of a token, if the processor cuts images into whole tokens."""
    images = processor.image_processor
    return int(images.patch_size * images.merge_size) if is_qwen(processor) else 1


def fit_image(image: Image.Image, options: Options, processor: Any) -> Image.Image:
    return resized(image, image_target(image.size, options, processor))


def resized(image: Image.Image, size: Size) -> Image.Image:
    return image if image.size == size else image.resize(size, Image.Resampling.BICUBIC)


def image_target(size: Size, options: Options, processor: Any) -> Size:
    side = token_side(processor)
    if side == 1 or options.get("resize_once"):
        return _target(size, options, 1, 0, math.inf)
    least, most = (tokens * side**2 for tokens in _IMAGE_TOKENS)
    return _target(size, options, side, least, most)


def frame_target(size: Size, frames: int, options: Options, processor: Any) -> Size:
    side = token_side(processor)
    if side == 1:
        share = options.get("total_pixels", math.inf) / frames
        least, most = 0, min(share, options.get("max_pixels", math.inf))
    else:
        least = options.get("min_pixels", _FRAME_TOKENS[0] * side**2)
        share = options.get("total_pixels", _VIDEO_TOKENS * side**2) / frames * 2
        most = max(min(_FRAME_TOKENS[1] * side**2, share), int(1.05 * least))
        most = min(most, options.get("max_pixels", most))
    return _target(size, {**options, "max_pixels": most}, side, least, most)


def smart_resize(size: Size, side: int, least: float, most: float) -> Size:
    """The nearest multiples of `side`, scaled if their area is not from `least` to `most`."""
    area = size[0] * size[1]
    tokens = [round(length / side) for length in size]
    if math.prod(tokens) * side**2 > most:
        tokens = [math.floor(length / math.sqrt(area / most) / side) for length in size]
    elif math.prod(tokens) * side**2 < least:
        tokens = [math.ceil(length * math.sqrt(least / area) / side) for length in size]
    return max(tokens[0], 1) * side, max(tokens[1], 1) * side


def _target(size: Size, options: Options, side: int, least: float, most: float) -> Size:
    """`least` and `most` are the default bounds, which give way to the item's own."""
    if "resized_width" in options:
        size, least, most = (options["resized_width"], options["resized_height"]), 0, math.inf
    else:
        most = options.get("max_pixels", max(most, options.get("min_pixels", 0)))
        least = min(options.get("min_pixels", least), most)
    if max(size) > MAX_ASPECT_RATIO * min(size):
        cause = f"is {size[0]} x {size[1]} pixels, and its sides may differ {MAX_ASPECT_RATIO}-fold"
        raise problem("image", cause, "crop or pad it")
    # Here a side that rounds to no token counts as one, which it does not in the processor.
    rounded = [max(round(length / side), 1) * side for length in size]
    is_within = least <= math.prod(rounded) <= most
    target = (rounded[0], rounded[1]) if is_within else smart_resize(size, side, least, most)
    check_size(*target)
    return target
