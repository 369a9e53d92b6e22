"""The families that are lowered, each as its differences from Llama.

`lowering` finds the rest in the modules themselves: fused projections, biases, norms on q and k, layers without RoPE,
shared experts and the router's settings. Windows, sinks and soft caps of attention come from the probe.
"""

from dataclasses import dataclass

# The names of the norms before and after a branch, for the mixer and then the feed-forward.
Norms = tuple[tuple[str | None, str | None], tuple[str | None, str | None]]
_PRE_NORM: Norms = ("input_layernorm", None), ("post_attention_layernorm", None)
_POST_NORM: Norms = (None, "post_attention_layernorm"), (None, "post_feedforward_layernorm")
_BOTH_NORMS: Norms = (
    ("input_layernorm", "post_attention_layernorm"),
    ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)


@dataclass(frozen=True)
class Family:
    norms: Norms = _PRE_NORM
    norm_offset: float = 0  # Added to every norm's weight.
    feed_forward: str = "mlp"  # The module's name.
    activation_key: str | None = "hidden_act"  # In the config. None is gpt-oss's clamped SwiGLU.
    has_multipliers: bool = False  # The config's, for the embedding, the branches and the logits.
    gated_attention: bool = False
    sigmoid_router: bool = False  # DeepSeek-V3's, in float32, with groups and a bias for ranking.


_GEMMA = Family(_BOTH_NORMS, norm_offset=1, activation_key="hidden_activation")

# By the config's model_type.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "phi3": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "smollm3": Family(),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "granite": Family(has_multipliers=True),
    "olmo2": Family(_POST_NORM),
    "olmo3": Family(_POST_NORM),
    "mixtral": Family(),
    "qwen2_moe": Family(),
    "qwen3_moe": Family(),
    "granitemoe": Family(feed_forward="block_sparse_moe", has_multipliers=True),
    "glm4_moe": Family(sigmoid_router=True),
    "gpt_oss": Family(activation_key=None),
    "qwen3_next": Family(norm_offset=1, gated_attention=True),
}
