"""LoRA adapters that PEFT itself makes, and its merged models."""

import peft
import torch

from tests.support.models import transformers_model


def save_adapter(folder, base, seed=0, size=0.1, **settings):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 16, "lora_alpha": 24, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(transformers_model(base), config)
    for name, x in model.named_parameters():
        if "lora_B" in name:
            x.data.normal_(0, size)
    model.save_pretrained(folder)
    return folder


def merged(base, adapter):
    model = transformers_model(base)
    return peft.PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
