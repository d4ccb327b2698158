"""The config with which the sweep tries each family: transformers' defaults, where they work."""

import json

from transformers import CONFIG_MAPPING

INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}

# What the defaults leave out or get wrong: transformers cannot run them, or they lack the kind of
# layer that the family is known for.
COMPLETIONS: dict[str, dict] = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "big_bird": {"attention_type": "original_full"},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [24, 20, 20],
            }
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_shared_experts": 2, "n_routed_experts": 128, "num_experts_per_tok": 6},
    "emu3": {"vocabulary_map": {"<image>": 30, "<|extra_200|>": 31}},
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}


def default_config(model_type: str) -> dict:
    config = CONFIG_MAPPING[model_type](**COMPLETIONS.get(model_type, {}))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    return json.loads(config.to_json_string(use_diff=False))
