"""Random models with the shapes of a hybrid and of latent attention, and how llama.cpp's files describe them."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import DeepseekV3Config, Qwen3_5TextConfig

SHAPES = {
    "Qwen3.5-0.8B": Qwen3_5TextConfig(
        vocab_size=248320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
    ),
    # Four layers of DeepSeek-V2-Lite's attention, with so little else that attention is nearly the whole step.
    "V2-Lite-attention": DeepseekV3Config(
        vocab_size=1024,
        hidden_size=2048,
        intermediate_size=256,
        num_hidden_layers=4,
        first_k_dense_replace=4,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
}
ARCHITECTURES = {"llama": "llama", "qwen3_5_text": "qwen35", "deepseek_v3": "deepseek2"}
_HYBRID_NAMES = {
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
}


def describe(writer: Any, config: Any) -> None:
    """What llama.cpp needs beyond a Llama's settings."""
    if config.model_type == "qwen3_5_text":
        sizes = config.head_dim, config.head_dim, config.head_dim // 4
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_group_count(config.linear_num_key_heads)
    elif config.model_type == "deepseek_v3":
        sizes = config.kv_lora_rank + config.qk_rope_head_dim, config.kv_lora_rank, config.qk_rope_head_dim
        writer.add_leading_dense_block_count(config.num_hidden_layers)
        writer.add_q_lora_rank(0)
        writer.add_kv_lora_rank(config.kv_lora_rank)
        writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
        writer.add_value_length_mla(config.v_head_dim)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_shared_count(config.n_shared_experts)
    else:
        return
    writer.add_key_length(sizes[0])
    writer.add_value_length(sizes[1])
    writer.add_rope_dimension_count(sizes[2])


def gguf_tensors(config: Any, name: str, x: Tensor, usual_name: str | None) -> Iterator[tuple[str | None, Tensor]]:
    """One of a checkpoint's tensors, as llama.cpp takes it."""
    block, part = match.groups() if (match := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) else ("", "")
    if config.model_type == "qwen3_5_text":
        if name.endswith("norm.weight") and "linear_attn" not in name:
            x = x + 1
        x = -x.float().exp() if part.endswith("A_log") else x.squeeze(1).float() if "conv1d" in part else x
        yield f"blk.{block}.{_HYBRID_NAMES[part]}" if part in _HYBRID_NAMES else usual_name, x
    elif part == "self_attn.kv_b_proj.weight":
        keys, values = x.unflatten(0, (config.num_attention_heads, -1)).split(config.qk_nope_head_dim, 1)
        yield f"blk.{block}.attn_k_b.weight", keys.mT.contiguous()
        yield f"blk.{block}.attn_v_b.weight", values.contiguous()
    elif config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):  # Its RoPE pairs neighbours.
        yield usual_name, x.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    else:
        yield usual_name, x
