"""What a user's own transformers model needs of a cache: each layer's attention, and its calibrated spec."""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tensorrt_llm._torch.attention_backend.trtllm import check_gpu_kernels
from tensorrt_llm._torch.calibration.cache_specs import add_transforms, layer_specs
from tensorrt_llm._torch.loading.architectures import check_architecture, refusal
from tensorrt_llm._torch.loading.mixers import borrowing_mixers
from tensorrt_llm._torch.loading.probe import PROBE, probe
from tensorrt_llm._torch.loading.sources import Source
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.models.rope import resolve_max_seq_len
from tensorrt_llm._torch.models.text_model import text_config, text_model
from tensorrt_llm._torch.modules.mixers.attention import AttentionShape
from tensorrt_llm._torch.modules.mixers.indexers import INDEXERS
from tensorrt_llm.config.kv_cache import KvCacheConfig
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.integrations.transformers.routing import implementation, lock_of
from tensorrt_llm.quantization.spec import LayerSpec


class Layers(NamedTuple):
    shapes: list[AttentionShape]
    cache_layers: list[int]  # The spec that each attention layer reads.
    specs: list[LayerSpec]


# Each model's latest, so that its caches share one calibration.
_known: WeakKeyDictionary[Any, tuple[object, Layers]] = WeakKeyDictionary()


def layers_of(model: Any, config: KvCacheConfig) -> Layers:
    _check(model)
    fingerprint = Source(model).fingerprint()
    key = fingerprint, model.dtype, model.device, model.config.to_json_string(), config.model_dump_json()
    with lock_of(text_model(model)):
        if model not in _known or _known[model][0] != key or config.calibration_file:
            with implementation(text_config(model.config), PROBE), borrowing_mixers(model):
                decoder = probe(model, resolve_max_seq_len(model.config, None))
                sampled = Source(model).sampled_fingerprint() if config.calibration_file else ""
                decoder = replace(decoder, fingerprint=fingerprint, sampled_fingerprint=sampled)
                _known[model] = key, _calibrated(decoder, config)
        return _known[model][1]


def _calibrated(decoder: Decoder, config: KvCacheConfig) -> Layers:
    specs = add_transforms(layer_specs(decoder, config), decoder, config.calibration_file)
    check_gpu_kernels(specs, decoder.device)
    return Layers(decoder.shapes, list(map(decoder.cache_layer_of, range(len(decoder.shapes)))), specs)


def _check(model: Any) -> None:
    if not callable(getattr(model, "can_generate", None)) or not model.can_generate():
        raise TypeError(f"Nvfp4Cache takes a model from AutoModelForCausalLM, not a {type(model).__name__}")
    check_architecture(model.config, trust_remote_code=True)
    if text_config(model.config).model_type in INDEXERS:
        raise refusal(model.config, "Nvfp4Cache keeps no indexer's keys, and only LLM has its sparse attention")
    if model.training:
        raise UnsupportedError("the model is in training mode, but the cache has no gradients; call model.eval()")
    devices = {each.device for each in model.parameters()}
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(
            f"the model is on {', '.join(sorted(map(str, devices)))}, but must be whole on the CPU or one GPU"
        )
