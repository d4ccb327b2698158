"""An item's layout and tensors, against the model's own processor."""

import functools
import io
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.video_utils import VideoMetadata

from ferl import FerlError
from ferl._media.processor import Processor
from ferl._media.tensors import unpack
from support import vision
from support.vision import encoded, picture

# The pixels along a side of Qwen's tokens.
SIDES = {"qwen2_vl": 28, "qwen2_5_vl": 28, "qwen3_vl": 32, "qwen3_5": 32}
# With ties between two multiples of each side, and sides of less than half a token.
SIZES = [(96, 64), (70, 42), (80, 48), (1, 1), (9, 700), (333, 217), (64, 65), (31, 33)]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """ferl's processor and transformers', with `options` in the image processor's config."""

    @functools.cache
    def both(name: str, **options):
        folder = tmp_path_factory.mktemp(name)
        vision.write_processor(folder, vision.FAMILIES[name])
        vision.write_json(folder / "config.json", {"model_type": name})
        config = folder / "preprocessor_config.json"
        vision.write_json(config, json.loads(config.read_text()) | options)
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        return Processor(name, files, list(options)), AutoProcessor.from_pretrained(folder)

    return both


def check(processors, form: str, files: list[bytes], options: dict, **inputs):
    """Returns the layout, once all is equal to what transformers makes of `inputs`."""
    ours, theirs = processors
    layout, _, packed, preview = ours.process(form, files, json.dumps(options))
    assert ours.measure(form, files, json.dumps(options)) == layout
    token = ours.image_token if form == "image" else ours.video_token
    expected = theirs(text=[token], add_special_tokens=False, return_tensors="pt", **inputs)
    ids = expected["input_ids"][0].tolist()
    assert theirs.tokenizer.encode(layout.text, add_special_tokens=False) == ids
    assert sum(np.prod(grid[:3]) for grid in layout.grids) == ids.count(layout.placeholder) > 0
    tensors = unpack(packed)
    assert set(tensors) >= {name for name in expected if "pixel" in name or "grid_thw" in name}
    for name, tensor in tensors.items():
        torch.testing.assert_close(tensor, torch.as_tensor(expected[name]), rtol=0, atol=0)
    assert len(packed) < sum(tensor.numel() for tensor in tensors.values()) + 20_000
    assert max(Image.open(io.BytesIO(preview)).size) <= 512
    if "second_per_grid_ts" in expected:
        assert layout.grids[0].seconds == pytest.approx(float(expected["second_per_grid_ts"][0]))
    return layout


def bicubic(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.BICUBIC)


@pytest.mark.parametrize("name", SIDES)
def test_qwen_resizes_a_datasets_image_twice_and_a_tools_once(load, name):
    side = SIDES[name]
    for size in SIZES:
        image = picture(0, size)
        files = [encoded(image)]
        check(load(name), "image", files, {"resize_once": True}, images=[image])
        # Before the bounds are applied, a side counts as at least one token.
        is_thin = size == (9, 700)
        target = smart_resize(*((side, 700) if is_thin else size), side, 4 * side**2, 2**30)
        check(load(name), "image", files, {}, images=[bicubic(image, target)])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("idefics3", {}),
        ("smolvlm", {}),
        ("smolvlm", {"do_image_splitting": False}),
        ("idefics3", {"do_resize": False}),
        ("llava", {}),
        ("gemma3", {}),
    ],
)
def test_other_processors_get_the_image_as_it_is(load, name, options):
    for size in SIZES:
        image = picture(0, size)
        check(load(name, **options), "image", [encoded(image)], {}, images=[[image]])


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("qwen2_5_vl", {"max_pixels": 8 * 28**2}, (84, 56)),
        ("qwen2_5_vl", {"min_pixels": 100_000}, (392, 280)),
        ("qwen3_vl", {"resized_width": 60, "resized_height": 140}, (64, 128)),
        ("smolvlm", {"max_pixels": 600}, (30, 20)),
    ],
)
def test_an_items_own_bounds_decide_the_first_resize(load, name, options, size):
    image = picture(0, (300, 200))
    check(load(name), "image", [encoded(image)], options, images=[[bicubic(image, size)]])


