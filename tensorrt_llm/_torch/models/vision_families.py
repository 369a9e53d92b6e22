"""The multimodal families whose images are served. transformers has their processors and towers."""

from typing import Any, NamedTuple

from tensorrt_llm._torch.models.text_model import text_config


class VisionFamily(NamedTuple):
    module: str  # Under transformers.models.
    processor: str  # Its class there.
    has_mrope: bool = False  # An image's tokens have positions on three axes, by the model's `get_rope_index`.


_SMOLVLM = VisionFamily("idefics3", "Idefics3Processor")  # SmolVLM2's own only adds video.
_QWEN = VisionFamily("qwen3_vl", "Qwen3VLProcessor", has_mrope=True)
# By the wrapper's model_type.
VISION_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOLVLM),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "gemma3": VisionFamily("gemma3", "Gemma3Processor"),
    "gemma4": VisionFamily("gemma4", "Gemma4Processor"),
    "mistral3": VisionFamily("pixtral", "PixtralProcessor"),
}


def has_bidirectional_images(config: Any) -> bool:
    """Whether an image's tokens see each other, in any layer."""
    return (
        config.model_type == "gemma3" or getattr(text_config(config), "use_bidirectional_attention", None) == "vision"
    )


def sees_whole_images(config: Any, window: int | None) -> bool:
    """In such a model, whether they do in a layer with that window."""
    return config.model_type == "gemma3" or window is not None
