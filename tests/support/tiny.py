"""Tiny random models of each family, with one byte-level tokenizer."""

import json
import shutil
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from support.data import question

FAMILIES = ["llama", "qwen2", "qwen3"]
TEMPLATES = Path(__file__).parent / "templates"

# With this many ways to end, a random model's responses are a dozen tokens long on average.
ENDINGS = ["<|endoftext|>", "<|im_end|>", "<|eot_id|>", *(f"<|stop_{i}|>" for i in range(21))]
EOS_IDS = range(len(ENDINGS))
MARKERS = ["<|im_start|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
VOCABULARY = 320
# The embeddings of the Qwen2 model that have no token.
PADDING_IDS = list(range(VOCABULARY, VOCABULARY + 7))

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "torch_dtype": "float32",
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 0,
}
# Enough for several tiles and tasks of the CPU's GEMM.
WIDE = {"hidden_size": 200, "intermediate_size": 330}
CONFIGS = {
    "llama": {
        "tie_word_embeddings": False,
        "rope_theta": 500.0,
        # Of the eight frequencies, these bounds keep two, blend two and stretch four.
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 96,
        },
    },
    # Like the real one, it has more embeddings than its tokenizer has tokens.
    "qwen2": {"tie_word_embeddings": True, "rope_theta": 1000.0, "vocab_size": PADDING_IDS[-1] + 1},
    "qwen3": {"tie_word_embeddings": False, "rope_theta": 10000.0, "head_dim": 32},
}


def make_tokenizer(family: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=ENDINGS + MARKERS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        [f"system user assistant {question(i)}" for i in range(9)], trainer
    )
    if family == "llama":
        # The template writes this token too, and a prompt must not get it twice.
        bos = "<|begin_of_text|>"
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    return tokenizer


def write_tokenizer(folder: Path, family: str) -> None:
    make_tokenizer(family).save(str(folder / "tokenizer.json"))
    template = (TEMPLATES / f"{family}.jinja").read_text()
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin_of_text|>" if family == "llama" else None,
        "eos_token": "<|eot_id|>" if family == "llama" else "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "clean_up_tokenization_spaces": False,
    }
    # The hub has templates in both places.
    if family == "qwen3":
        (folder / "chat_template.jinja").write_text(template)
    else:
        config["chat_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@torch.no_grad()
def randomise(model: torch.nn.Module) -> None:
    """The usual initialisation would hide a forgotten norm weight, bias or position."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.6, 1.4)
        elif name.endswith("A_log"):  # States that last from one token to hundreds.
            weight.uniform_(-5, 0.5)
        elif weight.ndim == 1:
            weight.normal_(std=0.3)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)


def write_model(folder: Path, family: str, kind=AutoModelForCausalLM, seed=0, **fields) -> Path:
    torch.manual_seed(seed)
    config = {"model_type": family, **SHAPE, **CONFIGS[family], **fields}
    model = kind.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    randomise(model)
    model.save_pretrained(folder, max_shard_size="150KB" if family == "llama" else "1GB")
    # Most of the hub has the config format of transformers 4. Qwen3 keeps the newer one.
    if family != "qwen3" and kind is AutoModelForCausalLM:
        config["architectures"] = [type(model).__name__]
        (folder / "config.json").write_text(json.dumps(config))
    # Id 0 is declared by config.json alone, and most others by this file alone.
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(EOS_IDS[1:])}))
    write_tokenizer(folder, family)
    return folder


@torch.no_grad()
def write_script(folder: Path, successors: dict[int, int]) -> None:
    """Gives a model with an untied head the weights by which its last token decides its next."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    for axis, (last, following) in enumerate(successors.items()):
        model.model.embed_tokens.weight[last, axis] = 1
        model.lm_head.weight[following, axis] = 10
    model.save_pretrained(folder)


def without_weights(model: Path, folder: Path, **fields) -> Path:
    """A copy whose weights cannot be read, and whose config has `fields` changed."""
    shutil.copytree(model, folder)
    for file in folder.glob("*.safetensors"):
        file.write_bytes(b"not a tensor")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return folder


def load_tokenizer(folder: Path | str):
    return PreTrainedTokenizerFast.from_pretrained(folder)
