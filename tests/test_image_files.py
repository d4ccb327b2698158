"""Image and video files as people save them, broken ones, and downloads."""

import http.server
import io
import struct
import threading
import zlib

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from ferl import FerlError
from ferl._media.fetching import fetch
from ferl._media.images import FORMATS, image_size, open_image
from ferl._media.videos import VideoFile
from support.vision import encoded, picture, write_video

UPRIGHT = picture(0, (24, 16))
PIXELS = np.asarray(UPRIGHT)
# What a camera stores, by the tag's definition: where the first row and first column are seen.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: PIXELS[:, ::-1].swapaxes(0, 1),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: PIXELS[::-1].swapaxes(0, 1),
}


def difference(file: bytes, expected: np.ndarray) -> float:
    image = open_image(file)
    assert image.mode == "RGB" and image.size == image_size(file) == expected.shape[1::-1]
    return np.abs(np.asarray(image, float) - expected).mean()


@pytest.mark.parametrize("format", ["JPEG", "MPO", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_turned_upright(format):
    is_lossy = format in ("JPEG", "MPO", "AVIF")
    options = {"quality": 100, "subsampling": "4:4:4"} if is_lossy else {"lossless": True}
    for orientation, pixels in STORED.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        stored = Image.fromarray(pixels)
        second = {"save_all": True, "append_images": [stored]} if format == "MPO" else {}
        file = encoded(stored, format, exif=exif, **options, **second)
        assert difference(file, PIXELS) <= (2 if is_lossy else 0), orientation


def test_every_kind_of_pixel_is_shown_in_rgb_on_white():
    grey = PIXELS[..., :1].repeat(3, axis=2)
    alpha = np.linspace(0, 255, 16 * 24).astype(np.uint8).reshape(16, 24, 1)
    deep = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    palette = UPRIGHT.quantize(8)
    colours = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    holed = np.where(np.asarray(palette)[..., None] == 3, 255, colours)
    ink = np.dstack([255 - PIXELS, 0 * alpha])
    ink = Image.frombytes("CMYK", UPRIGHT.size, ink.tobytes())
    later = {"save_all": True, "append_images": [picture(1, UPRIGHT.size)]}

    def on_white(pixels):
        return np.rint(pixels * (alpha / 255) + (255 - alpha))

    cases = {
        "alpha": (encoded(Image.fromarray(np.dstack([PIXELS, alpha]))), on_white(PIXELS)),
        "grey alpha": (encoded(Image.fromarray(np.dstack([grey[..., 0], alpha]))), on_white(grey)),
        "palette": (encoded(palette, "BMP"), colours),
        "palette with a hole": (encoded(palette, transparency=3), holed),
        "animated GIF": (encoded(palette, "GIF", **later), colours),
        "animated PNG": (encoded(UPRIGHT, **later), PIXELS),
        "animated WebP": (encoded(UPRIGHT, "WEBP", lossless=True, **later), PIXELS),
        "one bit": (encoded(Image.fromarray(grey[..., 0] > 99)), (grey > 99) * 255),
        "CMYK": (encoded(ink, "TIFF"), PIXELS),
        "floats": (encoded(Image.fromarray(grey[..., 0] / np.float32(255)), "TIFF"), grey),
        "damaged profile": (encoded(UPRIGHT, icc_profile=b"junk"), PIXELS),
        "damaged EXIF": (encoded(UPRIGHT, exif=b"Exif\0\0junk"), PIXELS),
        **{f"16 bits, {kind}": (encoded(deep, kind), grey) for kind in ("PNG", "TIFF", "PPM")},
    }
    assert [name for name, case in cases.items() if difference(*case)] == []
    assert difference(encoded(ink, "JPEG", quality=100), PIXELS) < 1


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With its red and blue primaries swapped, and under another name.
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert difference(encoded(UPRIGHT, icc_profile=swapped), PIXELS[..., ::-1]) < 0.5


def claiming(width: int, height: int) -> bytes:
    """A PNG file whose header has this size. It cannot be decoded."""
    file = encoded(UPRIGHT)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("read", [image_size, open_image])
def test_a_large_or_unknown_file_is_refused_by_its_header(read):
    for size in [(10_000, 8_001), (10_000, 10_000), (100_000, 100_000)]:
        with pytest.raises(FerlError, match="the limit is 80,000,000"):
            read(claiming(*size))
    for file in [b"<html>Not found</html>", b"\0\0\0\x18ftypheic", encoded(UPRIGHT, "EPS")]:
        with pytest.raises(FerlError, match=r"(?s)not an image in a format.*JPEG, PNG"):
            read(file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_image_is_never_read_as_another_picture(format):
    file = encoded(picture(0), format)
    for length in np.linspace(1, 0.95 * len(file), 12, dtype=int):
        with pytest.raises(FerlError, match=r"cannot be decoded|not an image"):
            open_image(file[:length])


def clip(container: str, codec: str, rotation: int = 0, **options: str) -> bytes:
    """Three seconds of 30 frames, each brighter than the last, with a black upper left corner."""
    file = io.BytesIO()
    with av.open(file, "w", container, options) as output:
        stream = output.add_stream(codec, rate=10, width=64, height=48)
        stream.set_display_rotation(rotation)
        for number in range(30):
            pixels = np.full((48, 64, 3), 40 + 7 * number, np.uint8)
            pixels[:16, :16] = 0
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("mpegts", "libx264")],
)
def test_a_video_gives_the_frames_that_are_asked_for(container, codec):
    video = VideoFile(file := clip(container, codec))
    assert (video.size, video.count, video.fps) == ((64, 48), 30, 10)
    with av.open(io.BytesIO(file)) as opened:
        frames = [frame.to_image() for frame in opened.decode(video=0)]
    indices = [0, 7, 7, 16, 29]
    assert list(video.frames(indices)) == [frames[index] for index in indices]


def test_a_phones_video_is_turned_upright():
    video = VideoFile(clip("mp4", "libx264", rotation=-90))
    (frame,) = video.frames([29])
    assert video.size == frame.size == (48, 64)
    assert np.asarray(frame)[:12, -12:].max() < 20


def test_a_broken_video_or_a_playlist_is_refused(tmp_path):
    whole = write_video(tmp_path / "clip.mkv", [picture(seed) for seed in range(12)])
    playlist = f"ffconcat version 1.0\nfile '{whole}'\n".encode()
    halves = [file[: len(file) * 2 // 3] for file in (whole.read_bytes(), clip("mp4", "libx264"))]
    for file in [*halves, playlist, encoded(UPRIGHT), b"text"]:
        with pytest.raises(FerlError, match=r"truncated|cannot be decoded"):
            VideoFile(file)


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
        self.send_header("Location", "cat.png")
        self.send_header("Content-Length", "9" if self.path == "/cut" else "3")
        self.end_headers()
        self.wfile.write(b"cat")

    def log_message(self, *arguments):
        pass


def test_a_download_is_one_request_which_reports_a_redirect(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked, site = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert fetch(f"{site}/é cat%21.png", 100, 10) == b"cat"
        assert fetch(f"{site}/moved", 100, 10) == f"{site}/cat.png"
        for path, cause in [("missing", "answers 404"), ("cut", "closed early")]:
            with pytest.raises(FerlError, match=cause):
                fetch(f"{site}/{path}", 100, 10)
        server.shutdown()
        assert server.asked == ["/%C3%A9%20cat%21.png", "/moved", "/missing", "/cut"]
        with pytest.raises(FerlError, match="timed out"):
            fetch(f"{site}/unanswered", 100, 0.05)
