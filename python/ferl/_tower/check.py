"""The start-up check on images, for a model whose language model runs through transformers.

The model's own processor reads two pictures. ferl takes them one at a time, as it does in a run,
and transformers' whole model takes all that the processor makes of the prompt.
"""

import io
import json
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import PreTrainedModel

from .._errors import FerlError
from .._media.layouts import Layout
from .._media.loading import load_processor
from .._media.processor import Processor
from .._media.resizing import fit_image
from .._transformers.building import offline, parse
from .._transformers.check import SIZES, Prompt, Trial, compare
from .._transformers.refusals import Refusal, failing
from .._transformers.shrinking import SPECIAL_ID, shrunken_model
from .._transformers.verdicts import Verdict, remembered

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_SMALL_FILES = (".json", ".jinja", ".txt", ".model")
_PICTURES = ((112, 56), (56, 56))
"""Width and height. Few tiles fit these shapes, and the first tells rows from columns."""


def check(folder: Path, config: str) -> None:
    """Refuses a model whose results on images would not be transformers'."""
    files = [folder / name for name in _PROCESSOR_FILES if (folder / name).exists()]
    key = repr((config, [file.read_bytes() for file in files]))
    with offline():
        if cause := remembered(key, lambda: _verdict(folder, config, files)):
            raise Refusal(cause)


def _verdict(folder: Path, config: str, files: list[Path]) -> Verdict:
    fields = json.loads(config)
    prompt, images = _read_pictures(folder)

    def trial_for(model: PreTrainedModel, saved: Path) -> Trial:
        for file in files:
            shutil.copy(file, saved)
        special = dict(zip(_special_ids(parse(fields)), _special_ids(model.config), strict=True))
        ordinary = sorted(set(range(SIZES.vocabulary)) - set(special.values()))

        def small(token: int) -> int:
            return special.get(token, ordinary[token % len(ordinary)])

        ids = list(map(small, prompt.ids))
        shown = [(it._replace(placeholder=small(it.placeholder)), file) for it, file in images]
        # Given pixels, transformers would take a sampled placeholder for a part of an image.
        prompts = [prompt._replace(ids=ids), Prompt(ordinary[5:14])]
        return Trial(prompts, shown, unsampled=list(special.values()))

    try:
        return compare(partial(shrunken_model, fields, SIZES), trial_for)
    except Refusal as refusal:
        return refusal.cause


def _read_pictures(folder: Path) -> tuple[Prompt, list[tuple[Layout, bytes]]]:
    """A prompt as the processor reads it whole, and its images as ferl has them."""
    files = {it.name: it.read_bytes() for it in folder.iterdir() if it.suffix in _SMALL_FILES}
    ours, theirs = Processor(str(folder), files, ()), load_processor(str(folder), files, ())
    random, images, pictures = np.random.default_rng(0), [], []
    for width, height in _PICTURES:
        picture = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        picture.save(file := io.BytesIO(), "PNG")
        try:
            layout, _, tensors, _ = ours.process("image", [file.getvalue()], "{}")
        except FerlError as error:
            raise Refusal(f"given a plain picture, {error.problems[0].cause}") from error
        images.append((layout, tensors))
        pictures.append(fit_image(picture, {}, theirs))

    def read(template: str) -> Prompt:
        text = template.format(*[theirs.image_token] * len(pictures))
        with failing("its processor fails on two images in one prompt"):
            inputs = theirs(
                text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"
            )
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        text = template.format(*(layout.text for layout, _ in images))
        if theirs.tokenizer.encode(text, add_special_tokens=False, verbose=False) != ids:
            raise Refusal(
                "the tokens that its processor writes for an image depend on their context"
            )
        return Prompt(ids, inputs)

    read("{}{}")
    return read("Is {} in\n{}? Say so."), images


def _special_ids(config: Any) -> list[int]:
    """The ids that the model itself looks for."""
    fields = sorted(config.to_dict().items())
    return [it for name, it in fields if re.search(SPECIAL_ID, name) and isinstance(it, int)]
