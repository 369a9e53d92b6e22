"""Replaces a model's recurrent layers with ours. transformers' own would run a packed batch as one sequence."""

from typing import Any

import torch

from tensorrt_llm._torch.loading.architectures import refusal
from tensorrt_llm._torch.modules.mixers.gated_delta import RECURRENT_LAYERS, GatedDeltaNet, table_of_equal_sequences
from tensorrt_llm._torch.modules.mixers.interface import Mixers, running_with

_TOKENS = 6
_TOLERANCE = 0.1  # Relative. Rounding in bfloat16 gives about a tenth of it.


def install_recurrent_layers(model: Any) -> None:
    originals = {name: each for name, each in model.named_modules() if type(each).__name__ in RECURRENT_LAYERS}
    for index, (name, original) in enumerate(originals.items()):
        ours = RECURRENT_LAYERS[type(original).__name__](original, index)
        if _differs(ours, original, model):
            raise refusal(model.config, f"{name} computes something other than the Gated DeltaNet that we know")
        model.set_submodule(name, ours)


@torch.no_grad()
def _differs(ours: GatedDeltaNet, original: Any, model: Any) -> bool:
    """On one short sequence."""
    noise = torch.randn(1, _TOKENS, model.config.hidden_size, generator=torch.Generator().manual_seed(0), device="cpu")
    x, table = noise.to(model.device, model.dtype), table_of_equal_sequences(1, _TOKENS, 0)
    with running_with(Mixers(lambda layer, q, k, v: v, lambda _, inputs: ours.scan(inputs, ours.new_states(1), table))):
        expected = original(x).float()
        return bool((ours(x) - expected).norm() > _TOLERANCE * expected.norm())
