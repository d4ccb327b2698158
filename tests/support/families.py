"""Tiny random models of the families beyond `tiny.FAMILIES`, each of which is tested once."""

import json
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support import callers, tiny
from support.runs import read_tensors

VOCABULARY = tiny.VOCABULARY + len(callers.SUMS)

HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": tiny.SHAPE["hidden_size"],
    "num_position_embeddings": 4,
}
# Each model's config, over `tiny.SHAPE`. Its name is its `model_type`, unless it gives another.
CONFIGS: dict[str, dict] = {
    "mistral": {"sliding_window": 37, "head_dim": 24},
    "qwen2_windows": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3_windows": {
        "model_type": "qwen3",
        "head_dim": 16,
        "use_sliding_window": True,
        "sliding_window": 64,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    # Layers 1 and 5 have experts, whose weights are not normalised.
    "qwen3_moe": {
        "num_hidden_layers": 6,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "use_sliding_window": True,
        "sliding_window": 40,
    },
    "granitemoe": {
        "intermediate_size": 24,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.4,
        "logits_scaling": 1.5,
    },
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | SHARED_EXPERT,
    "qwen3_next": {
        **HYBRID,
        **SHARED_EXPERT,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "mlp_only_layers": [1],
        "attention_bias": True,
    },
}

# These run through transformers. Every window is shorter than the prompts.
GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1000.0},
    },
}
CONFIGS |= {
    "gemma2": {"head_dim": 32, "sliding_window": 9, "attn_logit_softcapping": 0.5},
    "gemma3_text": GEMMA3 | {"final_logit_softcapping": 3.0},
    "gemma3": {
        "text_config": tiny.SHAPE | GEMMA3 | {"vocab_size": VOCABULARY},
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 28,
        },
        "mm_tokens_per_image": 4,
    },
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 9,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 24,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
    },
    "gpt2": {},
}
# The models that only the slow tests train.
SLOW: set[str] = {
    "qwen3_windows",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "gemma2",
    "gemma3_text",
    "gpt2",
}


def write_model(folder: Path, name: str, kind=AutoModelForCausalLM, **fields) -> Path:
    config = {"model_type": name, **tiny.SHAPE, "vocab_size": VOCABULARY, **CONFIGS[name], **fields}
    return write_config(folder, config, kind)


def write_config(folder: Path, config: dict, kind=AutoModelForCausalLM) -> Path:
    """It has Qwen3's tokenizer and template, and calls a tool in about one token of six."""
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(**deepcopy(config)))
    tiny.randomise(model)
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    model.save_pretrained(folder)
    endings = {"eos_token_id": list(tiny.EOS_IDS)}
    (folder / "generation_config.json").write_text(json.dumps(endings))
    tiny.write_tokenizer(folder, "qwen3")
    return callers.add_phrases(folder, "qwen3", callers.SUMS)


def write_multimodal(folder: Path, name: str) -> Path:
    """As on the hub, with M-RoPE, a vision tower and a layer that predicts further tokens."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    rope |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = {**tiny.SHAPE, "vocab_size": VOCABULARY, **CONFIGS[name]}
    config = {"text_config": text | {"rope_parameters": rope}, "vision_config": VISION}
    config |= {"model_type": name.removesuffix("_text"), "tie_word_embeddings": True}
    write_config(folder, config, AutoModelForImageTextToText)
    tensors = read_tensors(folder) | {"mtp.fc.weight": torch.randn(3, 5).bfloat16()}
    save_file(tensors, folder / "model.safetensors")
    return folder
