"""The families that are lowered, each as its differences from Llama.

`lowering` finds the rest in the modules themselves: fused projections, biases, norms on q, k and v, layers without
RoPE, latent attention, recurrent layers, shared experts and the router's settings. Windows, sinks, soft caps and shared
keys come from the probe.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

# The names of the norms before and after each of a layer's branches: the mixer, and then the feed-forward.
Norms = tuple[tuple[str | None, str | None], ...]
_PRE_NORM: Norms = ("input_layernorm", None), ("post_attention_layernorm", None)
_POST_NORM: Norms = (None, "post_attention_layernorm"), (None, "post_feedforward_layernorm")
_BOTH_NORMS: Norms = (
    ("input_layernorm", "post_attention_layernorm"),
    ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)


class CannotLower(Exception):
    pass


@dataclass(frozen=True)
class Family:
    norms: Norms = _PRE_NORM  # With one branch, a layer is a mixer or a feed-forward.
    norm_offset: float = 0  # Added to every norm's weight.
    embedding: str = "embed_tokens"  # This and the next two are modules' names.
    final_norm: str = "norm"
    feed_forward: str = "mlp"
    epsilon_key: str = "rms_norm_eps"  # In the config.
    activation_key: str | None = "hidden_act"  # Likewise. None is gpt-oss's clamped SwiGLU.
    has_multipliers: bool = False  # The config's, for the embedding, the branches and the logits.
    has_rope: bool = True
    gated_attention: bool = False
    sigmoid_router: bool = False  # DeepSeek-V3's, in float32, with groups and a bias for ranking.

    def norm_weight(self, norm: Any) -> Tensor:
        weight: Tensor = norm.weight.float() + self.norm_offset
        return weight


_GEMMA = Family(_BOTH_NORMS, norm_offset=1, activation_key="hidden_activation")
_GRANITE_MOE = Family(feed_forward="block_sparse_moe", has_multipliers=True)
_QWEN_HYBRID = Family(norm_offset=1, gated_attention=True)
_DEEPSEEK = Family(sigmoid_router=True)

# By the text config's model_type.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "phi3": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_vl_text": Family(),
    "smollm3": Family(),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": replace(_GEMMA, norm_offset=0),
    "granite": Family(has_multipliers=True),
    "olmo2": Family(_POST_NORM),
    "olmo3": Family(_POST_NORM),
    "mixtral": Family(),
    "qwen2_moe": Family(),
    "qwen3_moe": Family(),
    "qwen3_vl_moe_text": Family(),
    "granitemoe": _GRANITE_MOE,
    "glm4_moe": _DEEPSEEK,
    "gpt_oss": Family(activation_key=None),
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_5_moe_text": _QWEN_HYBRID,
    "granitemoehybrid": _GRANITE_MOE,
    "lfm2": Family(
        (("operator_norm", None), ("ffn_norm", None)),
        final_norm="embedding_norm",
        feed_forward="feed_forward",
        epsilon_key="norm_eps",
    ),
    "nemotron_h": Family(
        (("norm", None),),
        embedding="embeddings",
        final_norm="norm_f",
        feed_forward="mixer",
        epsilon_key="layer_norm_epsilon",
        activation_key="mlp_hidden_act",
        has_rope=False,
        sigmoid_router=True,
    ),
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "kimi_linear": replace(_DEEPSEEK, has_rope=False),
}

# Families that are not lowered and have experts or a wrapper, but whose forward pass reads no tensor on the host.
CAPTURABLE = {
    "deepseek_v32",
    "gemma3n",
    "lfm2_moe",
    "llama4",
    "llama4_text",
    "mistral3",
    "qwen4",
    "qwen4_moe",
    "qwen4_moe_text",
}
