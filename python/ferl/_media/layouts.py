"""What an item becomes in a sequence, in the form of `ferl_media::Layout`."""

from collections.abc import Hashable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from .._errors import problem
from .resizing import Size, is_qwen, smart_resize, token_side


class Grid(NamedTuple):
    frames: int
    rows: int
    columns: int
    seconds: float = 0.0


class Layout(NamedTuple):
    text: str
    placeholder: int
    grids: list[Grid]


def read_layout(processor: Any, outputs: Mapping[str, Any], fps: float | None = None) -> Layout:
    """From the processor's outputs for a lone placeholder. `fps` is that of a video's frames."""
    tokenizer, ids = processor.tokenizer, outputs["input_ids"][0].tolist()
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    # SmolVLM shows a video as images, and Gemma's template writes another token than it reads.
    owners = [(tokenizer, "image_token"), (processor, "image_token"), (processor, "video_token")]
    candidates = [tokenizer.convert_tokens_to_ids(getattr(*owner, "") or "") for owner in owners]
    placeholder = next((token for token in candidates if token in ids), None)
    if (
        placeholder is None
        or tokenizer.encode(text, add_special_tokens=False, verbose=False) != ids
    ):
        cause = f"ferl cannot follow the text that {type(processor).__name__} writes for it"
        raise problem("image", cause, "choose a family that docs/vision.md lists")
    runs = [len(list(run)) for token, run in groupby(ids) if token == placeholder]
    return Layout(text, placeholder, _grids(processor, outputs, runs, fps))


def _grids(
    processor: Any, outputs: Mapping[str, Any], runs: list[int], fps: float | None
) -> list[Grid]:
    shape = outputs.get("video_grid_thw" if fps else "image_grid_thw")
    if shape is None:
        return [Grid(1, 1, run) for run in runs]
    maker = processor.video_processor if fps else processor.image_processor
    frames, rows, columns = shape[0].tolist()
    seconds = maker.temporal_patch_size / fps if fps else 0.0
    # Qwen3-VL writes a timestamp before each pair of frames, which is then a run of its own.
    grid = Grid(frames // len(runs), rows // maker.merge_size, columns // maker.merge_size, seconds)
    return [grid] * len(runs)


def computed_layout(processor: Any, size: Size) -> Layout | None:
    """The layout of an image of this size, if arithmetic tells it."""
    images = processor.image_processor
    if not (is_qwen(processor) and images.do_resize):
        return None
    side = token_side(processor)
    width, height = smart_resize(
        size, side, images.size["shortest_edge"], images.size["longest_edge"]
    )
    grid = Grid(1, height // side, width // side)
    return Layout(
        processor.image_token * (grid.rows * grid.columns), processor.image_token_id, [grid]
    )


def layout_class(processor: Any, size: Size) -> Hashable:
    """Images of one class have one layout. Where nothing more is known, the class is the size."""
    images, kind = processor.image_processor, type(processor).__name__
    if kind in ("Idefics3Processor", "SmolVLMProcessor"):
        if not images.do_image_splitting:
            return None
        # transformers' count is exact only where the first resize gives whole tiles.
        longest, tile = images.size["longest_edge"], images.max_image_size["longest_edge"]
        if images.do_resize and longest % tile == 0 and tile % 2 == 0 and longest <= 4096:
            return tuple(images.get_number_of_image_patches(size[1], size[0], {}))
    if kind == "LlavaProcessor" and images.do_center_crop:
        return None
    if kind == "Gemma3Processor" and not images.do_pan_and_scan:
        return None
    return size
