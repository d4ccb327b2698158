"""Tiny random models that read images, with their processors, stored as on the hub.

They have the tokens of `families`' models, so they call a tool in about one token of six. Their
own markers come after those. The `vision_model` fixture writes each once.
"""

import io
import json
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForImageTextToText

from support import callers, families, tiny
from support.runs import read_tensors

FIRST_MARKER = families.VOCABULARY
HIDDEN = tiny.SHAPE["hidden_size"]
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass
class Family:
    text: dict
    config: dict
    markers: list[str]
    template: str
    # The processor's files, by name.
    files: dict[str, dict]
    tokenizer: dict = field(default_factory=dict)


def marker_ids(markers: list[str], **fields: str) -> dict[str, int]:
    return {name: FIRST_MARKER + markers.index(marker) for name, marker in fields.items()}


QWEN_MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
QWEN_TEMPLATE = (tiny.TEMPLATES / "qwen_vl.jinja").read_text()


def qwen(text: dict, vision: dict, files: dict, tied: bool) -> Family:
    markers = list(QWEN_MARKERS.values())
    config = {"vision_config": vision, "tie_word_embeddings": tied}
    config |= marker_ids(markers, **QWEN_MARKERS)
    return Family(text | {"tie_word_embeddings": tied}, config, markers, QWEN_TEMPLATE, files)


def qwen2(processor: str, vision: dict, tied: bool) -> Family:
    """An image has 4 to 36 tokens of 28 x 28 pixels."""
    text = {"rope_theta": 1000.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    images = {"processor_class": processor, "image_processor_type": "Qwen2VLImageProcessor"}
    images |= {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2, **CLIP}
    images |= {"min_pixels": 4 * 28**2, "max_pixels": 36 * 28**2}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 14, **vision}
    return qwen(text, vision, {"preprocessor_config.json": images}, tied)


def qwen3(text: dict, deepstack: list[int], sections: list[int], tied: bool, **rope) -> Family:
    """An image has 4 to 36 tokens of 32 x 32 pixels, and a video up to 72."""
    rope |= {"rope_type": "default", "rope_theta": 100.0}
    rope |= {"mrope_section": sections, "mrope_interleaved": True}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"patch_size": 16, "out_hidden_size": HIDDEN, "num_position_embeddings": 16}
    vision |= {"deepstack_visual_indexes": deepstack}
    both = {"processor_class": "Qwen3VLProcessor", **HALVES}
    both |= {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    images = {"image_processor_type": "Qwen2VLImageProcessorFast"}
    images["size"] = {"shortest_edge": 4 * 32**2, "longest_edge": 36 * 32**2}
    videos = {"video_processor_type": "Qwen3VLVideoProcessor"}
    videos["size"] = {"shortest_edge": 4 * 32**2, "longest_edge": 2 * 72 * 32**2}
    files = {
        "preprocessor_config.json": both | images,
        "video_preprocessor_config.json": both | videos,
    }
    return qwen(text | {"rope_parameters": rope}, vision, files, tied)


def siglip(image_size: int, patch_size: int, layers: int = 2) -> dict:
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return shape | {"num_hidden_layers": layers, "image_size": image_size, "patch_size": patch_size}


def smol(processor: str, **images) -> Family:
    """An image becomes up to 2 x 2 tiles and then the whole picture, each of 4 tokens."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    markers = ["<end_of_utterance>", "<fake_token_around_image>", "<image>", "<global-img>", *tiles]
    config = {"vision_config": siglip(32, 8), "scale_factor": 2, "tie_word_embeddings": False}
    config |= marker_ids(markers, image_token_id="<image>")
    named = {"processor_class": f"{processor}Processor"}
    images |= {"image_processor_type": f"{processor}ImageProcessor", "resample": 1, **HALVES}
    images |= {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    files = {
        "preprocessor_config.json": named | images | {"do_image_splitting": True},
        "processor_config.json": named | {"image_seq_len": 4},
    }
    template = (tiny.TEMPLATES / "smolvlm.jinja").read_text()
    text = {"model_type": "llama", "rope_theta": 1000.0}
    return Family(text, config, markers, template, files, {"eos_token": markers[0]})


def with_marker(marker: str) -> str:
    """Qwen's template, with `marker` for an image."""
    return QWEN_TEMPLATE.replace("<|vision_start|><|' + part.type + '_pad|><|vision_end|>", marker)


def llava() -> Family:
    """An image has 9 tokens."""
    vision = {"model_type": "clip_vision_model", **siglip(42, 14, layers=3)}
    config = {"vision_config": vision, "image_seq_length": 9, "image_token_index": FIRST_MARKER}
    named = {"processor_class": "LlavaProcessor"}
    images = {"image_processor_type": "CLIPImageProcessor", **CLIP}
    images |= {"size": {"shortest_edge": 42}, "crop_size": {"height": 42, "width": 42}}
    tokens = {"image_token": "<image>", "patch_size": 14, "num_additional_image_tokens": 1}
    tokens["vision_feature_select_strategy"] = "default"
    files = {"preprocessor_config.json": named | images, "processor_config.json": named | tokens}
    return Family({"model_type": "llama"}, config, ["<image>"], with_marker("<image>\\n"), files)


def gemma3() -> Family:
    """An image has 4 tokens, which all see each other."""
    roles = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    markers = list(roles.values())
    config = {"vision_config": siglip(56, 14), "mm_tokens_per_image": 4}
    config |= marker_ids(markers, **{f"{role}_token_index": text for role, text in roles.items()})
    named = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}}
    files = {"preprocessor_config.json": named | images | HALVES, "processor_config.json": named}
    tokens = {"extra_special_tokens": {f"{role}_token": text for role, text in roles.items()}}
    return Family(families.GEMMA3, config, markers, with_marker(markers[0]), files, tokens)


