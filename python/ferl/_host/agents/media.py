"""What a plug-in shows the model, on its way to the driver.

A message's `content` is a string or, if it has images, a list of transformers' parts. On its
way to the driver, a part holds its file as a `data:` URI. In the driver's messages it has a digest.
"""

import reprlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._errors import FerlError
from .clock import InvalidError, call_user

Part = dict[str, Any]
Content = str | list[Part]

_REMEDIES = {"video": "give its frames as images", "audio": "give a transcript as text"}
# The modality of each type of part, in transformers' and in OpenAI's form.
_MODALITIES = {
    kind: modality
    for modality in ("text", "image", "video", "audio")
    for kind in (modality, f"{modality}_url", f"input_{modality}")
}


class Picture(NamedTuple):
    """A value that its plug-in has called an image: also a file's bytes, a path or a URI."""

    value: Any


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image, or a NumPy array of bytes as [height, width, channels]."""
    if isinstance(value, _class_if_imported("numpy", "ndarray")):
        return bool(value.dtype == "uint8" and value.shape[2:] in [(3,), (4,)])
    return isinstance(value, (Picture, _class_if_imported("PIL.Image", "Image")))


def _class_if_imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def modality_of(part: Any) -> str | None:
    """`None` unless it is a part, which has its value under the name of its type."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    return _MODALITIES.get(kind) if isinstance(kind, str) and kind in part else None


def has_media_parts(value: Any) -> bool:
    """Whether it is a list of parts that are not all text."""
    kinds = set(map(modality_of, value)) if isinstance(value, list) else set()
    return None not in kinds and bool(kinds - {"text"})


def has_picture(value: Any) -> bool:
    """At any depth."""
    if is_picture(value):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return isinstance(value, dict | list | tuple) and any(map(has_picture, inner))


def is_content(value: object) -> bool:
    """Whether it is text, a picture, a part, or a list of these."""
    pieces = value if isinstance(value, list) else [value]
    return all(isinstance(it, str) or is_picture(it) or modality_of(it) for it in pieces)


def refusal(modality: str) -> InvalidError:
    """For a video or audio."""
    return InvalidError(f"ferl takes no {modality} from a plug-in; {_REMEDIES[modality]}")


async def content_of(value: Any) -> Content:
    """The driver's form of what `is_content` accepts. A thread encodes the images."""
    if not is_content(value):
        raise InvalidError(f"{reprlib.repr(value)} is not text, an image, or a list of these")
    parts = [_as_part(piece) for piece in (value if isinstance(value, list) else [value])]
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    encoded: list[Part] = await call_user(lambda: [with_file(part) for part in parts])
    return encoded


def _as_part(piece: Any) -> Part:
    match modality_of(piece):
        case None if isinstance(piece, str):
            return {"type": "text", "text": piece}
        case None:
            return {"type": "image", "image": piece.value if isinstance(piece, Picture) else piece}
        case "text":
            return {"type": "text", "text": str(piece[piece["type"]])}
        case "image":
            return image_part(piece)
        case other:
            raise refusal(other)


def image_part(part: Mapping[str, Any]) -> Part:
    """An image's part in transformers' form. It keeps its options, such as `max_pixels`."""
    options = dict(part)
    image = options.pop(options.pop("type"))
    if isinstance(image, Mapping) and "url" in image:
        image = image["url"]
    return {"type": "image", "image": image, **options}


def with_file(part: Part) -> Part:
    if part["type"] == "text":
        return part
    from ..._media.images import to_uri  # Only runs with images need Pillow.

    try:
        return part | {"image": to_uri(part["image"])}
    except FerlError as error:
        _, cause, remedy = error.problems[0]
        raise InvalidError(f"the image is unusable: {cause}; {remedy}") from None
