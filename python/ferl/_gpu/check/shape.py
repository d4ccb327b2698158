"""Random models in Hugging Face's format. Word `tN` is token N."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }} "
    "{% if message['role'] == 'assistant' %}{{ eos_token }} {% endif %}{% endfor %}"
)
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

# Of tensors, by their names.
Sizes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shape:
    # As the names of transformers' classes begin: Llama, Qwen2, Qwen3, or a subclass's own.
    family: str
    vocabulary: int
    hidden: int
    feed_forward: int
    layers: int
    # Query heads, key/value heads, and their width.
    heads: tuple[int, int, int]
    is_tied: bool = True

    @property
    def layer_parameters(self) -> int:
        """Those of one layer's matrices."""
        query, key_value, width = self.heads
        return self.hidden * (2 * (query + key_value) * width + 3 * self.feed_forward)

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def kv_bytes(self) -> int:
        """One token's keys and values in one layer, in bf16."""
        _, key_value, width = self.heads
        return 2 * 2 * key_value * width

    def write(self, folder: Path, device: str, stop_tokens: int = 1) -> Path:
        """A model in bf16, for which the first `stop_tokens` ids end a response."""
        self.write_config(folder, stop_tokens)
        torch.manual_seed(0)
        weights = {
            name: self._randomise(
                name, torch.empty(size, dtype=torch.bfloat16, device=device)
            ).cpu()
            for name, size in self._sizes().items()
        }
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        torch.cuda.empty_cache()
        self._write_tokenizer(folder)
        return folder

    def _write_tokenizer(self, folder: Path) -> None:
        self._write_words(folder, TEMPLATE, [])

    def _write_words(self, folder: Path, template: str, markers: list[str]) -> None:
        """The `markers` take the place of the words from `t1` on."""
        words = [f"t{token}" for token in range(self.vocabulary)]
        words[1 : 1 + len(markers)] = markers
        ids = {word: token for token, word in enumerate(words)}
        tokenizer = Tokenizer(models.WordLevel(ids, unk_token="t0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.add_special_tokens(markers)
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"eos_token": "t0", "chat_template": template}
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    def write_config(self, folder: Path, stop_tokens: int = 1) -> Path:
        config = self._config() | {"eos_token_id": list(range(stop_tokens))}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def _config(self) -> dict[str, Any]:
        return {
            "model_type": self.family.lower(),
            "architectures": [f"{self.family}ForCausalLM"],
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.feed_forward,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads[0],
            "num_key_value_heads": self.heads[1],
            "head_dim": self.heads[2],
            "tie_word_embeddings": self.is_tied,
            "max_position_embeddings": 32_768,
            "rms_norm_eps": 1e-6,
            "rope_theta": 500_000.0,
            "rope_scaling": LLAMA_3_ROPE if self.family == "Llama" else None,
        }

    def _sizes(self) -> Sizes:
        sizes: Sizes = {}
        norms = {f"{name}_layernorm.weight": (self.hidden,) for name in ("input", "post_attention")}
        for layer in range(self.layers):
            own = norms | self._mixer(layer) | self._feed_forward()
            sizes |= {f"model.layers.{layer}.{name}": size for name, size in own.items()}
        sizes["model.norm.weight"] = (self.hidden,)
        for name in ["model.embed_tokens.weight", *([] if self.is_tied else ["lm_head.weight"])]:
            sizes[name] = (self.vocabulary, self.hidden)
        return sizes

    def _mixer(self, layer: int) -> Sizes:
        query, key_value, width = self.heads
        sizes: Sizes = {"self_attn.o_proj.weight": (self.hidden, query * width)}
        for part, count in [("q", query), ("k", key_value), ("v", key_value)]:
            sizes[f"self_attn.{part}_proj.weight"] = (count * width, self.hidden)
            if self.family == "Qwen2":
                sizes[f"self_attn.{part}_proj.bias"] = (count * width,)
            if self.family.startswith("Qwen3") and part != "v":
                sizes[f"self_attn.{part}_norm.weight"] = (width,)
        return sizes

    def _feed_forward(self, prefix: str = "mlp") -> Sizes:
        return {
            f"{prefix}.gate_proj.weight": (self.feed_forward, self.hidden),
            f"{prefix}.up_proj.weight": (self.feed_forward, self.hidden),
            f"{prefix}.down_proj.weight": (self.hidden, self.feed_forward),
        }

    def _randomise(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """The usual values would hide a forgotten norm or bias, and leave attention uniform."""
        if values.dim() > 1:
            return values.normal_(std=values[0].numel() ** -0.5)
        return values.uniform_(0.6, 1.4) if name.endswith("weight") else values.normal_(std=0.3)