@pytest.mark.parametrize("name", [*SIDES, "smolvlm"])
def test_videos_as_files_and_as_frames(load, name, tmp_path):
    frames = [picture(seed) for seed in range(17)]
    file = vision.write_video(tmp_path / "clip.mkv", frames, fps=4).read_bytes()
    side = SIDES.get(name, 1)
    is_qwen = side > 1
    small = {"min_pixels": 1, "max_pixels": 96 * 64}
    small_size = smart_resize(96, 64, side, 1, 96 * 64)

    def same(form, files, options, indices, count, fps, size):
        video = np.stack(
            [bicubic(frames[min(index, len(files) - 1 or 16)], size) for index in indices]
        )
        metadata = VideoMetadata(count, fps, duration=count / fps, frames_indices=indices)
        inputs = {"videos": [video], "video_metadata": [metadata], "do_sample_frames": False}
        return check(load(name), form, files, options, **inputs)

    # Qwen takes two frames a second, of at least 128 tokens, and this SmolVLM one.
    usual_size = smart_resize(96, 64, side, 128 * side**2, 768 * side**2) if is_qwen else (96, 64)
    usual = [0, 2, 5, 7, 9, 11, 14, 16] if is_qwen else [0, 5, 10, 16]
    layout = same("video", [file], {}, usual, 17, 4, usual_size)
    runs = [4] if name.startswith("qwen2") else [1] * 4
    assert [grid.frames for grid in layout.grids] == runs
    same("video", [file], small | {"nframes": 2}, [0, 16], 17, 4, small_size)
    same("video", [file], small | {"fps": 4, "max_frames": 4}, [0, 5, 11, 16], 17, 4, small_size)
    count = 4 if is_qwen else 3  # The last frame is repeated to make a pair.
    three = [encoded(frame) for frame in frames[:3]]
    same("frames", three, small | {"fps": 0.5}, list(range(count)), count, 0.5, small_size)


def test_an_item_that_the_model_cannot_read_is_refused_before_it_is_decoded(load):
    one, strip = [encoded(picture(0))], [encoded(picture(0, (402, 2)))]
    for name, form, files, options, cause in [
        ("qwen3_vl", "image", strip, {}, "image: is 402 x 2 pixels"),
        ("qwen3_vl", "image", one, {"min_pixels": 10**9}, "the limit is 80,000,000"),
        ("qwen3_vl", "frames", one * 20, {"min_pixels": 5 * 10**7}, "the limit is 500,000,000"),
        ("qwen3_vl", "frames", one * 2, {"nframes": 6}, "video: has 2 frames"),
        ("qwen3_vl", "frames", [*one, b"text"], {}, "video: is not an image"),
        ("idefics3", "frames", one, {}, "reads no videos"),
    ]:
        for method in (load(name)[0].measure, load(name)[0].process):
            with pytest.raises(FerlError, match=cause):
                method(form, files, json.dumps(options))


def test_threads_process_side_by_side_on_one_core_each(load, monkeypatch):
    ours, usual = load("qwen3_vl")[0], torch.get_num_threads()
    files = [[encoded(picture(seed, size))] for seed, size in enumerate(SIZES)]
    expected = [ours.process("image", file, "{}") for file in files]
    counts, call, together = [], ours._call, threading.Barrier(4, timeout=20)

    def watched(*arguments, **inputs):
        together.wait()
        counts.append(torch.get_num_threads())
        return call(*arguments, **inputs)

    monkeypatch.setattr(ours, "_call", watched)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda file: ours.process("image", file, "{}"), files)) == expected
    assert counts == [1] * len(files)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == usual


STILL_DECODING = """
import contextlib, pathlib, sys, threading, time
from ferl import FerlError
from ferl._media.processor import Processor

files = {file.name: file.read_bytes() for file in pathlib.Path(sys.argv[1]).iterdir()}
processor, image = Processor("model", files, []), b"P6 2000 2000 255 " + bytes(12_000_000)

def decode():
    with contextlib.suppress(FerlError):
        while True:
            processor.process("image", [image], "{}")

for _ in range(4):
    threading.Thread(target=decode, daemon=True).start()
time.sleep(0.5)
"""


@pytest.mark.slow
def test_a_program_ends_cleanly_while_images_are_being_prefetched(vision_model):
    command = [sys.executable, "-c", STILL_DECODING, vision_model("qwen3_vl")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
