"""Each layer's cache spec, with its calibration from the user's file, the disk cache or a fresh run."""

import hashlib
import json
import os
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import torch
from torch.nn.functional import pad

from tensorrt_llm._torch.calibration.calibrate import calibrate
from tensorrt_llm._torch.calibration.check import harm_of
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.config.kv_cache import KvCacheConfig, resolve_format
from tensorrt_llm.errors import CalibrationFileError, CheckpointError, UnsupportedError
from tensorrt_llm.files import cache_folder, write_atomically
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration import RECIPE_VERSION
from tensorrt_llm.quantization.calibration_file import Calibration, load_calibration, save_calibration
from tensorrt_llm.quantization.checkpoint.plan import QuantPlan
from tensorrt_llm.quantization.formats import FORMATS
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.nvfp4 import E2M1_MAX
from tensorrt_llm.quantization.recipes import Transform
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec

_REMEDY = "leave out calibration_file, or remove the file if it is the checkpoint's, to calibrate afresh"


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


def layer_specs(decoder: Decoder, config: KvCacheConfig, max_drafts: int = 0) -> list[LayerSpec]:
    """The specs without their transforms, which is enough to size a pool."""
    cache_format, recipe = resolve_format(config, decoder.dtype)
    specs, ring = [], config.ring_sizes(decoder.max_seq_len)
    for layer, limit in zip(decoder.cached_layers, cycle(config.max_attention_window or [None])):
        shape = decoder.shapes[layer]
        window = min((each for each in (shape.window, limit) if each and each < decoder.max_seq_len), default=None)
        # A latent's few RoPE channels would cause most of its loss.
        has_residual = shape.latent and cache_format.quant_algo is QuantAlgo.NVFP4 and recipe.changes_basis
        sides = SideSpec(shape.key_dim, has_residual=has_residual), SideSpec(shape.value_dim)
        spec = LayerSpec(
            cache_format, recipe, shape.kv_heads, *sides, config.tokens_per_block, window, max_drafts, *ring
        )
        specs.append(replace(spec, max_seq_len=decoder.max_seq_len, latent=shape.latent, index=shape.index))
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
    if lacking := [str(layer) for layer in decoder.cached_layers if decoder.kv_scale(layer, "k") is None]:
        raise CheckpointError(
            f"the checkpoint has KV scales, but none for layer {', '.join(lacking)}, and the plain recipe needs them "
            "for all; set KvCacheConfig(recipe='calibrated'), which needs none"
        )
    # NVFP4's scales are amax/448 or amax/2688, and nothing says which. FP8 must not saturate under either.
    room = E2M1_MAX if made_for == "nvfp4" and cache_format.quant_algo is QuantAlgo.FP8 else 1.0

    def scaled(layer: int, name: str, side: SideSpec) -> SideSpec:
        stored, heads = decoder.kv_scale(layer, name), decoder.share(layer)
        assert stored is not None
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
        replace(spec, key=scaled(i, "k", spec.key), value=scaled(i, "v", spec.value))
        for i, spec in zip(decoder.cached_layers, specs, strict=True)
    ]


def add_transforms(specs: list[LayerSpec], decoder: Decoder, file: Path | None) -> list[LayerSpec]:
    recipe = specs[0].recipe
    if not recipe.calibrated:
        return [spec.with_fixed_rotation(decoder.device) for spec in specs] if recipe.changes_basis else specs
    if file is None:
        return recall_calibration(specs, decoder) or calibrate_and_keep(specs, decoder)
    given, calibration = apply_file(specs, decoder, file)
    if needs_check(given, decoder, calibration):
        check_calibration(given, decoder, calibration, file)
    return given


def recall_calibration(specs: list[LayerSpec], decoder: Decoder) -> list[LayerSpec] | None:
    path = _cache_path(decoder)
    if os.path.exists(path):  # Unlike Path.exists, it takes an unreadable folder as a no.
        try:
            return apply_file(specs, decoder, path)[0]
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


def apply_file(specs: list[LayerSpec], decoder: Decoder, path: Path) -> tuple[list[LayerSpec], Calibration]:
    calibration = load_calibration(path.expanduser())
    try:
        return apply_calibration(specs, decoder, calibration), calibration
    except ValueError as error:
        raise CalibrationFileError(
            f"the calibration file {path} is for another model: {error}; leave out calibration_file to calibrate afresh"
        ) from error


def needs_check(specs: list[LayerSpec], decoder: Decoder, calibration: Calibration) -> bool:
    """Whether it names other weights, and has not yet been found good for these."""
    if calibration.weights and calibration.weights in (decoder.fingerprint, decoder.sampled_fingerprint):
        return False
    return not os.path.exists(_approval_path(specs, decoder, calibration))


def check_calibration(
    specs: list[LayerSpec], decoder: Decoder, calibration: Calibration | None, path: Path, remedy: str = _REMEDY
) -> None:
    """Refuses it if it harms. All ranks call it, each with its own heads' `specs`. Those with `calibration` decide."""
    logger.info("%s may be from other weights, so its accuracy on these is measured, once", path)
    fresh = apply_calibration(specs, decoder, Calibration(calibrate(decoder), decoder.fingerprint))
    harm = harm_of(decoder, specs, fresh)
    if calibration is None:
        return
    if harm:
        raise CalibrationFileError(
            f"the calibration file {path} seems to be from other weights, and harms these: {harm}; {remedy}"
        )
    try:
        write_atomically(_approval_path(specs, decoder, calibration), b"")
    except OSError as error:
        logger.warning("The result cannot be kept for next time (%s); set TLLM_CACHE_DIR to a writable folder", error)


def _approval_path(specs: list[LayerSpec], decoder: Decoder, calibration: Calibration) -> Path:
    name = f"{_cache_path(decoder).stem}-{calibration.checksum[:32]}-{specs[0].format.name}"
    return cache_folder() / "approved_calibrations" / name


def _cache_path(decoder: Decoder) -> Path:
    key = json.dumps(
        [RECIPE_VERSION, decoder.fingerprint, str(decoder.dtype), decoder.max_seq_len, decoder.settings()],
        sort_keys=True,
        default=str,
    )
    return cache_folder() / "calibration" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"
