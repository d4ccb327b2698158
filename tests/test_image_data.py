"""Datasets with images, in the forms in which people store them, against transformers."""

import base64
import csv
from pathlib import Path

import datasets
import pandas
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import ferl
from support import oracle, vision
from support.data import make_row, read_lines, write_rows
from support.runs import Run, assert_same_weights, steps

# Whole tokens of 32 x 32 pixels, so that resizing twice is the same as resizing once.
PICTURES = [vision.picture(seed, (96, 64)) for seed in range(4)]
QUESTION = "<image>What is this?"
PARTS = [{"type": "image"}, {"type": "text", "text": "What is this?"}]


@pytest.fixture
def model(vision_model) -> Path:
    """Patches of 16 pixels, merged by 2, and not the 14 that verl's filter assumes."""
    return vision_model("qwen3_vl")


def row(image, index: int = 0, question=QUESTION) -> dict:
    return make_row(index, [{"role": "user", "content": question}]) | {"images": [image]}


def with_image_cells(rows: list[dict]) -> datasets.Dataset:
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def inputs_of(model: Path, messages: list[dict], images: list, **options) -> dict:
    processor = AutoProcessor.from_pretrained(model)
    text = processor.apply_chat_template(messages, **options)
    return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")


def prompt_inputs(model: Path, picture) -> dict:
    messages = [{"role": "user", "content": PARTS}]
    return inputs_of(model, messages, [picture], add_generation_prompt=True)


