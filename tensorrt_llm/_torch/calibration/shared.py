"""A calibration for several ranks. Its file has all heads, as one rank's has, and only the leader touches it."""

from dataclasses import replace
from pathlib import Path

import torch

from tensorrt_llm._torch.calibration import cache_specs
from tensorrt_llm._torch.calibration.calibrate import calibrate
from tensorrt_llm._torch.models.decoder import Decoder, HeadShare
from tensorrt_llm.quantization.recipes import Transform, part_shapes
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec


def add_shared_transforms(specs: list[LayerSpec], decoder: Decoder, file: Path | None) -> list[LayerSpec]:
    """`add_transforms`, for a model of any number of ranks."""
    ranks, leads = decoder.ranks, decoder.ranks.rank == 0
    if ranks.size == 1 or not specs[0].recipe.calibrated:
        return cache_specs.add_transforms(specs, decoder, file)
    shares = list(map(decoder.share, decoder.cached_layers))
    blank = [replace(spec, kv_heads=share.total) for spec, share in zip(specs, shares, strict=True)]
    whole: list[LayerSpec] | None = blank
    given = None
    if leads and file:
        whole, given = cache_specs.apply_file(blank, decoder, file)
    elif leads:
        whole = cache_specs.recall_calibration(blank, decoder)
    if not ranks.least(whole is not None):
        layers = [
            (_gathered(decoder, i, k), _gathered(decoder, i, v))
            for i, (k, v) in zip(decoder.cached_layers, calibrate(decoder), strict=True)
        ]
        whole = cache_specs.keep_calibration(blank, decoder, layers) if leads else blank
    own = [
        spec.with_transforms(_dealt(decoder, share, each.key, True), _dealt(decoder, share, each.value, False))
        for spec, share, each in zip(specs, shares, whole or blank, strict=True)
    ]
    is_doubtful = given is not None and cache_specs.needs_check(own, decoder, given)
    if not ranks.least(not is_doubtful):
        cache_specs.check_calibration(own, decoder, given, file or Path())
    return own


def _gathered(decoder: Decoder, layer: int, own: Transform) -> Transform:
    return own.map(lambda x: decoder.copies_of_heads(layer, x)[:, 0].contiguous())


def _dealt(decoder: Decoder, share: HeadShare, side: SideSpec, of_keys: bool) -> Transform:
    """This rank's heads of the leader's transform."""
    shapes = part_shapes(side.padded_dim, of_keys)
    whole = side.transform or Transform(**{name: torch.empty(share.total, *shape) for name, shape in shapes.items()})
    return whole.map(lambda x: share.of(decoder.ranks.of_leader(x)).clone()).to(decoder.device)
