"""The images and videos that an episode has shown the model, as plug-ins are given them."""

import base64
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from .clock import call_user
from .media import Part

Messages = list[dict[str, Any]]
Row = dict[str, Any]

# How a row's bytes and its PIL images begin, once they are JSON.
_BYTES, _PIL_IMAGE = "data:;base64,", "data:image/x-pil;base64,"


@dataclass
class _File:
    """An item that the episodes of a process share. It is decoded at its first use, on a thread."""

    source: Part
    """Its files as `data:` URIs under the name of its modality, and its options."""
    size: list[int]
    """The width and height after the first resize."""

    @property
    def modality(self) -> str:
        return "image" if "image" in self.source else "video"

    @cached_property
    def original(self) -> Any:
        """A PIL image. A video is a list of those, or the bytes of its file."""
        files = self.source[self.modality]
        if isinstance(files, list):
            return [open_uri(frame) for frame in files]
        return open_uri(files) if self.modality == "image" else _bytes(files)

    @cached_property
    def fitted(self) -> Any:
        """An image after the first resize, as verl has it in `image_data`."""
        from ..._media.resizing import resized

        return resized(self.original, (self.size[0], self.size[1]))


_FILES: WeakValueDictionary[str, _File] = WeakValueDictionary()


class Item:
    """One episode's copy of a `_File`, which its plug-ins may draw on."""

    def __init__(self, file: _File) -> None:
        self._file, self.source, self.modality = file, file.source, file.modality

    @cached_property
    def original(self) -> Any:
        return copy.deepcopy(self._file.original)

    @cached_property
    def fitted(self) -> Any:
        return self._file.fitted.copy()

    def part(self) -> Part:
        options = {name: value for name, value in self.source.items() if name != "resize_once"}
        return {"type": self.modality, **options, self.modality: self.original}

    def openai_part(self) -> Part:
        kind = f"{self.modality}_url"
        return {"type": kind, kind: {"url": self.source[self.modality]}}


class Shown:
    """`image_key` names the row's column of images. It is `None` if the model reads only text."""

    def __init__(self, image_key: str | None) -> None:
        self._image_key = image_key
        self.items: dict[str, Item] = {}
        """By their digests."""

    def add(self, files: dict[str, Any]) -> None:
        for digest, file in files.items():
            self.items.setdefault(digest, Item(_FILES.setdefault(digest, _File(**file))))

    async def in_messages(self, messages: Messages) -> Messages:
        """The messages, with a PIL image in the place of each digest."""
        seen: Messages = await self._decoding(self._replaced, messages, Item.part)
        return seen

    async def for_tools(self, messages: Messages) -> tuple[Any, Any]:
        """verl's `image_data` and `video_data`."""

        def gather() -> tuple[Any, Any]:
            images = [item.fitted for item in self._in(messages, "image")]
            return images or None, [item.original for item in self._in(messages, "video")] or None

        data: tuple[Any, Any] = await self._decoding(gather)
        return data

    async def in_cell(self, value: Any) -> Any:
        """A part of the row, with the bytes and the PIL images that its dataset gave it."""
        return await call_user(_revived, value) if self._image_key and _has_file(value) else value

    async def in_row(self, row: Row) -> Row:
        """The row with PIL images, also in its column of images and in `multi_modal_data`."""

        def complete(row: Row) -> Row:
            images = list(self._in(row.get("raw_prompt") or [], "image"))
            row = self._with_images(row, Item.part, lambda item: item.original)
            older = {"multi_modal_data": {"image": [item.fitted for item in images]}}
            return row | older if images else row

        completed: Row = await self._decoding(complete, await self.in_cell(row))
        return completed

    def in_row_for_openai(self, row: Row) -> Row:
        """The row with `data:` URIs, so that its messages can be sent as they are."""
        return self._with_images(row, Item.openai_part, lambda item: item.source["image"])

    async def _decoding(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return await call_user(work, *arguments) if self.items else work(*arguments)

    def _with_images(
        self, row: Row, as_part: Callable[[Item], Part], as_cell: Callable[[Item], Any]
    ) -> Row:
        prompt = row.get("raw_prompt") or []
        if not self._image_key or not any(map(self._find, parts_in(prompt))):
            return row
        columns = {it: self._replaced(prompt, as_part) for it in row if row[it] == prompt}
        return row | columns | {self._image_key: [*map(as_cell, self._in(prompt, "image"))]}

    def _replaced(self, messages: Messages, as_part: Callable[[Item], Part]) -> Messages:
        def replace(part: Part) -> Part:
            return as_part(item) if (item := self._find(part)) else part

        return [
            message | {"content": [replace(part) for part in message["content"]]}
            if isinstance(message.get("content"), list)
            else message
            for message in messages
        ]

    def _in(self, messages: Messages, modality: str) -> Iterator[Item]:
        items = map(self._find, parts_in(messages))
        return (item for item in items if item and item.modality == modality)

    def _find(self, part: Part) -> Item | None:
        return self.items.get(part.get("image") or part.get("video") or "")


def parts_in(messages: Messages) -> Iterator[Part]:
    contents = (message.get("content") for message in messages)
    return (part for content in contents if isinstance(content, list) for part in content)


def _has_file(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_file, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.startswith((_BYTES, _PIL_IMAGE))


def _revived(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _revived(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_revived(item) for item in value]
    if not _has_file(value):
        return value
    return open_uri(value) if value.startswith(_PIL_IMAGE) else _bytes(value)


def open_uri(uri: str) -> Any:
    """The PIL image in a `data:` URI."""
    from ..._media.images import open_image  # Only runs with images need Pillow.

    return open_image(_bytes(uri))


def _bytes(uri: str) -> bytes:
    return base64.b64decode(uri.partition(",")[2])
