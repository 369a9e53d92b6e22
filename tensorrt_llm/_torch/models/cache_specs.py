"""Each layer's cache spec, with its calibration from the user's file, the disk cache or a fresh run."""

import hashlib
import json
import os
from itertools import cycle
from pathlib import Path

from tensorrt_llm._torch.models.calibrate import calibrate
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.config.kv_cache import KvCacheConfig, resolve_format
from tensorrt_llm.errors import CalibrationFileError
from tensorrt_llm.files import cache_folder
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration import RECIPE_VERSION
from tensorrt_llm.quantization.calibration_file import Calibration, digest, load_calibration, save_calibration
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec

_FINGERPRINT_SAMPLES = 4096


def layer_specs(decoder: Decoder, config: KvCacheConfig) -> list[LayerSpec]:
    """The specs without their transforms, which is enough to size a pool."""
    cache_format, recipe = resolve_format(config, decoder.dtype)
    specs = []
    for shape, limit in zip(decoder.shapes, cycle(config.max_attention_window or [None])):
        window = min((each for each in (shape.window, limit) if each and each < decoder.max_seq_len), default=None)
        sides = SideSpec(shape.key_dim), SideSpec(shape.value_dim)
        specs.append(LayerSpec(cache_format, recipe, shape.kv_heads, *sides, config.tokens_per_block, window))
    return specs


def add_transforms(specs: list[LayerSpec], decoder: Decoder, file: Path | None) -> list[LayerSpec]:
    recipe = specs[0].recipe
    if not recipe.calibrated:
        return [spec.with_fixed_rotation(decoder.device) for spec in specs] if recipe.changes_basis else specs
    weights = _fingerprint(decoder)
    if file is not None:
        return _apply_file(specs, decoder, file.expanduser(), weights)

    path = _cache_path(decoder, weights)
    if os.path.exists(path):  # Unlike Path.exists, it takes an unreadable folder as a no.
        try:
            return _apply_file(specs, decoder, path, weights)
        except CalibrationFileError as error:
            logger.warning("Calibrating again: %s", error)
    calibration = Calibration(calibrate(decoder), weights)
    try:
        save_calibration(calibration, path)
        logger.info("Saved the calibration as %s", path)
    except OSError as error:
        logger.warning(
            "The calibration cannot be kept for next time (%s); set TLLM_CACHE_DIR to a writable folder", error
        )
    return _apply(specs, decoder, calibration)


def _apply(specs: list[LayerSpec], decoder: Decoder, calibration: Calibration) -> list[LayerSpec]:
    if len(calibration.layers) != len(specs):
        raise ValueError(f"it has {len(calibration.layers)} layers but the model has {len(specs)}")
    return [
        spec.with_transforms(key.to(decoder.device), value.to(decoder.device))
        for spec, (key, value) in zip(specs, calibration.layers, strict=True)
    ]


def _apply_file(specs: list[LayerSpec], decoder: Decoder, path: Path, weights: str) -> list[LayerSpec]:
    calibration = load_calibration(path)
    try:
        specs = _apply(specs, decoder, calibration)
    except ValueError as error:
        raise CalibrationFileError(
            f"the calibration file {path} is for another model: {error}; leave out calibration_file to calibrate afresh"
        ) from error
    if calibration.weights != weights:
        logger.warning("%s was made from other weights; accuracy will suffer unless they are close to these", path)
    return specs


def _fingerprint(decoder: Decoder) -> str:
    """Of an even sample of every weight, since reading a large model whole would slow every start."""
    samples = {}
    for name, weight in decoder.model.named_parameters():
        # An odd stride visits all columns. Rounding makes the three dtypes of one BF16 checkpoint agree.
        samples[name] = weight.detach().flatten()[:: weight.numel() // _FINGERPRINT_SAMPLES | 1].bfloat16().cpu()
    return digest({name: x for name, x in samples.items() if x.numel()})


def _cache_path(decoder: Decoder, weights: str) -> Path:
    # The whole config, since RoPE, windows and scales all shape the statistics.
    settings = decoder.model.config.to_dict()
    for name in ("_name_or_path", "transformers_version"):
        settings.pop(name, None)
    key = json.dumps(
        [RECIPE_VERSION, weights, str(decoder.dtype), decoder.max_seq_len, settings], sort_keys=True, default=str
    )
    return cache_folder() / "calibration" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"
