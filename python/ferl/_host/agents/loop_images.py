"""A custom loop's PIL images: their placeholders in its text, and their way to the driver."""

import functools
import hashlib
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from .clock import InvalidError
from .media import Part, image_part, modality_of, refusal, with_file
from .shown import Item, Messages, open_uri, parts_in


class LoopImages:
    """The driver is sent each image once. The methods take long, so threads call them."""

    def __init__(self, of_row: Mapping[str, Item]) -> None:
        images = {digest: item for digest, item in of_row.items() if item.modality == "image"}
        # Of the images that the driver has, by their pixels.
        self._digests = {_pixels(item.fitted): digest for digest, item in images.items()}
        # The row's images after their first resize, by their pixels before it.
        self._fitted = {_pixels(item.original): item.fitted.copy() for item in images.values()}

    def describe(self, images: Any) -> tuple[list[Part], list[Hashable]]:
        """Each image as a digest or a file, and the keys for `remember`."""
        images = images if isinstance(images, list | tuple) else [images]
        keys = [_pixels(image) for image in images]
        parts = [
            {"digest": self._digests[key]}
            if key in self._digests
            else with_file({"type": "image", "image": image})
            for key, image in zip(keys, images, strict=True)
        ]
        return parts, keys

    def remember(self, keys: list[Hashable], digests: list[str]) -> None:
        self._digests.update(pair for pair in zip(keys, digests, strict=True) if pair[0])

    def in_messages(self, messages: Messages, processor: Any) -> list[Any]:
        """As in verl, the row's images and those with options have had their first resize."""
        from ..._media.resizing import fit_image

        images = []
        for part in parts_in(messages):
            if (modality := modality_of(part)) in ("video", "audio"):
                raise refusal(modality)
            if modality == "image":
                _, image, *options = (part := image_part(part)).values()
                image = _opened(image)
                if options and processor:
                    images.append(fit_image(image, part, processor))
                else:
                    images.append((self._fitted.get(_pixels(image)) or image).copy())
        return images


def images_of(media: Mapping[str, Any]) -> Any:
    """Those in a `multi_modal_data`, or in the arguments of `generate`, or else `None`."""

    def given(modality: str) -> Any:
        values = (media.get(name) for name in (modality, f"{modality}s", f"{modality}_data"))
        return next((value for value in values if not _is_nothing(value)), None)

    for modality in ("video", "audio"):
        if given(modality) is not None:
            raise refusal(modality)
    return given("image")


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def expand(text: str, images: list[Any], processor: Any) -> str:
    """Replaces each placeholder of a rendered template with the processor's text for its image."""
    if processor is None:
        raise InvalidError("the messages have images, and the model reads only text")
    first, *pieces = text.split(str(processor.image_token))
    if len(pieces) != len(images):
        counts = f"{len(pieces)} placeholders for {len(images)} images"
        raise InvalidError(f"the chat template writes {counts}; give each image one part")
    expanded = (_expansion(_opened(image).size, processor) for image in images)
    return first + "".join(image + rest for image, rest in zip(expanded, pieces, strict=True))


@functools.lru_cache(4096)
def _expansion(size: tuple[int, int], processor: Any) -> str:
    from PIL import Image

    from ..._media.layouts import computed_layout, read_layout

    if layout := computed_layout(processor, size):
        return layout.text
    inputs = {"text": [processor.image_token], "images": [[Image.new("RGB", size)]]}
    outputs = processor(**inputs, add_special_tokens=False, return_tensors="pt")
    return read_layout(processor, outputs).text


def _opened(image: Any) -> Any:
    """The PIL image that the driver would read."""
    from ..._media.images import open_image

    if getattr(image, "mode", None) == "RGB" and not image.getexif():
        return image
    address = with_file({"type": "image", "image": image})["image"]
    if address.startswith("data:"):
        return open_uri(address)
    if address.startswith(("http://", "https://")):
        raise InvalidError("a custom loop's image is a URL; download it, and give a PIL image")
    return open_image(Path(address.removeprefix("file://")).read_bytes())


def _pixels(image: Any) -> Hashable:
    """A key that changes when a loop draws on the image. `None` unless it is in plain RGB."""
    if getattr(image, "mode", None) != "RGB":
        return None
    return image.size, hashlib.blake2b(image.tobytes()).digest()
