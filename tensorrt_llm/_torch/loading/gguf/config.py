"""A GGUF file's config. transformers' tables give the sizes, and this adds what they lack, such as RoPE's scaling."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import AutoConfig
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.integrations.gguf.gguf_config_mapping import GGUF_CONFIG_ARCHS, get_gguf_config

from tensorrt_llm._torch.loading.gguf.files import Entry, mapped
from tensorrt_llm.errors import choose

Settings = dict[str, Any]
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# transformers reads these, or they change nothing.
_KNOWN = """
    block_count context_length embedding_length feed_forward_length vocab_size attention.head_count
    attention.head_count_kv attention.layer_norm_rms_epsilon attention.value_length rope.scaling.finetuned
"""
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


class _Facts:
    """Hands out each key of the metadata once, so that none is left unread."""

    def __init__(self, metadata: Mapping[str, Any], entries: Mapping[str, Entry], settings: Settings) -> None:
        prefix = f"{metadata['general.architecture']}."
        self.unread = {name.removeprefix(prefix): x for name, x in metadata.items() if name.startswith(prefix)}
        self.entries, self.settings, self.take = entries, settings, self.unread.pop

    def floats(self, tensor: str) -> list[float] | None:
        entry = self.entries.get(tensor)
        return None if entry is None else entry.read(mapped(entry.path)).tolist()

    def head_dim(self) -> int:
        even = self.settings["hidden_size"] // self.settings["num_attention_heads"]
        return int(self.take("attention.key_length", None) or self.settings.get("head_dim") or even)

    def rope(self) -> Settings:
        rope = {"rope_type": "default", "rope_theta": self.take("rope.freq_base", 10000.0)}
        kind = self.take("rope.scaling.type", "none")
        choose("rope.scaling.type", kind, dict.fromkeys(("none", "linear", "yarn", "longrope")))
        factor, length = self.take("rope.scaling.factor", None), self.settings["max_position_embeddings"]
        if factor and kind != "none":
            rope |= {"rope_type": kind, "factor": factor}
            given = {ours: self.take(f"rope.scaling.{theirs}", None) for theirs, ours in _YARN.items()}
            return rope | {name: x for name, x in given.items() if x is not None and kind == "yarn"}
        original = self.take("rope.scaling.original_context_length", length)
        fixed, short, long = map(self.floats, ROPE_TENSORS)
        if fixed or long:  # Llama 3's scaling is stored as a divisor for each frequency, which `longrope` can state.
            rope |= {"rope_type": "longrope", "short_factor": fixed or short, "long_factor": fixed or long}
            rope |= {"original_max_position_embeddings": length if fixed else original}
            rope |= {"factor": 1.0 if fixed else length / original}
            rope |= {"attention_factor": self.take("rope.scaling.attn_factor", 1.0)}
        return rope

    def attention(self) -> Settings:
        dim, rope = self.head_dim(), self.rope()
        if (turned := self.take("rope.dimension_count", dim)) != dim:
            if self.settings["model_type"] != "phi3":
                raise ValueError(f"its RoPE turns {turned} of {dim} channels, which this family cannot")
            rope["partial_rotary_factor"] = turned / dim
        return {"head_dim": dim, "rope_parameters": rope}

    def experts(self, count: str, width: str) -> Settings:
        given = {count: self.take("expert_count"), "num_experts_per_tok": self.take("expert_used_count")}
        return given | {width: self.take("expert_feed_forward_length", self.settings.get("intermediate_size"))}

    def window(self) -> Settings:
        return {"sliding_window": self.take("attention.sliding_window", 0) or None}

    def layer_types(self) -> Settings:
        pattern = self.take("attention.sliding_window_pattern", None)
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern for layer in range(self.settings["num_hidden_layers"])]
        return {"layer_types": ["sliding_attention" if x else "full_attention" for x in pattern]} if pattern else {}


def _llama(facts: _Facts) -> Settings:
    biases = {"attention_bias": "blk.0.attn_q.bias" in facts.entries, "mlp_bias": "blk.0.ffn_up.bias" in facts.entries}
    if facts.unread.get("expert_count"):
        return facts.attention() | facts.experts("num_local_experts", "intermediate_size") | {"model_type": "mixtral"}
    return facts.attention() | biases | {"model_type": "llama"}


def _gemma(facts: _Facts, layers_of_27b: int) -> Settings:
    """No file states the softmax's scale. As llama.cpp does, this knows the one size that differs by its layers."""
    own, sizes = facts.attention() | facts.window() | facts.layer_types(), facts.settings
    is_27b = sizes["num_hidden_layers"] == layers_of_27b
    own["query_pre_attn_scalar"] = sizes["hidden_size"] // sizes["num_attention_heads"] if is_27b else own["head_dim"]
    return own | {cap: facts.take(cap, None) for cap in ("attn_logit_softcapping", "final_logit_softcapping")}


def _local_rope(facts: _Facts) -> Settings:
    return {"rope_type": "default", "rope_theta": facts.take("rope.freq_base_swa", 10000.0)}


def _gemma3(facts: _Facts) -> Settings:
    own = _gemma(facts, 62)
    if own["sliding_window"] is None:
        own["layer_types"] = ["full_attention"] * facts.settings["num_hidden_layers"]
    return own | {
        "rope_parameters": {"full_attention": own["rope_parameters"], "sliding_attention": _local_rope(facts)}
    }


