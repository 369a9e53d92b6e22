"""Each layer's cache spec, with its calibration from the user's file, the disk cache or a fresh run."""

import hashlib
import json
import os
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import torch
from torch.nn.functional import pad

from tensorrt_llm._torch.models.calibrate import calibrate
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.config.kv_cache import KvCacheConfig, resolve_format
from tensorrt_llm.errors import CalibrationFileError, CheckpointError, UnsupportedError
from tensorrt_llm.files import cache_folder
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration import RECIPE_VERSION
from tensorrt_llm.quantization.calibration_file import Calibration, load_calibration, save_calibration
from tensorrt_llm.quantization.checkpoint.kv_scales import KvScale
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan
from tensorrt_llm.quantization.formats import FORMATS
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.nvfp4 import E2M1_MAX
from tensorrt_llm.quantization.recipes import Transform
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec


def follow_checkpoint(config: KvCacheConfig, plan: QuantPlan | None) -> KvCacheConfig:
    """The config with `auto` replaced by the checkpoint's KV format, if it names one."""
    if plan is None or plan.kv_cache is None or config.dtype != "auto":
        return config
    if plan.kv_cache not in FORMATS:
        raise UnsupportedError(
            f"{plan.source} asks for a KV cache in {plan.kv_cache}, which is not supported; "
            f"set KvCacheConfig(dtype=...) to one of: {', '.join(FORMATS)}"
        )
    return config.frozen_copy(dtype=plan.kv_cache)


def layer_specs(decoder: Decoder, config: KvCacheConfig) -> list[LayerSpec]:
    """The specs without their transforms, which is enough to size a pool."""
    cache_format, recipe = resolve_format(config, decoder.dtype)
    specs = []
    for shape, limit in zip(decoder.shapes, cycle(config.max_attention_window or [None])):
        window = min((each for each in (shape.window, limit) if each and each < decoder.max_seq_len), default=None)
        sides = SideSpec(shape.key_dim), SideSpec(shape.value_dim)
        specs.append(LayerSpec(cache_format, recipe, shape.kv_heads, *sides, config.tokens_per_block, window))
    return specs


def add_checkpoint_scales(specs: list[LayerSpec], decoder: Decoder, made_for: str | None) -> list[LayerSpec]:
    """`made_for` is the format that the checkpoint names. Only the plain recipe has a use for a static scale."""
    cache_format, recipe = specs[0].format, specs[0].recipe
    if not decoder.kv_scales:
        return specs
    if recipe.changes_basis or cache_format.quant_algo not in (QuantAlgo.FP8, QuantAlgo.NVFP4):
        logger.info(
            "The checkpoint's KV scales are not used: a %s cache with the %s recipe needs none",
            cache_format.name,
            recipe.name,
        )
        return specs
    # NVFP4's scales are amax/448 or amax/2688, and nothing says which. FP8 must not saturate under either.
    room = E2M1_MAX if made_for == "nvfp4" and cache_format.quant_algo is QuantAlgo.FP8 else 1.0

    def scaled(layer: int, name: str, side: SideSpec) -> SideSpec:
        stored, heads = decoder.kv_scales.get((layer, name), KvScale(1 / room)), decoder.share(layer)
        if stored.offset is None:
            return replace(side, scale=stored.scale * room)
        if stored.offset.numel() != heads.total * side.dim:
            raise CheckpointError(
                f"layer {layer}'s {name}_bias has {stored.offset.numel()} values but needs {heads.total * side.dim}"
            )
        mean = pad(heads.of(stored.offset.view(heads.total, -1)), (0, side.padded_dim - side.dim))
        centring = Transform(torch.eye(side.padded_dim).repeat(len(mean), 1, 1), mean).to(decoder.device)
        return replace(side, scale=stored.scale * room, transform=centring)

    return [
        replace(spec, key=scaled(i, "k", spec.key), value=scaled(i, "v", spec.value)) for i, spec in enumerate(specs)
    ]


def add_transforms(specs: list[LayerSpec], decoder: Decoder, file: Path | None) -> list[LayerSpec]:
    recipe = specs[0].recipe
    if not recipe.calibrated:
        return [spec.with_fixed_rotation(decoder.device) for spec in specs] if recipe.changes_basis else specs
    if file is not None:
        return _apply_file(specs, decoder, file.expanduser())
    return recall_calibration(specs, decoder) or calibrate_and_keep(specs, decoder)


def recall_calibration(specs: list[LayerSpec], decoder: Decoder) -> list[LayerSpec] | None:
    path = _cache_path(decoder)
    if os.path.exists(path):  # Unlike Path.exists, it takes an unreadable folder as a no.
        try:
            return _apply_file(specs, decoder, path)
        except CalibrationFileError as error:
            logger.warning("Calibrating again: %s", error)
    return None


def calibrate_and_keep(specs: list[LayerSpec], decoder: Decoder) -> list[LayerSpec]:
    return keep_calibration(specs, decoder, calibrate(decoder))


def keep_calibration(
    specs: list[LayerSpec], decoder: Decoder, layers: list[tuple[Transform, Transform]]
) -> list[LayerSpec]:
    path, calibration = _cache_path(decoder), Calibration(layers, decoder.fingerprint)
    try:
        save_calibration(calibration, path)
        logger.info("Saved the calibration as %s", path)
    except OSError as error:
        logger.warning(
            "The calibration cannot be kept for next time (%s); set TLLM_CACHE_DIR to a writable folder", error
        )
    return apply_calibration(specs, decoder, calibration)


def apply_calibration(specs: list[LayerSpec], decoder: Decoder, calibration: Calibration) -> list[LayerSpec]:
    if len(calibration.layers) != len(specs):
        raise ValueError(f"it has {len(calibration.layers)} layers but the model has {len(specs)}")
    return [
        spec.with_transforms(key.to(decoder.device), value.to(decoder.device))
        for spec, (key, value) in zip(specs, calibration.layers, strict=True)
    ]


def _apply_file(specs: list[LayerSpec], decoder: Decoder, path: Path) -> list[LayerSpec]:
    calibration = load_calibration(path)
    try:
        specs = apply_calibration(specs, decoder, calibration)
    except ValueError as error:
        raise CalibrationFileError(
            f"the calibration file {path} is for another model: {error}; leave out calibration_file to calibrate afresh"
        ) from error
    if calibration.weights != decoder.fingerprint:
        logger.warning("%s was made from other weights; accuracy will suffer unless they are close to these", path)
    return specs


def _cache_path(decoder: Decoder) -> Path:
    key = json.dumps(
        [RECIPE_VERSION, decoder.fingerprint, str(decoder.dtype), decoder.max_seq_len, decoder.settings()],
        sort_keys=True,
        default=str,
    )
    return cache_folder() / "calibration" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"
