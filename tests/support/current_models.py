"""Tiny random models of the families with wrappers, shared keys, recurrent layers, latents and indexers."""

import torch
import transformers

from tests.support.models import VOCAB, tiny_config

_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_MOE = {**_MOE, "num_experts": 4, "shared_expert_intermediate_size": 32}
_DEEPSEEK_MOE = {**_MOE, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5}
_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "head_dim": 32,
    "num_hidden_layers": 3,
}
_QWEN3_5 = {
    **_DELTA_NET,
    "rope_parameters": _MROPE,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_QWEN4 = _QWEN3_5 | {
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "indexer_n_heads": 8,
    "indexer_head_dim": 32,
    "indexer_budget": 40,
    "hc_count": 2,
    "hc_lowrank": 16,
}
_QWEN3_VL = {"head_dim": 16, "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}}
_WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
_SHARING = {**_WINDOWS, "head_dim": 16, "num_kv_shared_layers": 4}
_SHARING |= {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 16}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 48,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
}
_DEEPSEEK = {**_LATENT, **_DEEPSEEK_MOE, "first_k_dense_replace": 1}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
_LFM2 = {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "depth": 1,
    "num_attention_heads": 2,
    "num_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "out_hidden_size": 64,
    "deepstack_visual_indexes": [],
}

# A name: the text model's type, its settings, and the wrapper's type if it is released in one.
CURRENT = {
    "qwen3_5": ("qwen3_5_text", _QWEN3_5, "qwen3_5"),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN_MOE, "qwen3_5_moe"),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _QWEN_MOE | {"layer_types": _QWEN3_5["layer_types"]}, None),
    "qwen3_vl": ("qwen3_vl_text", _QWEN3_VL, "qwen3_vl"),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {**_QWEN3_VL, **_MOE, "num_experts": 4}, "qwen3_vl_moe"),
    "gemma3": ("gemma3_text", {**_WINDOWS, "head_dim": 16}, "gemma3"),
    "gemma3n": ("gemma3n_text", {**_SHARING, "laurel_rank": 16, "activation_sparsity_pattern": [0.5] * 6}, None),
    "gemma4": ("gemma4_text", {**_SHARING, "global_head_dim": 32, "final_logit_softcapping": 5.0}, "gemma4"),
    "gemma4_moe": (
        "gemma4_text",
        _SHARING
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "global_head_dim": 32, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
        "gemma4",
    ),
    "mistral3": ("ministral3", {"head_dim": 16}, "mistral3"),
    "llama4": (
        "llama4_text",
        {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 4, "attention_chunk_size": 48}
        | {"no_rope_layer_interval": 2, "floor_scale": 32, "attn_scale": 0.5},
        "llama4",
    ),
    "lfm2": ("lfm2", _LFM2, None),
    "lfm2_moe": ("lfm2_moe", {**_LFM2, **_MOE, "num_experts": 4, "num_dense_layers": 1}, None),
    "granitemoehybrid": (
        "granitemoehybrid",
        {**_MAMBA, "layer_types": ["linear_attention", "full_attention"], "num_local_experts": 4}
        | {"shared_intermediate_size": 32, "position_embedding_type": "nope", "residual_multiplier": 0.5}
        | {"attention_multiplier": 0.25},
        None,
    ),
    "nemotron_h": (
        "nemotron_h",
        {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
        | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
        | {**_DEEPSEEK_MOE, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": 32, "head_dim": 16},
        None,
    ),
    "falcon_h1": (
        "falcon_h1",
        {**_MAMBA, "mamba_d_ssm": 128, "mamba_n_groups": 2, "mamba_rms_norm": True, "ssm_in_multiplier": 1.25}
        | {"ssm_multipliers": [0.5, 1.5, 0.75, 1.25, 2.0], "ssm_out_multiplier": 0.5},
        None,
    ),
    "kimi_linear": (
        "kimi_linear",
        {**_LATENT, **_MOE, "q_lora_rank": None, "num_experts": 8, "linear_num_heads": 4, "linear_head_dim": 16}
        | {"layer_types": ["linear_attention", "full_attention"]},
        None,
    ),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK, None),
    "glm4_moe_lite": ("glm4_moe_lite", {**_LATENT, **_DEEPSEEK_MOE, "rope_interleave": False}, None),
    "deepseek_v32": ("deepseek_v32", {**_DEEPSEEK, "index_n_heads": 32, "index_head_dim": 32, "index_topk": 40}, None),
    "qwen4": ("qwen4_text", _QWEN4, "qwen4"),
    "qwen4_moe": ("qwen4_moe_text", _QWEN4 | _QWEN_MOE, "qwen4_moe"),
}
# One for each kind of state.
KINDS = ["qwen3_5", "gemma4", "llama4", "lfm2", "nemotron_h", "falcon_h1", "kimi_linear", "deepseek_v32", "qwen4"]


def current_config(name, **settings):
    model_type, own, wrapper = CURRENT[name]
    text = tiny_config(model_type, **own | settings)
    if wrapper is None:
        return text
    default = transformers.AutoConfig.for_model(wrapper).vision_config
    vision = {key: x for key, x in _VISION.items() if default is None or hasattr(default, key)}
    if wrapper == "llama4":
        vision |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 32)
    tie = {"tie_word_embeddings": getattr(text, "tie_word_embeddings", False)}
    return transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision, **tie)


def random_model(config, size=0.12):
    """Its weights are large enough to matter, no two norms are alike, and a state remembers dozens of tokens."""
    torch.manual_seed(0)
    is_wrapper = config.get_text_config() is not config
    model = (transformers.AutoModelForMultimodalLM if is_wrapper else transformers.AutoModelForCausalLM).from_config(
        config
    )
    with torch.no_grad():
        for name, x in model.state_dict().items():
            if "A_log" in name:
                x.normal_(-3, 0.5)
            elif "conv" in name.split(".")[-2] and x.ndim == 3:
                x.normal_(0, 0.5)
            elif x.ndim > 1:
                x.normal_(0, size)
            elif x.is_floating_point():
                x += 0.1 * torch.randn_like(x)
    return model


def save_current(folder, name, **settings):
    random_model(current_config(name, **settings)).save_pretrained(folder)
    return folder
