"""The text model within a transformers model, which may be a multimodal wrapper."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

# Modules outside the text model that a wrapper's forward pass runs on text too, by model_type.
_ALSO_READ_TEXT = {"gemma3n": ("embed_vision", "embed_audio")}


def text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True)


def is_wrapper(config: Any) -> bool:
    return text_config(config) is not config and any(
        text_config(config) is vars(config).get(x) for x in config.sub_configs
    )


def text_model(model: Any) -> Any:
    """The innermost model that has the token embedding. It has no head."""
    embedding = model.get_input_embeddings()
    return [x for x in model.modules() if isinstance(x, PreTrainedModel) and embedding in x.modules()][-1]


def text_prefixes(model: Any) -> tuple[str, ...]:
    """How the names of a wrapper's tensors begin, if text needs them."""
    needed, also = (text_model(model), model.get_output_embeddings()), _ALSO_READ_TEXT.get(model.config.model_type, ())
    return tuple(f"{name}." for name, x in model.named_modules() if x in needed or name.rpartition(".")[2] in also)


def keep_only_text(model: Any) -> None:
    """Removes a wrapper's towers and projectors. The rest keeps its names, and so do exports."""
    prefixes = text_prefixes(model)

    def prune(module: nn.Module, prefix: str) -> None:
        for name, child in list(module.named_children()):
            if not any(each.startswith(f"{prefix}{name}.") for each in prefixes):
                setattr(module, name, None)
            elif f"{prefix}{name}." not in prefixes:
                prune(child, f"{prefix}{name}.")

    prune(model, "")
