"""Random Qwen-VL models, and prompts with images. Importing this needs no package for images."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .shape import Shape, Sizes
from .workload import Row, Workload

# They take the ids from 1 on, which end a response. So none that is sampled is read as an image's.
MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['content'] is string %}{{ message['content'] }} "
    "{% else %}{% for part in message['content'] %}{% if part['type'] == 'text' %}"
    "{{ part['text'] }} {% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}"
)
# A visual token is a square of this many patches a side.
MERGE = 2


@dataclass(frozen=True)
class VisionShape(Shape):
    """Qwen2_5_VL, whose tower attends within windows, or Qwen3VL, whose tower feeds two layers."""

    # The heads of each of the tower's two blocks, and their width.
    tower_heads: tuple[int, int] = (16, 80)

    @property
    def _is_qwen3(self) -> bool:
        return self.family == "Qwen3VL"

    @property
    def patch(self) -> int:
        """Its side, in pixels."""
        return 16 if self._is_qwen3 else 14

    def _config(self) -> dict[str, Any]:
        count, width = self.tower_heads
        tower: dict[str, Any] = {
            "depth": 2,
            "num_heads": count,
            "hidden_size": count * width,
            "intermediate_size": 2 * count * width,
            "out_hidden_size": self.hidden,
            "patch_size": self.patch,
        }
        tower |= {"deepstack_visual_indexes" if self._is_qwen3 else "fullatt_block_indexes": [1]}
        # Under a small theta, the frequencies of rows and columns turn far within one image.
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 1000.0}
        rope |= {"mrope_interleaved": True} if self._is_qwen3 else {}
        eighths = (4, 2, 2) if self._is_qwen3 else (2, 3, 3)
        rope["mrope_section"] = [self.heads[2] // 2 * part // 8 for part in eighths]
        outer = ("model_type", "architectures", "rope_theta", "rope_scaling")
        text = {name: value for name, value in super()._config().items() if name not in outer}
        return {name: token for token, name in enumerate(MARKERS, 1)} | {
            "model_type": "qwen3_vl" if self._is_qwen3 else "qwen2_5_vl",
            "architectures": [f"{self.family}ForConditionalGeneration"],
            "tie_word_embeddings": self.is_tied,
            "text_config": text | {"rope_parameters": rope, "bos_token_id": None},
            "vision_config": tower,
        }

    def _sizes(self) -> Sizes:
        from transformers import AutoConfig, AutoModelForImageTextToText

        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**self._config()))
        return {name: tuple(weight.shape) for name, weight in model.named_parameters()}

    def _write_tokenizer(self, folder: Path) -> None:
        self._write_words(folder, TEMPLATE, list(MARKERS.values()))
        settings = {
            "processor_class": f"{self.family}Processor",
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": self.patch,
            "merge_size": MERGE,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))


@dataclass(frozen=True)
class VisionWorkload(Workload):
    """`prompt_tokens` counts only text, and prompts of one length have the same text."""

    shape: VisionShape
    # The width and the height of each image of each prompt, in tokens.
    images: tuple[tuple[tuple[int, int], ...], ...] = ()

    @property
    def longest_prompt(self) -> int:
        return max(
            text + sum(width * height + 2 for width, height in images)
            for text, images in zip(self.prompt_tokens, self.images, strict=True)
        )

    def prompt_ids(self) -> list[list[int]]:
        by_length = {len(ids): ids for ids in super().prompt_ids()}
        return [by_length[length] for length in self.prompt_tokens]

    def _pictures(self, row: int) -> list[Any]:
        """Each token has a colour of its own, which fades into its neighbours'."""
        from PIL import Image

        draw, side = random.Random(row).randbytes, MERGE * self.shape.patch
        return [
            Image.frombytes("RGB", (w, h), draw(3 * w * h)).resize((side * w, side * h))
            for w, h in self.images[row]
        ]

    def rows(self, folder: Path) -> list[Row]:
        rows = super().rows(folder)
        for index, row in enumerate(rows):
            pictures = {
                f"{folder}/{index}-{n}.png": it for n, it in enumerate(self._pictures(index))
            }
            for path, picture in pictures.items():
                picture.save(path, compress_level=0)
            # Text comes before the first image, between each two and after the last.
            words = row["prompt"].split()
            content = " <image> ".join(
                " ".join(words[n :: len(pictures) + 1]) for n in range(len(pictures) + 1)
            )
            row |= {"prompt": [{"role": "user", "content": content}], "images": list(pictures)}
        return rows

    def tower_inputs(self, folder: Path) -> list[dict[str, torch.Tensor]]:
        from transformers import AutoImageProcessor

        process = AutoImageProcessor.from_pretrained(folder)
        every = map(self._pictures, range(len(self.images)))
        return [dict(process(it, return_tensors="pt")) if it else {} for it in every]
