"""Upstream's config classes for features that we lack. A script can import them, and is refused when it makes one."""

from tensorrt_llm.errors import UnsupportedError

_FEATURES = {
    "speculative decoding of this kind": (
        *("AutoDecodingConfig", "DFlashDecodingConfig", "EagleDecodingConfig", "Eagle3DecodingConfig"),
        *("LookaheadDecodingConfig", "MedusaDecodingConfig", "MTPDecodingConfig", "PARDDecodingConfig"),
        *("SAEnhancerConfig", "SaveHiddenStatesDecodingConfig", "UserProvidedDecodingConfig"),
    ),
    "choosing a sparse attention": (
        *("DeepSeekSparseAttentionConfig", "DeepSeekV4SparseAttentionConfig", "MiniMaxM3SparseAttentionConfig"),
        *("QSASparseAttentionConfig", "RocketSparseAttentionConfig", "SkipSoftmaxAttentionConfig"),
    ),
    "compressing only a part of the cache": (
        "ColdPageQuantizationCompressionConfig",
        "TriAttentionKvCacheCompressionConfig",
    ),
    "building a TensorRT engine": ("BuildConfig", "BuildCacheConfig", "CalibConfig", "ExtendedRuntimePerfKnobConfig"),
    "choosing how to schedule": ("BlockReuseConfig", "DynamicBatchConfig", "SchedulerConfig"),
    "an external KV store": ("KvCacheConnectorConfig",),
    "reporting cache events": ("KVEventsConfig",),
    "a priority for cached pages": ("KvCacheRetentionConfig",),
    "sizing the adapters' cache apart from lora_config": ("PeftCacheConfig",),
}


def _refusing(name: str, feature: str) -> type:
    def refuse(*_: object, **__: object) -> None:
        raise UnsupportedError(f"{name} is for {feature}, which is not supported; leave it out")

    return type(name, (), {"__init__": refuse})


CLASSES = {name: _refusing(name, feature) for feature, names in _FEATURES.items() for name in names}
globals().update(CLASSES)
