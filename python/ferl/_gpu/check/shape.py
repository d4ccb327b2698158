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


@dataclass(frozen=True)
class Shape:
    # As the names of transformers' classes begin: Llama, Qwen2 or Qwen3.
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
        weights = {name: _random(name, size, device) for name, size in self._sizes().items()}
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        torch.cuda.empty_cache()
        words = {f"t{token}": token for token in range(self.vocabulary)}
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="t0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"eos_token": "t0", "chat_template": TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    def write_config(self, folder: Path, stop_tokens: int = 1) -> Path:
        config: dict[str, Any] = {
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
            "eos_token_id": list(range(stop_tokens)),
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def _sizes(self) -> dict[str, tuple[int, ...]]:
        (query, key_value, width), hidden = self.heads, self.hidden
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "self_attn.o_proj.weight": (hidden, query * width),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (self.feed_forward, hidden),
            "mlp.up_proj.weight": (self.feed_forward, hidden),
            "mlp.down_proj.weight": (hidden, self.feed_forward),
        }
        for part, count in [("q", query), ("k", key_value), ("v", key_value)]:
            layer[f"self_attn.{part}_proj.weight"] = (count * width, hidden)
            if self.family == "Qwen2":
                layer[f"self_attn.{part}_proj.bias"] = (count * width,)
            if self.family == "Qwen3" and part != "v":
                layer[f"self_attn.{part}_norm.weight"] = (width,)
        sizes = {
            f"model.layers.{n}.{name}": layer[name] for n in range(self.layers) for name in layer
        }
        sizes["model.norm.weight"] = (hidden,)
        for name in ["model.embed_tokens.weight", *([] if self.is_tied else ["lm_head.weight"])]:
            sizes[name] = (self.vocabulary, hidden)
        return sizes


def _random(name: str, size: tuple[int, ...], device: str) -> torch.Tensor:
    """The usual initialisation would hide a forgotten norm or bias, and leave attention uniform."""
    values = torch.empty(size, dtype=torch.bfloat16, device=device)
    if "norm" in name:
        return values.uniform_(0.6, 1.4).cpu()
    return values.normal_(std=size[1] ** -0.5 if len(size) == 2 else 0.3).cpu()
