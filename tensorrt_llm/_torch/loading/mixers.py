"""Puts our recurrent layers, indexers and latent attention in a model, and checks them against transformers' own.

transformers' own recurrent layers would run a packed batch as one sequence, without a word.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import logging

from tensorrt_llm._torch.loading.architectures import refusal
from tensorrt_llm._torch.models.matrices import dense_matrix
from tensorrt_llm._torch.models.text_model import text_config, text_model
from tensorrt_llm._torch.modules.mixers.indexers import INDEXERS
from tensorrt_llm._torch.modules.mixers.interface import Mixers, running_with
from tensorrt_llm._torch.modules.mixers.latent import KeepLatent, UpProjections
from tensorrt_llm._torch.modules.mixers.recurrent import RecurrentLayer
from tensorrt_llm._torch.modules.mixers.recurrent_kinds import recurrent_modules

_TOKENS = 6
_TOLERANCE = 0.1  # Relative. Rounding in bfloat16 gives about a tenth of it.


@torch.no_grad()
def install_mixers(model: Any) -> None:
    """On a model that is on its device."""
    _install_recurrent_layers(model)
    _install_indexers(model)
    for module in _keep_latents(model):
        module.kv_b_proj = None
    for index, layer in enumerate(each for each in model.modules() if isinstance(each, RecurrentLayer)):
        layer.layer = index


@contextmanager
def borrowing_mixers(model: Any) -> Iterator[None]:
    """For a user's own model, which gets its recurrent layers back. It then runs on our attention or on its own."""
    originals = recurrent_modules(model)
    try:
        with torch.no_grad():
            _install_recurrent_layers(model)
            _keep_latents(model)
        yield
    finally:
        for name, (original, _) in originals.items():
            model.set_submodule(name, original)


def _install_recurrent_layers(model: Any) -> None:
    for index, (name, (original, kind)) in enumerate(recurrent_modules(model).items()):
        try:
            ours = kind(original)
        except (AttributeError, KeyError, ValueError) as error:
            raise refusal(model.config, f"{name} is not the {kind.__name__} that we know ({error})") from error
        ours.layer = index
        x = _noise(model, 1, _TOKENS, text_config(model.config).hidden_size)
        if _differs(_run_one_sequence(ours, x), _run_quietly(original, x)):
            raise refusal(model.config, f"{name} computes something other than the {kind.__name__} that we know")
        model.set_submodule(name, ours)


def _run_quietly(original: Any, x: Tensor) -> Tensor:
    """transformers would warn that its own kernels are missing, and those are not what serves the model."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        out: Tensor = original(x)
    finally:
        logging.set_verbosity(level)
    return out


def _run_one_sequence(layer: RecurrentLayer, x: Tensor) -> Tensor:
    with running_with(Mixers(None, lambda _, y, a, b: layer.mix_equal_sequences(y, a, b, layer.new_states(1)))):
        return layer.forward(x)


def _install_indexers(model: Any) -> None:
    if kind := INDEXERS.get(text_config(model.config).model_type):
        body = text_model(model)
        rope_dim = 2 * len(getattr(body.rotary_emb, "rope", body.rotary_emb).inv_freq)
        for module in [each for each in body.modules() if getattr(each, "indexer", None) is not None]:
            module.indexer = kind(module.indexer, rope_dim)


def _keep_latents(model: Any) -> list[Any]:
    modules = [each for each in text_model(model).modules() if hasattr(each, "expand_kv")]
    for module in modules:
        sizes = module.qk_nope_head_dim, module.qk_rope_head_dim, module.v_head_dim
        up = UpProjections.of(dense_matrix(module.kv_b_proj, model.dtype, model.device).to(model.dtype), *sizes)
        latent, rope_key = _noise(model, 1, 1, _TOKENS, up.keys.shape[1]), _noise(model, 1, 1, _TOKENS, sizes[1])
        keys, values = type(module).expand_kv(module, latent, rope_key)
        our_keys = torch.cat([latent @ up.keys, rope_key.expand(1, len(up.keys), -1, -1)], 3)
        if _differs(our_keys, keys) or _differs(latent @ up.values.mT, values):
            raise refusal(model.config, "its latent becomes keys and values by more than one linear layer")
        module.expand_kv = KeepLatent(module, up)
    return modules


def _noise(model: Any, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(model.device, model.dtype)


def _differs(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape != theirs.shape or bool((ours.float() - theirs).norm() > _TOLERANCE * theirs.float().norm())
