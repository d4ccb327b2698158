"""Random models of today's architectures, small enough that both tools train them in memory.

All have SmolLM2's tokenizer. The first two are released models at half their width.
"""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = {"hidden_size": 512, "num_hidden_layers": 24, "tie_word_embeddings": True}
CONFIGS = {
    # The proportions of granite-3.1-1b-a400m.
    "random-qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    },
    # Those of Qwen3.5-0.8B: three layers of the gated delta rule to each one of attention.
    "random-qwen3.5": {
        "model_type": "qwen3_5_text",
        "intermediate_size": 1792,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    # For measuring memory: large weights and activations that take little arithmetic.
    "random-narrow-moe": {
        "model_type": "qwen3_moe",
        "hidden_size": 256,
        "num_hidden_layers": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
    },
    # A worker with this one holds little but Python and torch.
    "random-empty": {
        "model_type": "llama",
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    },
}


def write(name: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("eos", "pad")}
    config = AutoConfig.for_model(**COMMON | CONFIGS[name], **ids, vocab_size=len(tokenizer))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype="float32").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
