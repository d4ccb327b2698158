"""The Python half of `ferl_media::Processor`. Several threads call it at once."""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image

from .._errors import FerlError, describe, problem
from . import tensors
from .images import image_size, open_image
from .layouts import Layout, computed_layout, layout_class, read_layout
from .loading import KEY, load_processor
from .previews import preview
from .resizing import Options, Size, fit_image, frame_target, image_target, is_qwen, resized
from .threads import on_one_core
from .videos import FrameList, Video, VideoFile, choose_frames

Form = Literal["image", "video", "frames"]

# Of all the frames that are chosen from a video, after the first resize.
MAX_VIDEO_PIXELS = 500_000_000
_SAMPLING = ("nframes", "fps", "min_frames", "max_frames")
# The outputs that are not the tower's inputs.
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_MOST_LAYOUTS = 4096


class Clip(NamedTuple):
    """The frames of a video that the model sees, and their size after the first resize."""

    video: Video
    indices: list[int]
    size: Size


class Processor:
    @on_one_core()
    def __init__(self, model: str, files: Mapping[str, bytes], options: Sequence[str]) -> None:
        """The arguments are the fields of `ferl_media::ProcessorFiles`."""
        self._inner = inner = load_processor(model, files, options)
        self._layouts: dict[Hashable, Layout] = {}
        videos = getattr(inner, "video_processor", None)
        self.image_token = str(inner.image_token)
        # The start-up check shows no video, so only the families that are tested on one read them.
        is_tested = is_qwen(inner) or type(inner).__name__ == "SmolVLMProcessor"
        self.video_token = inner.video_token if videos and is_tested else None
        # The first resize has applied this cap, and transformers warns unless it is told.
        if videos and getattr(videos, "cap_pixels_per_frame", False) is None:
            videos.cap_pixels_per_frame = False
        # The first call may change the tokenizer's state, so it comes before any other thread's.
        try:
            self._run_image(Image.new("RGB", (224, 224)))
        except FerlError as error:
            raise problem(model, *error.problems[0][1:]) from error
        except Exception as error:
            subject, remedy = (KEY, "check its values") if options else (model, "use another model")
            raise problem(subject, f"the processor fails ({describe(error)})", remedy) from error

    @on_one_core()
    def measure(self, form: Form, files: Sequence[bytes], options: str) -> Layout:
        with _about(form):
            if form == "image":
                size = image_target(image_size(files[0]), json.loads(options), self._inner)
                return computed_layout(self._inner, size) or self._blank_layout(size)
            clip = self._clip(form, files, json.loads(options))
            # A tensor with a shape and no values, for which the processor computes only shapes.
            shape = (len(clip.indices), 3, clip.size[1], clip.size[0])
            frames = torch.empty(shape, dtype=torch.uint8, device="meta")
            return self._run_video(clip, frames, do_rescale=False, do_normalize=False)[0]

    @on_one_core()
    def process(
        self, form: Form, files: Sequence[bytes], options: str
    ) -> tuple[Layout, Size, bytes, bytes]:
        """The fields of `ferl_media::Processed`."""
        with _about(form):
            if form == "image":
                shown = [open_image(files[0])]
                image = fit_image(shown[0], json.loads(options), self._inner)
                layout, outputs = self._run_image(image)
                return (
                    layout,
                    image.size,
                    _pack(outputs, self._inner.image_processor),
                    preview(shown),
                )
            clip = self._clip(form, files, json.loads(options))
            frames = [resized(frame, clip.size) for frame in clip.video.frames(clip.indices)]
            planes = np.stack([np.asarray(frame).transpose(2, 0, 1) for frame in frames])
            layout, outputs = self._run_video(clip, torch.from_numpy(planes).contiguous())
            return layout, clip.size, _pack(outputs, self._inner.video_processor), preview(frames)

    def _blank_layout(self, size: Size) -> Layout:
        key = layout_class(self._inner, size)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[key] = self._run_image(Image.new("RGB", size))[0]
        return layout

    def _clip(self, form: Form, files: Sequence[bytes], options: Options) -> Clip:
        if self.video_token is None:
            remedy = "give its frames as images, or use a model that does"
            raise problem("video", "the model reads no videos", remedy)
        videos = self._inner.video_processor
        step = getattr(videos, "temporal_patch_size", 1)
        video: Video = FrameList(files, options, step) if form == "frames" else VideoFile(files[0])
        has_own_rule = not is_qwen(self._inner) and (videos.fps or videos.num_frames)
        if has_own_rule and form == "video" and not any(name in options for name in _SAMPLING):
            indices = [int(index) for index in videos.sample_frames(_metadata(video))]
        else:
            indices = choose_frames(video, options, step)
        size = frame_target(video.size, len(indices), options, self._inner)
        if (pixels := len(indices) * size[0] * size[1]) > MAX_VIDEO_PIXELS:
            cause = f"its frames have {pixels:,} pixels, and the limit is {MAX_VIDEO_PIXELS:,}"
            raise problem("video", cause, "give it a lower max_pixels or max_frames")
        return Clip(video, indices, size)

    def _run_image(self, image: Image.Image) -> tuple[Layout, Mapping[str, Any]]:
        outputs = self._call(self.image_token, images=[[image]])
        return read_layout(self._inner, outputs), outputs

    def _run_video(
        self, clip: Clip, frames: torch.Tensor, **options: bool
    ) -> tuple[Layout, Mapping[str, Any]]:
        """`frames` is [frames, 3, height, width]."""
        metadata = _metadata(clip.video, list(clip.indices))
        fps = metadata.sampled_fps
        outputs = self._call(
            self.video_token,
            videos=[frames],
            video_metadata=[metadata],
            do_sample_frames=False,
            input_data_format="channels_first",
            **options,
        )
        return read_layout(self._inner, outputs, fps), outputs

    def _call(self, placeholder: str | None, **inputs: object) -> Mapping[str, Any]:
        text = {"text": [placeholder], "add_special_tokens": False, "verbose": False}
        return dict(self._inner(**text, **inputs, return_tensors="pt"))


def _metadata(video: Video, indices: list[int] | None = None) -> Any:
    from transformers.video_utils import VideoMetadata

    duration = video.count / video.fps
    return VideoMetadata(video.count, video.fps, duration=duration, frames_indices=indices)


def _pack(outputs: Mapping[str, Any], maker: Any) -> bytes:
    """`maker` is the image or video processor that made them."""
    levels = np.array([[0.0, 255.0]] * 3) * (maker.rescale_factor if maker.do_rescale else 1)
    if maker.do_normalize:
        mean, deviation = (np.reshape(it, (-1, 1)) for it in (maker.image_mean, maker.image_std))
        levels = (levels - mean) / deviation
    # A video's seconds are in its layout.
    left_out = (*_TEXT_OUTPUTS, "second_per_grid_ts")
    inputs = {name: value for name, value in outputs.items() if name not in left_out}
    return tensors.pack({name: torch.as_tensor(value) for name, value in inputs.items()}, levels)


@contextmanager
def _about(form: Form) -> Iterator[None]:
    """Gives every error the modality's name as its subject."""
    name = "image" if form == "image" else "video"
    try:
        yield
    except FerlError as error:
        raise problem(name, *error.problems[0][1:]) from error
    except Exception as error:
        cause = f"the model's processor refuses it ({describe(error)})"
        raise problem(name, cause, f"replace it, or check {KEY}") from error