def test_every_form_gives_transformers_ids_and_log_probs(model, tmp_path):
    folder, picture = tmp_path / "data", PICTURES[0]
    folder.mkdir()
    picture.save(path := folder / "a b.png")
    file = path.read_bytes()
    uri = "data:image/png;base64," + base64.b64encode(file).decode()
    named = [path.name, str(path), path.as_uri(), uri, {"image": path.name, "max_pixels": 10**5}]
    own_part = make_row(0, [{"role": "user", "content": [PARTS[0] | {"image": file}, PARTS[1]]}])
    with_image_cells([row({"bytes": file, "path": "gone.png"})]).to_parquet(folder / "a.parquet")
    write_rows(folder / "b.parquet", [row(file)])
    write_rows(folder / "c.parquet", [row({"bytes": file, "min_pixels": 1024})])
    write_rows(folder / "d.parquet", [own_part])
    write_rows(folder / "e.jsonl", [row(image) for image in named])
    with (folder / "f.csv").open("w") as table:
        csv.writer(table).writerows([["prompt", "answer", "images"], [QUESTION, 0, path.name]])
    files = sorted(str(file) for file in folder.glob("?.*"))
    (folder / "mine.py").write_text("from verl.utils.dataset import RLHFDataset as Mine")
    custom = {"data.custom_cls": {"path": folder / "mine.py", "name": "Mine"}}
    sources = [
        (10, {"data.val_files": files}, None),
        (1, {"data.val_files": files[0], **custom}, None),
        (1, {"data.val_files": files[-1], **custom}, None),
        (3, {}, iter([row(picture), row(file), own_part])),
        (1, {}, with_image_cells([row({"bytes": file, "path": None})])),
        (1, {}, pandas.read_parquet(files[0])),
    ]

    inputs = prompt_inputs(model, picture)
    with torch.no_grad():
        logits = oracle.load(model, AutoModelForImageTextToText)(**inputs).logits[0, -1]
    for number, (count, settings, rows) in enumerate(sources):
        settings |= {"model.path": model, "data.max_response_length": 1, "trainer.device": "cpu"}
        settings["trainer.validation_data_dir"] = tmp_path / str(number)
        seen = []
        ferl.evaluate(settings, val_data=rows, reward=lambda _=seen, **it: _.append(it) or 0.0)
        samples = read_lines(tmp_path / str(number) / "0.jsonl")
        assert len(samples) == len(seen) == count
        assert "base64" not in repr([seen, samples])
        for sample in samples:
            assert sample["prompt_ids"] == inputs["input_ids"][0].tolist()
            expected = logits.log_softmax(-1)[sample["response_ids"]].tolist()
            assert sample["log_probs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("truncation", ["error", "left", "middle", "right"])
def test_the_models_processor_counts_and_no_image_is_cut(train, model, tmp_path, truncation):
    pictures = [vision.picture(0, (32 * tokens, 32)) for tokens in (6, 7)]
    fitting, longer = (prompt_inputs(model, it)["input_ids"].shape[1] for it in pictures)
    assert longer == fitting + 1
    file = write_rows(tmp_path / "rows.parquet", [row(vision.encoded(it)) for it in pictures])
    settings = [f"data.train_files={file}", "data.val_files=[]", f"data.truncation={truncation}"]
    settings += ["data.train_batch_size=1", "actor.ppo_mini_batch_size=1", "--dry-run"]
    settings.append(f"data.max_prompt_length={fitting}")
    assert f"row 2: column `prompt` has {longer} tokens" in train(*settings, status=1).err
    run = train(*settings, "data.filter_overlong_prompts=true")
    assert "1 image of 6 tokens on average; 1 dropped" in run.out + run.err


def test_a_dry_run_names_each_row_whose_image_is_missing_or_broken(train, tmp_path):
    whole = vision.encoded(PICTURES[0])
    for name, content in [("good", whole), ("cut", whole[:-2000]), ("page", b"<html>")]:
        (tmp_path / f"{name}.png").write_bytes(content)
    rows = [row(f"{name}.png") for name in ["good", "gone", "cut", "page"]]
    file = write_rows(tmp_path / "rows.jsonl", [*rows, row("good.png", question="What?")])
    errors = train(f"data.train_files={file}", "--dry-run", status=1).err
    causes = ["cannot read", "cannot be decoded", "is not an image"]
    for number, cause in enumerate(causes, 2):
        assert f"{file}, row {number}: column `images` has an unusable image 1: {cause}" in errors
    assert f"{file}, row 5: column `prompt` does not match" in errors
    assert "row 1" not in errors


def test_a_resume_notices_that_a_path_leads_to_another_image(train, tmp_path):
    def save(order):
        for name, number in enumerate(order):
            PICTURES[number].save(tmp_path / f"{name}.png")

    data = write_rows(tmp_path / "rows.jsonl", [row(f"{n}.png", n) for n in range(4)])
    settings = [f"data.train_files={data}", "data.val_files=[]", "data.max_response_length=2"]
    save([0, 1, 2, 3])
    train(*settings)
    save([0, 1, 2, 3])
    assert "already finished" in train(*settings).err
    save([0, 1, 3, 2])
    changed = "an image or a video that the training data names has changed"
    assert changed in train(*settings, status=1).err


@pytest.mark.slow
def test_images_are_decoded_once_and_a_resumed_run_reads_the_same(train, tmp_path, monkeypatch):
    from ferl._media import processor

    decoded, open_image = [], processor.open_image
    monkeypatch.setattr(processor, "open_image", lambda it: decoded.append(it) or open_image(it))
    files = [vision.encoded(vision.picture(seed)) for seed in range(16)]
    data = write_rows(tmp_path / "rows.parquet", [row(it, n) for n, it in enumerate(files)])
    settings = [f"data.train_files={data}", "data.val_files=[]"]
    whole = train(*settings, steps(3), name="whole")
    drawn = {files[int(sample["gts"])] for step in (1, 2, 3) for sample in whole.samples(step)}
    assert sorted(decoded) == sorted(drawn)
    train(*settings)
    assert_same_weights(train(*settings, steps(3)), whole)


def test_an_sft_step_on_several_turns_with_images(cli, model, device, tmp_path):
    def conversation(question, turns: int) -> list[dict]:
        turn = [{"role": "user", "content": question}, {"role": "assistant", "content": "A plus"}]
        return turn * turns

    shown = [PICTURES[:1], PICTURES[1:2], PICTURES[1:]]
    rows = [
        {"messages": conversation(QUESTION, len(images)), "photos": [*map(vision.encoded, images)]}
        for images in shown
    ]
    file = write_rows(tmp_path / "sft.parquet", rows)
    settings = [f"model.path={model}", f"data.train_files={file}", f"data.val_files={file}"]
    settings += ["data.image_key=photos", "data.train_batch_size=3", "optim.lr=1e-3", steps(1)]
    settings += [f"trainer.device={device}", "engine.dtype=float32"]
    output = cli("sft", *settings, f"trainer.default_local_dir={tmp_path / 'run'}")
    run = Run(output.out, output.err, tmp_path / "run")

    learner = oracle.Learner(oracle.load(model, AutoModelForImageTextToText))
    answer = AutoProcessor.from_pretrained(model).tokenizer.encode("A plus<|im_end|>")
    batch = [inputs_of(model, conversation(PARTS, len(images)), images) for images in shown]

    def loss() -> torch.Tensor:
        losses = []
        for inputs in batch:
            ids = inputs["input_ids"][0]
            logits = learner.model(**inputs).logits[0, :-1]
            tokens = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
            starts = (at for at in range(len(ids)) if ids[at:][: len(answer)].tolist() == answer)
            losses += [tokens[start - 1 :][: len(answer)] for start in starts]
        assert len(losses) == 5
        return torch.cat(losses).mean()

    before = loss()
    learner.update(before, loss=before)
    learner.assert_metrics(run.metrics[1], "train")
    assert run.metrics[1]["val/loss"] == pytest.approx(loss().item(), rel=1e-3)
