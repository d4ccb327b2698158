"""What the model is shown for the result of an MCP tool."""

import base64
import functools
import itertools
import json
import sys
from typing import Any

from .media import Picture

_PICTURES = {
    f"image/{kind}" for kind in ("png", "jpeg", "jpg", "webp", "gif", "bmp", "tiff", "avif")
}


def parts_of(result: Any) -> list[Any]:
    """A result's parts. Structured content is added as text, unless the server sent text."""
    parts = list(result.content)
    if result.structured_content is not None and all(part.type != "text" for part in parts):
        from mcp.types import TextContent

        text = json.dumps(result.structured_content, ensure_ascii=False)
        parts.append(TextContent(type="text", text=text))
    return parts


def text_of(parts: list[Any], separator: str = "\n") -> str:
    return separator.join(map(_text, parts))


def texts_and_images(parts: list[Any]) -> list[str | Picture]:
    """For a model that reads images. Texts that follow one another get a line each."""
    pieces: list[str | Picture] = []
    for are_images, run in itertools.groupby(parts, is_image):
        if are_images:
            pieces += [Picture(image_of(part)) for part in run]
        else:
            pieces.append(text_of(list(run)))
    return pieces


def is_image(part: Any) -> bool:
    """Whether it is an image, or a resource that holds one, in a format that ferl reads."""
    file = getattr(part, "resource", part)
    is_file = part.type == "image" or hasattr(file, "blob")
    return is_file and (file.mime_type or "").lower() in _PICTURES


def image_of(part: Any) -> bytes:
    return base64.b64decode(part.data if part.type == "image" else part.resource.blob)


def _text(part: Any) -> str:
    match part.type:
        case "text":
            return str(part.text)
        case "resource_link":
            link = f"[{part.name}]({part.uri})"
            return f"{link}: {part.description}" if part.description else link
        case "resource":
            return _resource_text(part.resource)
    return _mark(part.type)


@functools.cache
def _mark(kind: str) -> str:
    """What stands for an image or audio that the model cannot read. The user is told once."""
    cause = f"an MCP tool returned {kind} content, which the model cannot read"
    print(f"warning: {cause}; it is shown `[{kind}]`", file=sys.stderr)
    return f"[{kind}]"


def _resource_text(resource: Any) -> str:
    if hasattr(resource, "text"):
        return str(resource.text)
    media_type = (resource.mime_type or "").partition(";")[0]
    if media_type.startswith("text/") or media_type.endswith(("json", "xml")):
        return base64.b64decode(resource.blob).decode(errors="replace")
    return f"[binary resource]({resource.uri})"
