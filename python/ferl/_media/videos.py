"""Videos, as a file or a list of frames, and the choice of the frames that a model sees."""

import bisect
import io
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from PIL import Image

from .._errors import FerlError, describe, problem
from .images import MAX_PIXELS, check_size, image_size, open_image
from .resizing import Options, Size

# FFmpeg's names. Playlists, such as HLS and concat, would open other files and URLs.
CONTAINERS = ("mp4", "matroska", "avi", "mpegts", "flv", "ogg", "gif")
DEFAULT_FPS = 2.0
_DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}


class Video(Protocol):
    size: Size
    count: int
    """Of frames."""
    fps: float

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """One at a time, since all of them may not fit in memory. `indices` never fall."""


class FrameList:
    def __init__(self, files: Sequence[bytes], options: Options, step: int) -> None:
        """The last frame is repeated up to a multiple of `step`."""
        self._files = [*files, *[files[-1]] * (-len(files) % step)]
        # Every header is read now, so that the start-up check finds a bad one.
        self.size, *_ = map(image_size, files)
        self.count = len(self._files)
        self.fps = float(options.get("sample_fps", options.get("fps", DEFAULT_FPS)))

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        return (open_image(self._files[index]) for index in indices)


class VideoFile:
    """Opening one reads all its packets, and decodes only the first frame."""

    def __init__(self, file: bytes) -> None:
        self._file = file
        with self._opened() as (container, stream):
            self._times = _frame_times(container, stream)
            self.count = len(self._times)
            self.fps = float(stream.average_rate or stream.guessed_rate)
        self.size = next(self.frames([0])).size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        wanted = list(reversed(indices))
        with self._opened() as (container, stream):
            for number, frame in enumerate(container.decode(stream)):
                # By its time too, since a clip may begin with frames that cannot be decoded.
                reached = max(number, bisect.bisect_right(self._times, frame.pts or 0) - 1)
                while wanted and wanted[-1] <= reached:
                    wanted.pop()
                    yield frame.to_image().rotate(frame.rotation, expand=True)
                if not wanted:
                    return
        raise _truncated()

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            import av
        except ImportError:
            remedy = f"run {sys.executable} -m pip install 'ferl[vision]', or give a list of frames"
            raise problem("video", "is a file, and PyAV is not installed", remedy) from None
        closed = {"format_whitelist": ",".join(CONTAINERS), "protocol_whitelist": "none"}
        try:
            with av.open(io.BytesIO(self._file), "r", options=closed | _DECODER_OPTIONS) as opened:
                if not opened.streams.video:
                    audio = problem("video", "has only audio", "give one with pictures")
                    raise audio if opened.streams.audio else _truncated()
                stream = opened.streams.video[0]
                check_size(stream.codec_context.width, stream.codec_context.height)
                stream.codec_context.options = dict(_DECODER_OPTIONS)
                yield opened, stream
        except FerlError:
            raise
        except Exception as error:
            cause = f"cannot be decoded ({getattr(error, 'strerror', None) or describe(error)})"
            remedy = (
                f"replace it; the containers are {', '.join(CONTAINERS)}, "
                f"and a frame may have {MAX_PIXELS:,} pixels"
            )
            raise problem("video", cause, remedy) from error


def choose_frames(video: Video, options: Options, step: int) -> list[int]:
    """A multiple of `step` frames, evenly spaced from the first to the last."""
    if "nframes" in options:
        count = max(round(options["nframes"] / step), 1) * step
        if count > video.count + -video.count % step:
            cause = f"has {video.count} frames, and its nframes asks for {count}"
            raise problem("video", cause, "lower nframes, or give fps instead")
    else:
        fps = options.get("fps", video.fps if isinstance(video, FrameList) else DEFAULT_FPS)
        least = math.ceil(options.get("min_frames", 4) / step) * step
        count = max(video.count * (fps / video.fps), least)
        count = min(count, options.get("max_frames", 768), video.count)
        count = max(int(count // step), 1) * step
    return [int(index) for index in np.linspace(0, video.count - 1, count).round()]


def _frame_times(container: Any, stream: Any) -> list[float]:
    """When each frame is shown, in the stream's units. Infinite if the container does not say."""
    times, packets, end = [], 0, 0.0
    for packet in container.demux():
        if packet.size and packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.size and packet.stream is stream:
            if packet.is_corrupt:
                raise _truncated()
            packets += 1
            if not packet.is_discard:
                times.append(math.inf if packet.pts is None else packet.pts)
    # A header promises a count of frames or a duration. AVI's count includes dropped frames.
    is_short = packets < stream.frames and "mp4" in container.format.name
    if is_short or not times or 0 < end < 0.99 * (container.duration or 0) / 1e6 - 0.25:
        raise _truncated()
    return sorted(times)


def _truncated() -> FerlError:
    return problem("video", "is truncated or damaged", "replace it")