def idefics2() -> Family:
    """An image has 4 tokens between two markers, which it shares with any image next to it."""
    markers = ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]
    resampler = {"hidden_size": HIDDEN, "resampler_n_latents": 4, "resampler_head_dim": 8}
    config = {"vision_config": siglip(56, 14), "perceiver_config": resampler}
    config["image_token_id"] = FIRST_MARKER
    named = {"processor_class": "Idefics2Processor"}
    files = {
        "preprocessor_config.json": named | {"image_processor_type": "Idefics2ImageProcessor"},
        "processor_config.json": named | {"image_seq_len": 4},
    }
    return Family({"model_type": "mistral"}, config, markers, with_marker(markers[0]), files)


def internvl() -> Family:
    """An image becomes up to 4 tiles and a thumbnail, each of 4 tokens."""
    roles = {"context_image": "<IMG_CONTEXT>", "start_image": "<img>", "end_image": "</img>"}
    roles["video"] = "<video>"
    config = {"vision_config": siglip(56, 14, layers=3), "image_token_id": FIRST_MARKER}
    named = {"processor_class": "InternVLProcessor", "size": {"height": 56, "width": 56}}
    images = {"image_processor_type": "GotOcr2ImageProcessor", "max_patches": 4}
    files = {
        "preprocessor_config.json": named | images,
        "video_preprocessor_config.json": {"video_processor_type": "InternVLVideoProcessor"},
        "processor_config.json": {"image_seq_length": 4},
    }
    tokens = {"extra_special_tokens": {f"{role}_token": text for role, text in roles.items()}}
    markers = list(roles.values())
    return Family({"model_type": "qwen2"}, config, markers, with_marker(markers[0]), files, tokens)


def mistral3() -> Family:
    """A token covers 28 x 28 pixels, and a marker follows each row of them."""
    markers = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    vision = {"model_type": "pixtral", **siglip(140, 14)}
    config = {"vision_config": vision, "image_token_index": FIRST_MARKER}
    named = {"processor_class": "PixtralProcessor", "patch_size": 14}
    images = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 140}}
    files = {
        "preprocessor_config.json": named | images,
        "processor_config.json": named | {"spatial_merge_size": 2},
    }
    text = {"model_type": "mistral", "sliding_window": None}
    return Family(text, config, markers, with_marker(markers[0]), files)


