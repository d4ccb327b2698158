"""How a run gets its processor: its options, the saved model, and what is loaded when."""

import sys

import pytest
from transformers import AutoProcessor

from support.data import make_row, write_rows
from support.vision import picture

IMAGE = picture(0, (280, 168))
OPTIONS = "+data.mm_processor_kwargs"


@pytest.fixture
def with_images(vision_model, tmp_path):
    """The settings of a run of that model on rows that show `IMAGE`."""
    IMAGE.save(tmp_path / "image.png")
    prompt = [{"role": "user", "content": "<image>What is it?"}]
    rows = [make_row(index, prompt) | {"images": ["image.png"]} for index in range(4)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    return lambda name: [f"model.path={vision_model(name)}", f"data.train_files={file}"]


@pytest.mark.parametrize(
    ("name", "option", "more", "tokens"),
    [
        ("qwen2_5_vl", f"max_pixels={15 * 28**2}", [], 15),
        ("idefics3", "do_image_splitting=false", ["model.lora_rank=2"], 4),
    ],
)
def test_an_option_holds_in_the_run_and_in_the_exported_model(
    train, cli, with_images, name, option, more, tokens
):
    run = train(*with_images(name), f"{OPTIONS}.{option}", *more, "trainer.save_freq=1")
    cli("export", run.checkpoint(), "--output", "exported")
    saved = AutoProcessor.from_pretrained("exported")
    parts = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    text = saved.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    ids = list(saved(text=[text], images=[[IMAGE]])["input_ids"][0])
    assert ids.count(saved.image_token_id) == tokens
    assert run.samples()[0]["prompt_ids"] == ids


def test_an_option_that_would_change_nothing_is_refused(train, vision_model, model):
    for folder, option, cause in [
        (vision_model("qwen2_5_vl"), "max_pixel=9", "max_pixel: is not an option"),
        (vision_model("idefics3"), "max_pixels=9", "do_image_splitting"),
        (vision_model("idefics3"), "size=large", "data.mm_processor_kwargs"),
        (model, "max_pixels=9", "the model reads no images"),
    ]:
        assert cause in train(f"model.path={folder}", f"{OPTIONS}.{option}", status=1).err


def test_text_needs_neither_the_processor_nor_the_extra(train, with_images, monkeypatch):
    settings = with_images("idefics3")
    monkeypatch.setitem(sys.modules, "ferl._media.processor", None)
    train(settings[0], name="text")
    monkeypatch.setitem(sys.modules, "torchvision", None)
    train(settings[0], name="bare")
    error = train(*settings, status=1).err
    assert "torchvision: not installed" in error and "ferl[vision]" in error