def _gemma4(facts: _Facts) -> Settings:
    own, sizes = facts.window() | facts.layer_types(), facts.settings
    full, sliding = map(own["layer_types"].index, ("full_attention", "sliding_attention"))
    widths, kv_heads = (
        x if isinstance(x, list) else [x] * sizes["num_hidden_layers"]
        for x in (sizes["intermediate_size"], sizes["num_key_value_heads"])
    )
    divisors = facts.floats(ROPE_TENSORS[0]) or [1]  # Huge for the channels that do not turn.
    turning = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    rope = {"full_attention": turning | {"rope_theta": facts.take("rope.freq_base")}}
    for same in ("attention.value_length_swa", "rope.dimension_count", "rope.dimension_count_swa"):
        facts.take(same, None)
    if facts.unread.get("expert_count"):
        experts = facts.experts("num_experts", "moe_intermediate_size")
        own |= {"top_k_experts": experts.pop("num_experts_per_tok"), "enable_moe_block": True} | experts
    return own | {
        "rope_parameters": rope | {"sliding_attention": _local_rope(facts)},
        "head_dim": facts.take("attention.key_length_swa"),
        "global_head_dim": facts.take("attention.key_length"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in facts.entries,
        "num_kv_shared_layers": facts.take("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": facts.take("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": facts.entries.get(
            "per_layer_token_embd.weight", facts.entries["token_embd.weight"]
        ).shape[0],
        "final_logit_softcapping": facts.take("final_logit_softcapping", None),
    }


def _gpt_oss(facts: _Facts) -> Settings:
    own = facts.attention() | facts.window() | facts.experts("num_local_experts", "intermediate_size")
    if own["rope_parameters"]["rope_type"] == "yarn":
        own["rope_parameters"].setdefault("truncate", False)  # As it was trained. Older files do not say.
    return own


def _hybrid(facts: _Facts) -> Settings:
    """transformers reads these families' own keys. It does not read RoPE's scaling, which is therefore refused."""
    own = ("ssm.", "shortconv.", "expert_", "rope.dimension", "rope.freq", "attention.key", "full_attention_", "nextn_")
    for name in [each for each in facts.unread if each.startswith(own)]:
        facts.take(name)
    recurrent = facts.take("attention.recurrent_layers", ())[: facts.settings["num_hidden_layers"]]
    return {"layer_types": ["linear_attention" if x else "full_attention" for x in recurrent]} if recurrent else {}


# By `general.architecture`.
_ARCHITECTURES: dict[str, Callable[[_Facts], Settings]] = {
    "llama": _llama,
    "qwen2": _Facts.attention,
    "qwen3": _Facts.attention,
    "qwen3moe": lambda facts: facts.attention() | facts.experts("num_experts", "moe_intermediate_size"),
    "phi3": lambda facts: facts.attention() | facts.window(),
    "gemma2": lambda facts: _gemma(facts, 46),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "qwen35": _hybrid,
    "qwen35moe": _hybrid,
    "lfm2": _hybrid,
}


_RENAMED = {"qwen3moe": "qwen3_moe", "gpt-oss": "gpt_oss"}


def _sizes(metadata: Mapping[str, Any], entries: Mapping[str, Entry]) -> Settings:
    """`from_pretrained` would parse the file once more for these, which takes seconds, and fails on gpt-oss."""
    architecture, vocabulary = metadata["general.architecture"], entries["token_embd.weight"].shape[0]
    if architecture in GGUF_CONFIG_ARCHS:
        return dict(get_gguf_config({**metadata, "tokenizer.ggml.tokens": vocabulary}, tuple(entries)))
    family = _RENAMED.get(architecture, architecture)
    keys: Any = GGUF_CONFIG_MAPPING[family]
    sizes = {name: metadata.get(f"{architecture}.{key}") for key, name in keys.items() if name and name != "rope_theta"}
    return {
        **GGUF_CONFIG_DEFAULTS_MAPPING.get(family, {}),
        **{name: x for name, x in sizes.items() if x is not None},
        "model_type": f"{family}_text" if family in ("gemma3", "gemma4") else family,
        "vocab_size": vocabulary,
        "tie_word_embeddings": "output.weight" not in entries,
    }


def read_config(metadata: Mapping[str, Any], entries: Mapping[str, Entry]) -> Any:
    complete = choose("its architecture", metadata.get("general.architecture", ""), _ARCHITECTURES)
    if rotated := [name for name in metadata if "hadamard" in name]:
        raise ValueError(f"it sets {rotated[0]}, and rotations at run time are not supported")
    try:
        facts = _Facts(metadata, entries, _sizes(metadata, entries))
        settings = facts.settings | complete(facts)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from error
    if unread := [f"{name}={x!r:.40}" for name, x in facts.unread.items() if x and name not in _KNOWN.split()]:
        raise ValueError(f"it sets {', '.join(unread)}, which we do not support and which may change the model")
    if longest := settings.get("rope_parameters", {}).get("original_max_position_embeddings"):
        settings["original_max_position_embeddings"] = longest  # Phi-3 has a default of its own.
    tokens: Settings = {f"{kind}_token_id": metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos")}
    settings |= {"pad_token_id": 0, "dtype": _dtype(entries)}
    return AutoConfig.for_model(**tokens | settings)


def _dtype(entries: Mapping[str, Entry]) -> torch.dtype:
    """Every file has its norms in F32. With quantized matrices, bfloat16 has the range that all families need."""
    types = {each.type for each in entries.values()}
    return torch.float32 if types == {"F32"} else torch.float16 if types <= {"F32", "F16"} else torch.bfloat16
