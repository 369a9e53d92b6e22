"""Refuses, from its config alone, a model that the engine cannot serve."""

import re
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from tensorrt_llm.errors import UnsupportedError

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_HYBRIDS = {"qwen3_next"}  # Their recurrent layers are in RECURRENT_LAYERS.
_OTHER_MODALITIES = ("vision_config", "audio_config", "vq_config", "speech_config", "visual")
_STATE_SPACE_WORDS = ("mamba", "linear_attention", "conv", "recurrent", "hybrid")
_OTHER_TASK = re.compile(r"For\w*(Classification|QuestionAnswering|MaskedLM|MultipleChoice|Reward|Retrieval|Embedding)")


def refusal(config: Any, reason: str) -> UnsupportedError:
    name = (getattr(config, "architectures", None) or [config.model_type])[0]
    return UnsupportedError(
        f"{name} ({config.model_type}) cannot be served: {reason}. "
        "Use a decoder-only text model with ordinary attention; docs/models.md lists tested families"
    )


def check_architecture(config: Any, trust_remote_code: bool, serves_hybrids: bool = True) -> None:
    if reason := _obstacle(config, trust_remote_code, serves_hybrids):
        raise refusal(config, reason)


def check_task(config: Any) -> None:
    """With tied embeddings, a classifier's checkpoint has every tensor that a generator needs."""
    architectures = getattr(config, "architectures", None)
    if architectures and all(map(_OTHER_TASK.search, architectures)):
        raise refusal(config, "it was trained for another task than generating text")


def _obstacle(config: Any, trust_remote_code: bool, serves_hybrids: bool) -> str | None:
    known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] if known else None
    other_layers = sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    if getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False):
        return "it is an encoder-decoder model"
    if any(getattr(config, name, None) is not None for name in _OTHER_MODALITIES):
        return "it is a multimodal model"
    if serves_hybrids and config.model_type in _HYBRIDS:
        return None
    if getattr(model_class, "_is_stateful", False) or any(
        w in kind for kind in other_layers for w in _STATE_SPACE_WORDS
    ):
        return "it has state-space or recurrent layers"
    if vars(config).get("kv_lora_rank"):  # As an attribute it raises if it differs between layers.
        return "it uses latent attention"
    if other_layers:
        return f"it has layers of type {', '.join(other_layers)}"
    if getattr(config, "num_kv_shared_layers", 0):
        return "its layers share keys and values"
    if getattr(config, "is_decoder", None) is False and hasattr(config, "type_vocab_size"):
        return "it is an encoder"
    if not known and not (trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})):
        return "it is not a causal language model"
    if config.get_text_config(decoder=True) is not config:
        return "it is a multimodal wrapper around a text model"
    return None
