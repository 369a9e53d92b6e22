"""Upstream's names for quantization schemes, and the flags that each one stands for."""

from enum import IntFlag, StrEnum, auto


class QuantAlgo(StrEnum):
    """A scheme for weights or for the KV cache. Each member's value is its name."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name

    W8A16 = auto()
    W4A16 = auto()
    W4A16_AWQ = auto()
    W4A8_AWQ = auto()
    W8A16_GPTQ = auto()
    W4A16_GPTQ = auto()
    W8A8_SQ_PER_CHANNEL = auto()
    W8A8_SQ_PER_TENSOR_PLUGIN = auto()
    W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN = auto()
    W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN = auto()
    W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN = auto()
    W4A8_QSERVE_PER_GROUP = auto()
    W4A8_QSERVE_PER_CHANNEL = auto()
    FP8 = auto()
    FP8_PER_CHANNEL_PER_TOKEN = auto()
    FP8_BLOCK_SCALES = auto()
    INT8 = auto()
    MIXED_PRECISION = auto()
    NVFP4 = auto()
    W4A8_NVFP4_FP8 = auto()
    W4A8_MXFP4_FP8 = auto()
    W4A8_MXFP4_MXFP8 = auto()
    W4A16_MXFP4 = auto()
    NO_QUANT = auto()
    MXFP8 = auto()
    MXFP4 = auto()
    FP8_DYNAMIC = auto()  # Ours, for the KV cache only: FP8 with a scale for each token and head.


class QuantMode(IntFlag):
    """What is quantized, and how. The bits are upstream's, up to W4A16_MXFP4."""

    INT4_WEIGHTS = auto()
    INT8_WEIGHTS = auto()
    ACTIVATIONS = auto()
    PER_CHANNEL = auto()
    PER_TOKEN = auto()
    PER_GROUP = auto()
    INT8_KV_CACHE = auto()
    FP8_KV_CACHE = auto()
    FP8_QDQ = auto()
    FP8_ROWWISE = auto()
    FP8_1x128_128x128 = auto()
    W4A8_QSERVE = auto()
    NVFP4 = auto()
    NVFP4_KV_CACHE = auto()
    W4A8_NVFP4_FP8 = auto()
    W4A8_MXFP4_FP8 = auto()
    W4A8_MXFP4_MXFP8 = auto()
    W4A16_MXFP4 = auto()
    MXFP8 = auto()
    MXFP4 = auto()

    def has_int8_kv_cache(self) -> bool:
        return QuantMode.INT8_KV_CACHE in self

    def has_fp8_kv_cache(self) -> bool:
        return QuantMode.FP8_KV_CACHE in self

    def has_fp4_kv_cache(self) -> bool:
        return QuantMode.NVFP4_KV_CACHE in self

    def has_kv_cache_quant(self) -> bool:
        return bool(self & _KV_CACHE_BITS)

    def set_int8_kv_cache(self) -> "QuantMode":
        return self | QuantMode.INT8_KV_CACHE

    def set_fp8_kv_cache(self) -> "QuantMode":
        return self | QuantMode.FP8_KV_CACHE

    def set_fp4_kv_cache(self) -> "QuantMode":
        return self | QuantMode.NVFP4_KV_CACHE

    def has_fp8_qdq(self) -> bool:
        return QuantMode.FP8_QDQ in self

    def has_fp8_rowwise(self) -> bool:
        return QuantMode.FP8_ROWWISE in self

    def has_fp8_block_scales(self) -> bool:
        return QuantMode.FP8_1x128_128x128 in self

    def has_nvfp4(self) -> bool:
        return QuantMode.NVFP4 in self

    def is_weight_only(self) -> bool:
        return bool(self & (QuantMode.INT4_WEIGHTS | QuantMode.INT8_WEIGHTS)) and QuantMode.ACTIVATIONS not in self

    def has_any_quant(self, exclude_kv_cache: bool = False) -> bool:
        """Whether anything is quantized. Modules with weights pass `exclude_kv_cache=True`."""
        ignored = _GRANULARITY_BITS | _KV_CACHE_BITS if exclude_kv_cache else _GRANULARITY_BITS
        return bool(self & ~ignored)

    @staticmethod
    def from_description(
        quantize_weights: bool = False,
        quantize_activations: bool = False,
        per_token: bool = False,
        per_channel: bool = False,
        per_group: bool = False,
        use_int4_weights: bool = False,
        **uses: bool,
    ) -> "QuantMode":
        """Builds a mode from switches. The further ones are named like `use_fp8_kv_cache` and `use_nvfp4`."""
        if quantize_activations and not quantize_weights:
            raise ValueError("quantize_activations needs quantize_weights")
        if (per_token or per_channel) and not quantize_activations:
            raise ValueError("per_token and per_channel need quantize_weights and quantize_activations")
        if unknown := sorted(uses.keys() - _SWITCHES.keys()):
            raise TypeError(f"unknown switches {unknown}; the known ones are: {', '.join(_SWITCHES)}")
        switches = [
            (quantize_weights, QuantMode.INT4_WEIGHTS if use_int4_weights else QuantMode.INT8_WEIGHTS),
            (quantize_activations, QuantMode.ACTIVATIONS),
            (per_token, QuantMode.PER_TOKEN),
            (per_channel, QuantMode.PER_CHANNEL),
            (per_group, QuantMode.PER_GROUP),
            *((on, _SWITCHES[name]) for name, on in uses.items()),
        ]
        mode = QuantMode(0)
        for on, bits in switches:
            if on:
                mode |= bits
        return mode

    @staticmethod
    def from_quant_algo(
        quant_algo: QuantAlgo | None = None, kv_cache_quant_algo: QuantAlgo | None = None
    ) -> "QuantMode":
        for what, algo, modes in (("weights", quant_algo, _WEIGHTS), ("KV cache", kv_cache_quant_algo, _KV_CACHE)):
            if algo is not None and algo not in modes:
                raise ValueError(f"{algo} is no scheme for the {what}; use None or one of: {', '.join(modes)}")
        weights = _WEIGHTS[quant_algo] if quant_algo else QuantMode(0)
        return weights | _KV_CACHE[kv_cache_quant_algo] if kv_cache_quant_algo else weights


