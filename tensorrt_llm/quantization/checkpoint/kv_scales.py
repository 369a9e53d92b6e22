"""The KV cache's static scales in a checkpoint, under each name that they go by."""

import re
from dataclasses import dataclass

from torch import Tensor

from tensorrt_llm.quantization.checkpoint.shards import FLOATS, Shards

_LAYER = r"\.(?P<layer>\d+)\.(?:\w+\.)*"
_SCALE = re.compile(
    rf"{_LAYER}(?:(?P<sides>k|v|kv)_(?P<inverted>global_)?scale|(?P<projection>k|v)_proj\.output_scale)$"
)
_OFFSET = re.compile(rf"{_LAYER}(?P<side>k|v)_proj\.(?P=side)_bias$")
# Of queries and attention weights, which we never quantize, and the zero points of symmetric formats.
_UNNEEDED = re.compile(rf"{_LAYER}(?:(?:q|prob)_(?:global_)?scale|q_proj\.output_scale|[qkv]_zero_point)$")


@dataclass(frozen=True)
class KvScale:
    """One layer's keys, or its values, were measured as (x - offset) / scale."""

    scale: float
    offset: Tensor | None = None  # [kv_heads * dim]


KvScales = dict[tuple[int, str], KvScale]  # By layer, and "k" or "v".


def take_kv_scales(shards: Shards, layers: int) -> KvScales:
    scales: dict[tuple[int, str], float] = {}
    names, offsets = {}, {}
    for name, tensor in list(shards.tensors.items()):
        if match := _SCALE.search(name):
            values = shards.take_scales(name, FLOATS, *tensor.shape).float()
            if not values.numel() or values.min() <= 0:
                raise shards.error(name, "must be positive")
            for side in match["sides"] or match["projection"]:
                # Where each head has its own, the largest fits all.
                scales[int(match["layer"]), side] = float((1 / values if match["inverted"] else values).max())
                names[int(match["layer"]), side] = name
        elif match := _OFFSET.search(name):
            offsets[int(match["layer"]), match["side"]] = (
                shards.take_scales(name, FLOATS, *tensor.shape).float().flatten().clone()
            )
        elif _UNNEEDED.search(name):
            del shards.tensors[name]
    for (layer, side), name in names.items():
        other = "v" if side == "k" else "k"
        if layer < layers and (layer, other) not in scales:
            raise shards.error(re.sub(rf"\.{side}_", f".{other}_", name), f"is missing, though {name} is there")
    return {key: KvScale(scale, offsets.get(key)) for key, scale in scales.items() if key[0] < layers}
