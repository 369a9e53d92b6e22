"""All that must be equal for one engine to read another's pages, from a socket or from the disk."""

import hashlib
import json

import torch

from tensorrt_llm._torch.kv_cache.layout import LAYOUT_VERSION
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.models.rope import FixedRope
from tensorrt_llm.config.disaggregation import Identity
from tensorrt_llm.quantization.calibration_file import digest

_SHOWN = 16  # Of a hash's digits.


def identity_of(decoder: Decoder, pool: PagePool, state_dtype: torch.dtype) -> Identity:
    """The names are worded for the error that a difference gives."""
    specs, geometry = [layer.spec for layer in pool.layers], pool.geometry
    stretched = any(isinstance(each, FixedRope) for each in decoder.model.modules())
    calibration: dict[str, torch.Tensor] = {}
    for index, side in enumerate(side for spec in specs for side in (spec.key, spec.value)):
        parts = {"scale": torch.tensor([side.scale])} | (side.transform.parts() if side.transform else {})
        calibration |= {f"{index}.{name}": x for name, x in parts.items()}
    sizes = [geometry.layer_bytes, geometry.ring_pages, *geometry.state_bytes]
    return {
        "model (a hash of its weights)": decoder.fingerprint[:_SHOWN],
        "tensor_parallel_size": str(decoder.ranks.size),
        "model's config (a hash)": _hashed({name: x for name, x in decoder.settings().items() if name != "dtype"}),
        "max_seq_len, which this model's RoPE depends on,": str(decoder.max_seq_len) if stretched else "",
        "cache format": specs[0].format.name,
        "cache recipe": specs[0].recipe.name,
        "mixed_precision_first_n and mixed_precision_last_n": f"{geometry.exact_first} and {geometry.exact_recent}",
        "mamba_ssm_cache_dtype": str(state_dtype) if geometry.state_bytes else "",
        "max_draft_len": str(geometry.max_drafts) if geometry.ring_pages or geometry.state_bytes else "",
        "tokens_per_block": str(geometry.tokens_per_block),
        "page layout": f"version {LAYOUT_VERSION}, {_hashed(sizes)}",
        "max_attention_window (a hash)": _hashed([vars(group) for group in geometry.groups]),
        "calibration": digest(calibration)[:_SHOWN],
    }


def _hashed(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:_SHOWN]