_KV_CACHE_BITS = QuantMode.INT8_KV_CACHE | QuantMode.FP8_KV_CACHE | QuantMode.NVFP4_KV_CACHE
_GRANULARITY_BITS = QuantMode.PER_CHANNEL | QuantMode.PER_TOKEN | QuantMode.PER_GROUP
_SMOOTH_QUANT = QuantMode.INT8_WEIGHTS | QuantMode.ACTIVATIONS
_QSERVE = QuantMode.INT4_WEIGHTS | QuantMode.ACTIVATIONS | QuantMode.W4A8_QSERVE

_KV_CACHE = {
    QuantAlgo.INT8: QuantMode.INT8_KV_CACHE,
    QuantAlgo.FP8: QuantMode.FP8_KV_CACHE,
    QuantAlgo.FP8_DYNAMIC: QuantMode.FP8_KV_CACHE,
    QuantAlgo.NVFP4: QuantMode.NVFP4_KV_CACHE,
}

_WEIGHTS = {
    QuantAlgo.W8A16: QuantMode.INT8_WEIGHTS,
    QuantAlgo.W4A16: QuantMode.INT4_WEIGHTS,
    QuantAlgo.W4A16_AWQ: QuantMode.INT4_WEIGHTS | QuantMode.PER_GROUP,
    QuantAlgo.W4A8_AWQ: QuantMode.INT4_WEIGHTS | QuantMode.PER_GROUP,
    QuantAlgo.W8A16_GPTQ: QuantMode.INT8_WEIGHTS | QuantMode.PER_GROUP,
    QuantAlgo.W4A16_GPTQ: QuantMode.INT4_WEIGHTS | QuantMode.PER_GROUP,
    QuantAlgo.W8A8_SQ_PER_CHANNEL: _SMOOTH_QUANT | QuantMode.PER_CHANNEL,
    QuantAlgo.W8A8_SQ_PER_TENSOR_PLUGIN: _SMOOTH_QUANT,
    QuantAlgo.W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN: _SMOOTH_QUANT | QuantMode.PER_CHANNEL | QuantMode.PER_TOKEN,
    QuantAlgo.W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN: _SMOOTH_QUANT | QuantMode.PER_CHANNEL,
    QuantAlgo.W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN: _SMOOTH_QUANT | QuantMode.PER_TOKEN,
    QuantAlgo.W4A8_QSERVE_PER_GROUP: _QSERVE | QuantMode.PER_GROUP,
    QuantAlgo.W4A8_QSERVE_PER_CHANNEL: _QSERVE,
    QuantAlgo.FP8: QuantMode.FP8_QDQ,
    QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN: QuantMode.FP8_ROWWISE | QuantMode.PER_CHANNEL | QuantMode.PER_TOKEN,
    QuantAlgo.FP8_BLOCK_SCALES: QuantMode.FP8_1x128_128x128,
    QuantAlgo.MIXED_PRECISION: QuantMode(0),
    QuantAlgo.NVFP4: QuantMode.NVFP4,
    QuantAlgo.W4A8_NVFP4_FP8: QuantMode.W4A8_NVFP4_FP8,
    QuantAlgo.W4A8_MXFP4_FP8: QuantMode.W4A8_MXFP4_FP8,
    QuantAlgo.W4A8_MXFP4_MXFP8: QuantMode.W4A8_MXFP4_MXFP8,
    QuantAlgo.W4A16_MXFP4: QuantMode.W4A16_MXFP4,
    QuantAlgo.NO_QUANT: QuantMode(0),
    QuantAlgo.MXFP8: QuantMode.MXFP8,
    QuantAlgo.MXFP4: QuantMode.MXFP4,
}

_SWITCHES = {
    "use_int8_kv_cache": QuantMode.INT8_KV_CACHE,
    "use_fp8_kv_cache": QuantMode.FP8_KV_CACHE,
    "use_fp8_qdq": QuantMode.FP8_QDQ,
    "use_fp8_block_scales": QuantMode.FP8_1x128_128x128,
    "use_fp8_rowwise": _WEIGHTS[QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN],
    "use_nvfp4": QuantMode.NVFP4,
    "use_w4a8_nvfp4_fp8": QuantMode.W4A8_NVFP4_FP8,
    "use_w4a8_qserve": QuantMode.W4A8_QSERVE,
    "use_w4a8_mxfp4_fp8": QuantMode.W4A8_MXFP4_FP8,
    "use_w4a8_mxfp4_mxfp8": QuantMode.W4A8_MXFP4_MXFP8,
    "use_w4a16_mxfp4": QuantMode.W4A16_MXFP4,
}
