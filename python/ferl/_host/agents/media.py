"""Images and videos between plug-ins, which deal in PIL images, and the driver, which takes files.

A message's `content` is a string or, if it has media, a list of parts in transformers' form. On its
way to the driver, a part holds its file as a `data:` URI. In the driver's messages it has a digest.
"""

import base64
import reprlib
import sys
from typing import Any, NamedTuple

from ..._errors import FerlError
from .clock import InvalidError, call_user

Part = dict[str, Any]
Content = str | list[Part]


class Item(NamedTuple):
    """A value that its plug-in has declared to be an image or a video."""

    modality: str
    value: Any


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image, or a NumPy array of bytes as [height, width, channels]."""
    if isinstance(value, _class_if_imported("numpy", "ndarray")):
        return bool(value.dtype == "uint8" and value.shape[2:] in [(3,), (4,)])
    return isinstance(value, _class_if_imported("PIL.Image", "Image"))


def _class_if_imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def has_media(value: object) -> bool:
    pieces = value if isinstance(value, list) else [value]
    return any(isinstance(piece, Item) or is_picture(piece) for piece in pieces)


def is_content(value: object) -> bool:
    """Whether it is text, a picture, or a list of these."""
    pieces = value if isinstance(value, list) else [value]
    return all(isinstance(piece, str | Item) or is_picture(piece) for piece in pieces)


async def content_of(value: Any) -> Content:
    """The driver's form of text, a picture, an `Item` or a list of these. A thread encodes them."""
    pieces = value if isinstance(value, list) else [value]
    if not is_content(pieces):
        raise InvalidError(f"{reprlib.repr(value)} is not a list of texts and images")
    if not has_media(pieces):
        return "".join(pieces)
    parts: list[Part] = await call_user(lambda: [part_of(piece) for piece in pieces])
    return parts


def part_of(piece: Any) -> Part:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    from ..._media.images import to_uri  # Only runs with images need Pillow.

    modality, value = piece if isinstance(piece, Item) else ("image", piece)
    are_frames = modality == "video" and isinstance(value, list | tuple)
    try:
        return {"type": modality, modality: [*map(to_uri, value)] if are_frames else to_uri(value)}
    except FerlError as error:
        _, cause, remedy = error.problems[0]
        raise InvalidError(f"the {modality} is unusable: {cause}; {remedy}") from None


class Files:
    """An episode's items, by their digests. Each is decoded once, if a plug-in sees it."""

    def __init__(self) -> None:
        self._encoded: dict[str, Part] = {}
        self.opened: dict[str, Part] = {}

    def add(self, files: dict[str, Part]) -> None:
        self._encoded |= files

    async def in_messages(self, messages: list[Any]) -> list[Any]:
        """The messages, with an image in the place of each digest."""
        await self._open()
        if not self.opened:
            return messages
        return [
            message | {"content": [dict(self._find(part) or part) for part in message["content"]]}
            if isinstance(message.get("content"), list)
            else message
            for message in messages
        ]

    async def in_row(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row, with images in its messages and in its columns of media."""
        await self._open()
        if not self.opened:
            return row
        row = row | {"raw_prompt": await self.in_messages(row["raw_prompt"])}
        for name, cell in row.items():
            if isinstance(cell, list):
                row[name] = [part[part["type"]] if (part := self._find(it)) else it for it in cell]
        return row

    def _find(self, part: Any) -> Part | None:
        digest = part.get("image") or part.get("video") if isinstance(part, dict) else None
        return self.opened.get(digest) if isinstance(digest, str) else None

    async def _open(self) -> None:
        for digest, part in list(self._encoded.items()):
            self.opened.setdefault(digest, await call_user(_opened, part))
            self._encoded.pop(digest, None)


def _opened(part: Part) -> Part:
    """An image becomes a PIL image, and a video a list of those or the bytes of its file."""
    from ..._media.images import open_image

    if "image" in part:
        return {"type": "image", **part, "image": open_image(_bytes(part["image"]))}
    file = part["video"]
    video = [open_image(_bytes(uri)) for uri in file] if isinstance(file, list) else _bytes(file)
    return {"type": "video", **part, "video": video}


def _bytes(uri: str) -> bytes:
    return base64.b64decode(uri.partition(",")[2])


def items_in(messages: list[Any], modality: str) -> list[Any]:
    """The images, or the videos, of messages in their order."""
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part[modality] for part in parts if part.get(modality) is not None]
