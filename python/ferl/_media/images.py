"""Image files, read as a viewer shows them."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from .._errors import FerlError, describe, problem

# Pillow reads many more, and hands some, such as EPS, to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# Of one image or frame. It is below the size at which Pillow begins to warn.
MAX_PIXELS = 80_000_000

# What makes an image upright, by its EXIF orientation. From 5 on, the sides swap.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(file: bytes) -> Image.Image:
    """The first frame: upright, in sRGB, and laid on white."""
    with _decoding():
        return _as_shown(_header(file))


def image_size(file: bytes) -> tuple[int, int]:
    """The width and height that `open_image` gives, without decoding."""
    with _decoding():
        image = _header(file)
        return (image.height, image.width) if _orientation(image) >= 5 else image.size


def to_uri(image: object) -> str:
    """An image as a lossless `data:` URI. A string is a path or a URI, and stays as it is."""
    if isinstance(image, str):
        return image
    with _decoding():
        return "data:;base64," + base64.b64encode(_file_of(image)).decode()


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large(f"{width} x {height} pixels")


def _file_of(image: object) -> bytes | bytearray | memoryview:
    if isinstance(image, bytes | bytearray | memoryview):
        return image
    if isinstance(image, io.BytesIO):
        return image.getvalue()
    if isinstance(image, os.PathLike):
        return Path(image).read_bytes()
    if isinstance(image, np.ndarray):
        image = _from_array(image)
    if not isinstance(image, Image.Image):
        remedy = "give a PIL image, a NumPy array, a file's bytes or a path"
        raise problem("image", f"is of type {type(image).__name__}", remedy)
    check_size(*image.size)
    file = io.BytesIO()
    _as_shown(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in [(), (3,), (4,)]:
        cause = f"is an array of {pixels.dtype} with shape {pixels.shape}"
        raise problem("image", cause, "give uint8, as [height, width] or [height, width, 3 or 4]")
    return Image.fromarray(pixels)


def _header(file: bytes) -> Image.Image:
    Image.init()
    image = Image.open(io.BytesIO(file), formats=[name for name in FORMATS if name in Image.OPEN])
    check_size(*image.size)
    return image


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF by itself.
    if image.format == "TIFF":
        return 1
    try:
        # PNG's own method decodes the file to find EXIF after the pixels, which browsers ignore.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # A viewer shows a photo whose EXIF is damaged.
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _as_shown(image: Image.Image) -> Image.Image:
    turn = _TURNS.get(_orientation(image))
    profile = image.info.get("icc_profile")
    image = _eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert("LA" if is_grey else "RGBA")
        alpha, image = image.getchannel("A"), image.convert("L" if is_grey else "RGB")
    shown = _in_srgb(image, profile)
    if alpha is not None:
        shown = Image.composite(shown, Image.new("RGB", shown.size, "white"), alpha)
    shown = shown if turn is None else shown.transpose(turn)
    # Or the next reader would apply the orientation and the profile again.
    shown.info = {}
    return shown


def _eight_bits(image: Image.Image) -> Image.Image:
    """Deep grey, which `convert` would clip to white: 16 bits, or floats from 0 to 1."""
    if image.mode[0] not in "IF":
        return image
    levels = np.nan_to_num(np.asarray(image, np.float32))
    white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
    grey = np.rint(levels.clip(0, white) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Always a new image. A profile that is damaged, or of another colour space, is passed over."""
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile else None
        if source and "sRGB" not in ImageCms.getProfileDescription(source):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(source, srgb, image.mode, "RGB").apply(image)
    except (OSError, ImageCms.PyCMSError):
        pass
    return image.convert("RGB")


@contextmanager
def _decoding() -> Iterator[None]:
    """Pillow's decoders raise exceptions of many kinds for a damaged file."""
    try:
        yield
    except FerlError:
        raise
    except UnidentifiedImageError:
        remedy = f"save it in one of these: {', '.join(FORMATS)}"
        raise problem("image", "is not an image in a format that ferl reads", remedy) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large("too many pixels") from None
    except Exception as error:
        raise problem("image", f"cannot be decoded ({describe(error)})", "replace it") from error


def _too_large(size: str) -> FerlError:
    return problem("image", f"has {size}, and the limit is {MAX_PIXELS:,}", "scale it down")
