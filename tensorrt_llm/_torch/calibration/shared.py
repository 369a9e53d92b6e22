"""A calibration for several ranks. Its file has all heads, as one rank's has, and only the leader touches it."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from tensorrt_llm._torch.calibration import cache_specs
from tensorrt_llm._torch.calibration.calibrate import calibrate
from tensorrt_llm._torch.models.decoder import Decoder, HeadShare
from tensorrt_llm.quantization.recipes import Transform
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec


def add_shared_transforms(specs: list[LayerSpec], decoder: Decoder, file: Path | None) -> list[LayerSpec]:
    """`add_transforms`, for a model of any number of ranks."""
    ranks, leads = decoder.ranks, decoder.ranks.rank == 0
    if ranks.size == 1 or not specs[0].recipe.calibrated:
        return cache_specs.add_transforms(specs, decoder, file)
    blank = [replace(spec, kv_heads=share.total) for spec, share in zip(specs, decoder.shares, strict=True)]
    whole: list[LayerSpec] | None = blank
    given = None
    if leads and file:
        whole, given = cache_specs.apply_file(blank, decoder, file)
    elif leads:
        whole = cache_specs.recall_calibration(blank, decoder)
    if not ranks.least(whole is not None):
        layers = [(_gathered(decoder, i, k), _gathered(decoder, i, v)) for i, (k, v) in enumerate(calibrate(decoder))]
        whole = cache_specs.keep_calibration(blank, decoder, layers) if leads else blank
    own = [
        spec.with_transforms(_dealt(decoder, share, each.key), _dealt(decoder, share, each.value))
        for spec, share, each in zip(specs, decoder.shares, whole or blank, strict=True)
    ]
    is_doubtful = given is not None and cache_specs.needs_check(own, decoder, given)
    if not ranks.least(not is_doubtful):
        cache_specs.check_calibration(own, decoder, given, file or Path())
    return own


def _gathered(decoder: Decoder, layer: int, own: Transform) -> Transform:
    def whole(x: Tensor) -> Tensor:
        return decoder.copies_of_heads(layer, x)[:, 0].contiguous()

    assert own.mean is not None
    assert own.feedback is not None
    return Transform(whole(own.basis), whole(own.mean), whole(own.feedback))


def _dealt(decoder: Decoder, share: HeadShare, side: SideSpec) -> Transform:
    """This rank's heads of the leader's transform."""

    def own(name: str, dims: int) -> Tensor:
        x = getattr(side.transform, name) if side.transform else torch.empty(share.total, *[side.padded_dim] * dims)
        return share.of(decoder.ranks.of_leader(x)).clone()

    return Transform(own("basis", 2), own("mean", 1), own("feedback", 2)).to(decoder.device)