def glm4v() -> Family:
    """M-RoPE turns half of each head. A token covers 28 x 28 pixels."""
    roles = {"image": "<|image|>", "video": "<|video|>"}
    for kind in ("image", "video"):
        roles |= {f"{kind}_start": f"<|begin_of_{kind}|>", f"{kind}_end": f"<|end_of_{kind}|>"}
    markers = list(roles.values())
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    config = {"vision_config": vision | {"image_size": 56, "out_hidden_size": HIDDEN}}
    config |= marker_ids(markers, **{f"{role}_token_id": text for role, text in roles.items()})
    images = {"processor_class": "Glm4vProcessor", "image_processor_type": "Glm4vImageProcessor"}
    images["size"] = {"shortest_edge": 8 * 28**2, "longest_edge": 72 * 28**2}
    rope = {"rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    template = with_marker("<|begin_of_image|><|image|><|end_of_image|>")
    files = {"preprocessor_config.json": images}
    return Family({"rope_parameters": rope}, config, markers, template, files)


# A window is 2 x 2 tokens, so most images have several.
WINDOWED = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": HIDDEN}
WINDOWED |= {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
DENSE = {"num_hidden_layers": 3, "head_dim": 16}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
PARTIAL = {"deepstack": [], "sections": [2, 1, 1], "partial_rotary_factor": 0.5}
FAMILIES = {
    "qwen2_vl": qwen2("Qwen2VLProcessor", {"embed_dim": 16, "hidden_size": HIDDEN}, tied=False),
    "qwen2_5_vl": qwen2("Qwen2_5_VLProcessor", WINDOWED, tied=True),
    "qwen3_vl": qwen3(DENSE, deepstack=[0, 1], sections=[4, 2, 2], tied=True),
    "qwen3_vl_moe": qwen3(DENSE | EXPERTS, deepstack=[0, 1], sections=[4, 2, 2], tied=False),
    "qwen3_5": qwen3(families.HYBRID, tied=True, **PARTIAL),
    "qwen3_5_moe": qwen3(families.HYBRID | families.SHARED_EXPERT, tied=False, **PARTIAL),
    "idefics3": smol("Idefics3"),
    "smolvlm": smol(
        "SmolVLM", video_sampling={"fps": 1, "max_frames": 8, "video_size": {"longest_edge": 32}}
    ),
    "llava": llava(),
    "idefics2": idefics2(),
    "internvl": internvl(),
    "mistral3": mistral3(),
    "glm4v": glm4v(),
    "gemma3": gemma3(),
}


def write_model(folder: Path, name: str, seed: int = 0, **fields) -> Path:
    """`fields` replace those of the language model's config."""
    family = FAMILIES[name]
    text = tiny.SHAPE | {"vocab_size": FIRST_MARKER + len(family.markers)} | family.text | fields
    # The Qwen2 families keep their language model's fields at the top.
    flat = name.startswith("qwen2")
    config = {"model_type": name} | (text if flat else {"text_config": text}) | family.config
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**deepcopy(config)))
    tiny.randomise(model)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 3:  # A patch embedding, whose fan-in is more than its last axis.
                weight.normal_(std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    if flat:
        write_json(folder / "config.json", config | {"architectures": [type(model).__name__]})
    if name == "qwen3_vl_moe":
        store_experts_by_input(folder, model)
    write_processor(folder, family)
    return folder


def store_experts_by_input(folder: Path, model: torch.nn.Module) -> None:
    """The released checkpoints have their experts as [experts, inputs, outputs]."""
    weights = model.state_dict().items()
    experts = {name: weight.mT.contiguous() for name, weight in weights if ".experts." in name}
    save_file(read_tensors(folder) | experts, folder / "model.safetensors", {"format": "pt"})


def write_processor(folder: Path, family: Family) -> None:
    tokenizer = tiny.make_tokenizer("qwen3")
    tokenizer.add_tokens([AddedToken(phrase, normalized=False) for phrase in callers.SUMS])
    tokenizer.add_special_tokens(family.markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", **family.tokenizer}
    template = {"chat_template": family.template}
    endings = sorted({*tiny.EOS_IDS, tokenizer.token_to_id(config["eos_token"])})
    files = {"tokenizer_config.json": config | template, "chat_template.json": template}
    files["generation_config.json"] = {"eos_token_id": endings}
    for file, content in (files | family.files).items():
        write_json(folder / file, content)


def write_json(file: Path, content: dict) -> None:
    file.write_text(json.dumps(content))


def picture(seed: int, size: tuple[int, int] = (96, 64)) -> Image.Image:
    """Noise over patches of colour, for detail at any scale. `size` is (width, height)."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(0, 192, (4, 4, 3), np.uint8))
    noise = random.integers(0, 64, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(np.asarray(patches.resize(size, Image.Resampling.NEAREST)) + noise)


def encoded(image: Image.Image, format: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_video(file: Path, frames: list[Image.Image], fps: int = 4) -> Path:
    """Lossless, so that decoding gives `frames` again. `file` ends in `.mkv` or `.avi`."""
    import av

    with av.open(str(file), "w") as container:
        stream = container.add_stream("ffv1", rate=fps)
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, "bgr0"
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return file
