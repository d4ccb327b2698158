"""Random models whose layers are not all dense attention. They are compared, and never timed."""

from dataclasses import dataclass
from typing import Any

import torch

from .shape import Shape, Sizes


@dataclass(frozen=True)
class MoeShape(Shape):
    """Qwen3Moe, in which `feed_forward` is the width of one expert."""

    experts: int = 32
    top_k: int = 8

    def _config(self) -> dict[str, Any]:
        return super()._config() | {
            "model_type": "qwen3_moe",
            "moe_intermediate_size": self.feed_forward,
            "num_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "norm_topk_prob": True,
        }

    def _feed_forward(self, prefix: str = "mlp") -> Sizes:
        sizes: Sizes = {f"{prefix}.gate.weight": (self.experts, self.hidden)}
        for expert in range(self.experts):
            sizes |= super()._feed_forward(f"{prefix}.experts.{expert}")
        return sizes


@dataclass(frozen=True)
class HybridShape(Shape):
    """Qwen3_5, with the gated delta rule in every layer but the last."""

    # The delta rule's key heads, value heads, and their width.
    delta_heads: tuple[int, int, int] = (8, 16, 128)
    taps: int = 4

    def _config(self) -> dict[str, Any]:
        key, value, width = self.delta_heads
        return super()._config() | {
            "model_type": "qwen3_5_text",
            "layer_types": ["linear_attention"] * (self.layers - 1) + ["full_attention"],
            "linear_num_key_heads": key,
            "linear_num_value_heads": value,
            "linear_key_head_dim": width,
            "linear_value_head_dim": width,
            "linear_conv_kernel_dim": self.taps,
            "partial_rotary_factor": 0.25,
        }

    def _mixer(self, layer: int) -> Sizes:
        if layer == self.layers - 1:
            query, _, width = self.heads
            # Each query comes with a gate of its output.
            gated = {"self_attn.q_proj.weight": (2 * query * width, self.hidden)}
            return super()._mixer(layer) | gated
        key, value, width = self.delta_heads
        channels = (2 * key + value) * width
        return {
            "linear_attn.in_proj_qkv.weight": (channels, self.hidden),
            "linear_attn.in_proj_z.weight": (value * width, self.hidden),
            "linear_attn.in_proj_b.weight": (value, self.hidden),
            "linear_attn.in_proj_a.weight": (value, self.hidden),
            "linear_attn.conv1d.weight": (channels, 1, self.taps),
            "linear_attn.dt_bias": (value,),
            "linear_attn.A_log": (value,),
            "linear_attn.norm.weight": (width,),
            "linear_attn.out_proj.weight": (self.hidden, value * width),
        }

    def _randomise(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if name.endswith("A_log"):
            # The heads then remember from a few tokens to a thousand.
            return values.uniform_(-7, -1)
        # These norms store their gain less 1.
        is_centred = "norm" in name and "linear_attn" not in name
        return super()._randomise(name, values) - int(is_centred)
