"""A GRPO step on rows with images and videos, and the same step in transformers.

Nothing here takes ferl's word for what a sample saw. That follows from its row, and from the text
of its tool turns.
"""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from support import oracle, vision
from support.data import make_row, write_rows
from support.runs import Run, read_tensors

# The pictures' sizes in tokens. The first two are alike, and the last four are a video's frames.
SIZES = [(3, 2), (3, 2), (2, 4), (5, 3), *[(3, 2)] * 4]
FRAMES = range(4, 8)
FPS = 2


@dataclass(frozen=True)
class Row:
    text: str
    images: tuple[int, ...] = ()
    agent: str = "single_turn_agent"

    @property
    def has_video(self) -> bool:
        return "<video>" in self.text

    def content(self) -> list[dict]:
        pieces = filter(None, re.split("(<image>|<video>)", self.text))
        marker = {"<image>": {"type": "image"}, "<video>": {"type": "video"}}
        return [marker.get(piece, {"type": "text", "text": piece}) for piece in pieces]


class Scene:
    """A model, and a dataset of `rows` that is written to `folder`."""

    def __init__(self, model: Path, rows: list[Row], folder: Path):
        self.model, self.rows, self.folder = model, rows, folder
        self.processor = AutoProcessor.from_pretrained(model)
        # Whole tokens, so that resizing twice, as verl does, is the same as resizing once.
        self.side = 32 if getattr(self.processor.image_processor, "patch_size", 0) == 16 else 28
        self.pictures = [
            vision.picture(seed, (width * self.side, height * self.side))
            for seed, (width, height) in enumerate(SIZES)
        ]
        for number, picture in enumerate(self.pictures):
            picture.save(folder / f"{number}.png")
        write_rows(folder / "rows.jsonl", [self._stored(*row) for row in enumerate(rows)])

    def _stored(self, index: int, row: Row) -> dict:
        video = {"video": [f"{number}.png" for number in FRAMES], "min_pixels": self.side**2}
        return make_row(index, [{"role": "user", "content": row.text}]) | {
            "images": [f"{number}.png" for number in row.images],
            "videos": [video] * row.has_video,
            "agent_name": row.agent,
        }

    def settings(self) -> list[str]:
        return [
            f"model.path={self.model}",
            f"data.train_files={self.folder / 'rows.jsonl'}",
            f"data.train_batch_size={len(self.rows)}",
            f"actor.ppo_mini_batch_size={len(self.rows)}",
            f"rollout.multi_turn.function_tool_path={Path(__file__).with_name('album.py')}",
            "rollout.multi_turn.format=hermes",
            "rollout.n=3",
            "data.max_prompt_length=400",
            "data.max_response_length=150",
            # AdamW's first moments are then a tenth of the gradient.
            "actor.optim.clip_grad=1e9",
        ]

    def _process(self, text: str, images: list[Image.Image], has_video: bool) -> dict:
        media = {"images": [images]} if images else {}
        if has_video:
            timing = {"fps": FPS, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
            media |= {"videos": [[self.pictures[number] for number in FRAMES]]}
            media |= {"video_metadata": [timing], "do_sample_frames": False}
            media |= {"cap_pixels_per_frame": False}
        return self.processor(text=[text], **media, add_special_tokens=False, return_tensors="pt")

    def prompt_ids(self, row: Row) -> list[int]:
        tools = [{"function": {"name": "add"}}] if row.agent == "tool_agent" else None
        text = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": row.content()}],
            tools=tools,
            chat_template=self.processor.chat_template,
            tokenize=False,
            add_generation_prompt=True,
        )
        images = [self.pictures[number] for number in row.images]
        return self._process(text, images, row.has_video)["input_ids"][0].tolist()

    def shown_by_tools(self, sample: dict) -> list[int]:
        turns = self.processor.batch_decode(oracle.runs(sample, 0))
        return [int(number) for number in re.findall(r"Picture (\d)\.", "".join(turns))]

    def assert_ids(self, sample: dict) -> None:
        assert sample["prompt_ids"] == self.prompt_ids(self.rows[int(sample["gts"])])
        observed = _spelt([token for turn in oracle.runs(sample, 0) for token in turn])
        for number in self.shown_by_tools(sample):
            expanded = self._process(self.processor.image_token, [self.pictures[number]], False)
            _, found, observed = observed.partition(_spelt(expanded["input_ids"][0].tolist()))
            assert found

    def with_inputs(self, sample: dict, config) -> dict:
        """Adds the `inputs` of transformers' forward pass."""
        row = self.rows[int(sample["gts"])]
        images = [self.pictures[number] for number in (*row.images, *self.shown_by_tools(sample))]
        markers = self.processor.image_token * len(images)
        markers += self.processor.video_token if row.has_video else ""
        inputs = dict(self._process(markers + ".", images, row.has_video))
        del inputs["attention_mask"]
        ids = torch.tensor([sample["prompt_ids"] + sample["response_ids"]])
        sampled = torch.tensor([[0] * len(sample["prompt_ids"]) + sample["response_mask"]]).bool()
        kinds = (ids == config.image_token_id) + 2 * (ids == getattr(config, "video_token_id", -1))
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = kinds * ~sampled
        # A placeholder that was sampled is text, so it goes by another id: see `load`.
        inputs["input_ids"] = torch.where(sampled & (kinds > 0), -ids, ids)
        return sample | {"inputs": inputs}

    def assert_step(self, run: Run, *, trains_tower: bool = True) -> None:
        """The ids, the sampler's and the learner's log-probs, and each weight's gradient."""
        model = load(self.model)
        samples = [self.with_inputs(sample, model.config) for sample in run.samples()]
        assert len(samples) == 3 * len(self.rows)
        for sample in samples:
            self.assert_ids(sample)
        losses = []
        for sample in oracle.with_grpo_advantages(samples):
            log_probs = oracle.log_probs(model, sample)
            sampled = oracle.own(sample, lambda part: part["log_probs"])
            torch.testing.assert_close(sampled, log_probs.detach(), atol=1e-4, rtol=0)
            losses.append(oracle.clipped_loss(log_probs - log_probs.detach(), sample["advantage"]))
        assert run.metrics[1]["training/rollout_probs_diff_max"] < 1e-5
        oracle.aggregate(losses).backward()
        _assert_gradients(model, load(self._moments(run)), trains_tower)
        assert read_tensors(run.model()).keys() == read_tensors(self.model).keys()

    def _moments(self, run: Run) -> Path:
        """A model whose weights are the gradient, so that transformers undoes their stored form."""
        folder = shutil.copytree(run.model(), run.folder / "moments")
        moments = load_file(run.checkpoint() / "actor" / "optimizer.safetensors")
        gradients = {
            name: 10 * moments.get(f"{name}.exp_avg", torch.zeros_like(weight))
            for name, weight in read_tensors(folder).items()
        }
        save_file(gradients, folder / "model.safetensors", {"format": "pt"})
        return folder


def load(folder: Path):
    """In this model, a negative id has the embedding of the positive one, and is never an image."""
    model = oracle.load(folder, AutoModelForImageTextToText)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].abs())
    return model


def _assert_gradients(model, found, trains_tower: bool) -> None:
    text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    whole = torch.stack([w.grad.norm() for w in model.parameters() if w.grad is not None]).norm()
    for name, weight in model.named_parameters():
        is_trained = weight.grad is not None and (trains_tower or weight in text)
        expected = weight.grad if is_trained else torch.zeros_like(weight)
        # Some gradients, such as that of the keys' bias, are nothing but rounding.
        error = (found.get_parameter(name) - expected).norm() / (expected.norm() + 1e-3 * whole)
        assert error < 1e-3, name
    tower = [w.grad.norm() for w in model.parameters() if w not in text and w.grad is not None]
    assert torch.stack(tower).norm() > 0.01 * whole


def _spelt(ids: list[int]) -> str:
    return "".join(f"[{token}]" for token in ids)
