"""Quantizes a model's weights block by block, and writes them as a checkpoint."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tensorrt_llm.exporter.layers import Layer, Selection, Unit, block_of
from tensorrt_llm.exporter.options import QuantizeOptions
from tensorrt_llm.exporter.statistics import Statistics
from tensorrt_llm.quantization.checkpoint import compressed_tensors, modelopt
from tensorrt_llm.quantization.checkpoint.shard_writer import ShardWriter
from tensorrt_llm.quantization.mode import QuantAlgo
from tensorrt_llm.quantization.weights.formats import WEIGHT_FORMATS
from tensorrt_llm.quantization.weights.packed import PackedWeight
from tensorrt_llm.quantization.weights.rounding import quantize_weight, tensor_scale

_LAYOUTS: dict[str, Any] = {"llm_compressor": compressed_tensors, "modelopt": modelopt}
STATIC_INPUT_SCALES = (QuantAlgo.FP8, QuantAlgo.NVFP4)
_HEAD_FORMAT = WEIGHT_FORMATS[QuantAlgo.W8A16]


def _checked_amax(layer: Layer) -> float:
    amax = float(layer.weight.abs().max())
    if not amax < torch.inf:
        raise ValueError(f"the tensor {layer.name}.weight holds NaN or infinity; check the model's weights")
    return amax


class Export:
    def __init__(
        self,
        selection: Selection,
        statistics: Statistics | None,
        options: QuantizeOptions,
        device: torch.device,
        experts_amax: float | None,
    ) -> None:
        self._selection, self._statistics, self._options, self._device = selection, statistics, options, device
        self._format, self._layout = selection.format, _LAYOUTS[options.format]
        self._experts_amax = experts_amax

    def configs(self) -> tuple[Any, dict[str, Any]]:
        """config.json's quantization_config, and the further files by name."""
        inline, files = self._layout.configs(self._format, self._selection.ignored, self._options.kv_cache_dtype)
        if head := self._selection.head:
            inline = compressed_tensors.with_group(inline, _HEAD_FORMAT, head.names)
        return inline, files

    def write(self, folder: Path) -> None:
        selection = self._selection
        tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in selection.unquantized.items():
            turned = self._layout is modelopt and name.removesuffix(".weight") in selection.convolutions
            tensors[block_of(name)][name] = tensor.T if turned else tensor
        units = defaultdict(list)
        for unit in selection.units:
            units[block_of(unit.parameters[0])].append(unit)
        writer = ShardWriter(folder)
        writer.add(dict(self._kv_scales()))
        for block in tqdm(
            dict.fromkeys([*tensors, *units]), f"Quantizing to {self._format.algo}", unit="block", leave=False
        ):
            stored = selection.names.stored(tensors[block])
            for unit in units[block]:
                stored |= dict(self._unit_tensors(unit))
            writer.add(stored)
        if selection.head:
            writer.add(self._head_tensors(*selection.head.layers))
        writer.add(selection.towers)
        writer.finish()

    def _head_tensors(self, layer: Layer) -> dict[str, Tensor]:
        _checked_amax(layer)
        packed = quantize_weight(layer.weight.to(self._device), _HEAD_FORMAT, float_scales=layer.weight.dtype)
        return {f"{layer.name}.{part}": x for part, x in self._layout.weight_tensors(packed.by_row(Tensor.cpu)).items()}

    def _kv_scales(self) -> Iterator[tuple[str, Tensor]]:
        if self._statistics is None or self._options.kv_cache_dtype is None:
            return
        for module, sides in self._statistics.kv_amax.items():
            for side, amax in zip("kv", sides.tolist(), strict=True):
                scale = torch.tensor(tensor_scale(WEIGHT_FORMATS[QuantAlgo.FP8], amax))
                name = self._layout.kv_scale_name(self._selection.names.stored_module(module), side)
                yield name, scale if self._layout is modelopt else scale[None]

    def _unit_tensors(self, unit: Unit) -> Iterator[tuple[str, Tensor]]:
        fused = defaultdict(list)  # Engines that fuse NVFP4 layers need one tensor scale for them.
        for layer in unit.layers:
            fused[None if layer.expert is None else (layer.module, layer.expert)].append(layer)
        for layers in fused.values():
            sizes = list(map(_checked_amax, layers))
            for layer in layers:
                amax = max(sizes) if layer.expert is None else self._experts_amax or max(sizes)
                tensors = self._layout.weight_tensors(self._quantized(layer, amax))
                for part, tensor in (tensors | ({} if layer.bias is None else {"bias": layer.bias})).items():
                    yield f"{layer.name}.{part}", tensor

    def _quantized(self, layer: Layer, amax: float) -> PackedWeight:
        importance = input_scale = None
        if self._statistics is not None:
            if layer.module not in self._statistics.inputs:
                raise ValueError(f"no calibration token reached {layer.name}; add it to the ignored layers")
            inputs = self._statistics.inputs[layer.module]
            importance = None if self._options.disable_opt_rtn else inputs.importance(layer.expert or 0)
            if self._format.algo in STATIC_INPUT_SCALES:
                input_scale = tensor_scale(self._format, inputs.amax(layer.expert or 0))
        # compressed-tensors' readers keep scales in the model's type, so they are rounded to it before the codes are.
        float_scales = layer.weight.dtype if self._layout is compressed_tensors else torch.float32
        packed = quantize_weight(layer.weight.to(self._device), self._format, importance, amax, float_scales)
        return replace(packed.by_row(Tensor.cpu), input_scale=input_scale)
