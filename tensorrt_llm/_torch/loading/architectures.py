"""Which of transformers' classes we load for a config, and which models are refused from their configs alone."""

import re
from functools import cache
from typing import Any

from transformers import AutoModelForCausalLM, GenerationMixin
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING

from tensorrt_llm._torch.models import llama4
from tensorrt_llm._torch.models.text_model import is_wrapper, keep_only_text, text_config
from tensorrt_llm._torch.modules.mixers.indexers import INDEXERS
from tensorrt_llm._torch.modules.mixers.recurrent_kinds import HYBRIDS
from tensorrt_llm.errors import UnsupportedError

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_OTHER_MODALITIES = ("vision_config", "audio_config", "vq_config", "speech_config", "visual")
_STATE_SPACE_WORDS = ("mamba", "linear_attention", "conv", "recurrent", "hybrid")
_OTHER_TASK = re.compile(r"For\w*(Classification|QuestionAnswering|MaskedLM|MultipleChoice|Reward|Retrieval|Embedding)")


def refusal(config: Any, reason: str) -> UnsupportedError:
    name = (getattr(config, "architectures", None) or [config.model_type])[0]
    return UnsupportedError(
        f"{name} ({config.model_type}) cannot be served: {reason}. Use one of the families that docs/models.md lists"
    )


def check_architecture(config: Any, trust_remote_code: bool) -> None:
    if reason := _obstacle(config, trust_remote_code):
        raise refusal(config, reason)


def check_task(config: Any) -> None:
    """With tied embeddings, a classifier's checkpoint has every tensor that a generator needs."""
    architectures = getattr(config, "architectures", None)
    if architectures and all(map(_OTHER_TASK.search, architectures)):
        raise refusal(config, "it was trained for another task than generating text")


def whole_class(config: Any) -> Any:
    """With a wrapper's towers. None for remote code."""
    mappings = [MODEL_FOR_MULTIMODAL_LM_MAPPING] if is_wrapper(config) else [MODEL_FOR_CAUSAL_LM_MAPPING]
    return next((each[type(config)] for each in mappings if type(config) in each), None)


def build_model(config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
    """`from_config`. The model's class builds the same in `from_pretrained`."""
    if is_wrapper(config) or config.model_type == "llama4_text":
        return _adapted(whole_class(config))._from_config(config, **options)
    return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code, **options)


@cache
def _adapted(whole: Any) -> Any:
    """transformers finds a checkpoint's renamings by the class's name and module, so those stay."""

    def initialize(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        whole.__init__(model, config, *args, **kwargs)
        if is_wrapper(config):
            keep_only_text(model)
        llama4.describe_experts(model)

    return type(whole.__name__, (whole,), {"__init__": initialize, "__module__": whole.__module__})


def _obstacle(config: Any, trust_remote_code: bool) -> str | None:
    model_class, text = whole_class(config), text_config(config)
    if any(getattr(each, x, False) for each in (config, text) for x in ("is_encoder_decoder", "add_cross_attention")):
        return "it is an encoder-decoder model"
    if is_wrapper(config) and not (model_class and issubclass(model_class, GenerationMixin)):
        return "it is a multimodal model whose class in transformers does not generate text token by token"
    if not is_wrapper(config) and any(getattr(config, name, None) is not None for name in _OTHER_MODALITIES):
        return "it is a multimodal model with no text model of its own"
    if reason := _obstacle_in_layers(text, model_class):
        return reason
    if getattr(text, "is_decoder", None) is False and hasattr(text, "type_vocab_size"):
        return "it is an encoder"
    if model_class is None and not (trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})):
        return "it is not a causal language model"
    return None


def _obstacle_in_layers(text: Any, model_class: Any) -> str | None:
    if text.model_type in HYBRIDS or text.model_type in INDEXERS:
        return None
    others = sorted(set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    if getattr(model_class, "_is_stateful", False) or any(w in kind for kind in others for w in _STATE_SPACE_WORDS):
        return "it has state-space or recurrent layers of a kind that we lack"
    return f"it has layers of type {', '.join(others)}" if others else None
