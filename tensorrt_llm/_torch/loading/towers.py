"""Loads what a wrapper needs for images: transformers' own processor, and its towers without the text model."""

import sys
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import AutoImageProcessor

from tensorrt_llm._torch.loading.accounting import check_report, check_state
from tensorrt_llm._torch.loading.architectures import whole_class
from tensorrt_llm._torch.loading.checkpoint import Checkpoint
from tensorrt_llm._torch.loading.names import Names
from tensorrt_llm._torch.loading.repository import reading
from tensorrt_llm._torch.models.text_model import text_prefixes
from tensorrt_llm._torch.models.vision_families import VisionFamily
from tensorrt_llm._torch.modules.linear import Linear, Projection
from tensorrt_llm.quantization.config import QuantConfig

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json", "chat_template.jinja")


def load_processor(checkpoint: Checkpoint, family: VisionFamily, tokenizer: Any) -> Any:
    """Without its parts for video and audio, which would need torchvision."""
    whole = _processor_class(family)
    with reading("image processor", checkpoint.source, f"add the model's {_PROCESSOR_FILES[0]}"):
        for name in _PROCESSOR_FILES:
            checkpoint.find(name)
        settings, _ = whole.get_processor_dict(str(checkpoint.folder))
        images = AutoImageProcessor.from_pretrained(str(checkpoint.folder))
        parts = [{"image_processor": images, "tokenizer": deepcopy(tokenizer)}.get(x) for x in whole.get_attributes()]
        lenient: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
        return lenient.from_args_and_dict(parts, settings)


def _processor_class(family: VisionFamily) -> Any:
    """Pixtral's imports one function from its image processor for torchvision. The one for Pillow has it too."""
    package = f"transformers.models.{family.module}"
    lacking = (
        {f"{package}.image_processing_pixtral"} if family.module == "pixtral" and not find_spec("torchvision") else ()
    )
    sys.modules.update({name: import_module(f"{package}.image_processing_pil_pixtral") for name in lacking})
    try:
        return getattr(import_module(f"{package}.processing_{family.module}"), family.processor)
    finally:
        for name in lacking:
            del sys.modules[name]


def load_towers(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, is_dummy: bool) -> Any:
    """The wrapper's base model. The text model and the audio tower are stand-ins that take no memory, and then go."""
    config, model_class = deepcopy(checkpoint.config), whole_class(checkpoint.config)
    for each in (config, *(getattr(config, name) for name in config.sub_configs)):
        if each is not None:
            each._attn_implementation = None
    with torch.device("meta"):
        skeleton = model_class._from_config(deepcopy(config))
    base = f"{skeleton.base_model_prefix}."
    unused = (*text_prefixes(skeleton), f"{base}audio_tower.", f"{base}embed_audio.")
    state = {
        name: torch.zeros((), dtype=dtype if x.is_floating_point() else x.dtype).expand(x.shape)
        for name, x in skeleton.state_dict().items()
        if name.startswith(unused) and name not in skeleton.all_tied_weights_keys
    }
    shards = None if is_dummy else checkpoint.open_shards()
    if shards:
        names = Names(skeleton)
        own = {name: x for name, x in shards.tensors.items() if names.in_model(name).startswith(base)}
        own = {name: x for name, x in own.items() if not names.in_model(name).startswith(unused)}
        if packed := [name for name in own if name.endswith(("qweight", "weight_packed", "weight_scale", "scale_inv"))]:
            raise shards.error(
                packed[0], "is quantized, but a vision tower must be in floats", "use another checkpoint"
            )
        check_state(own := {x: own[x] for x in own if not x.endswith("position_ids")}, shards, skeleton, names)
        state |= own
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if shards:
        check_report(report, shards)
    towers = model.base_model.eval().requires_grad_(False)
    for name, _ in list(towers.named_children()):
        if f"{base}{name}." in unused:
            setattr(towers, name, None)
    for parameter in towers.parameters():  # Or the files would stay mapped.
        parameter.data = parameter.data.to(device, copy=True)
    for name, module in list(towers.to(device).named_modules()):
        if type(module) is nn.Linear:
            towers.set_submodule(name, Linear(Projection(module.weight, module.bias), QuantConfig()))
    return towers
