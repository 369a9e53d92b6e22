"""vLLM's worker, which also puts quantizers in the model and calibrates them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.tokenizers import cached_tokenizer_from_config

from tensorrt_llm._torch.calibration.samples import Samples, cut_samples, run_samples, start_token_of
from tensorrt_llm.documents import read_documents
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.integrations.vllm.decoder import VllmDecoder
from tensorrt_llm.integrations.vllm.fakequant.presets import Preset, rule_for
from tensorrt_llm.integrations.vllm.fakequant.quantizer import Quantizer
from tensorrt_llm.integrations.vllm.fakequant.settings import Settings
from tensorrt_llm.integrations.vllm.plain_layers import PlainExperts, PlainLinear
from tensorrt_llm.integrations.vllm.ranks import PlatformWorker, largest_on_any_rank

_TEXT_TOKENS, _OWN_TOKENS = 512, 64  # In a sample.
_ATTENTION = ("q_bmm_quantizer", "k_bmm_quantizer", "v_bmm_quantizer")


class FakeQuantWorker(PlatformWorker):
    def load_model(self, **options: Any) -> None:
        settings = Settings.read()
        self._refuse_unsupported()
        samples = self._samples(settings)
        super().load_model(**options)
        decoder = VllmDecoder.of(self.get_model(), self.vllm_config)
        weights = _add_to_layers(decoder.model, settings.layers)
        for layer in decoder.layers:
            for name in _ATTENTION:
                layer.add_module(name, Quantizer(rule_for(name, settings.kv_cache)))
            layer.forward = partial(_attend, layer, layer.forward)
        quantizers = {name: each for name, each in decoder.model.named_modules() if isinstance(each, Quantizer)}
        with torch.no_grad():
            for quantizer, matrix in weights:
                quantizer(matrix)
            if any(each.needs_amax for each in quantizers.values()):
                run_samples(decoder, samples, lambda at, _, *qkv: _quantized(decoder.layers[at], qkv), "Calibrating")
            self._finish(quantizers)
            for quantizer, matrix in weights:
                matrix.copy_(quantizer(matrix))
        for name, quantizer in quantizers.items():
            print(f"{name} {quantizer.describe()}", flush=True)

    def _refuse_unsupported(self) -> None:
        model = self.model_config
        features = {
            "pipeline parallelism": self.parallel_config.pipeline_parallel_size > 1,
            "speculative decoding": self.speculative_config,
            "LoRA": self.lora_config,
            "a compiled model": not model.enforce_eager,
            "vLLM's own quantized KV cache": self.cache_config.cache_dtype not in ("auto", "bfloat16", "float16"),
            "pooling, multimodal or diffusion models": model.runner_type != "generate"
            or model.is_multimodal_model
            or model.is_diffusion,
            "state-space layers or latent attention": model.is_hybrid or model.is_attention_free or model.use_mla,
        }
        if used := [name for name, is_used in features.items() if is_used]:
            raise UnsupportedError(f"fake quantization cannot serve {used[0]}; go without it")

    def _samples(self, settings: Settings) -> Samples:
        if settings.dataset is None:
            return Samples(settings.samples, _OWN_TOKENS, start_token=start_token_of(self.model_config.hf_config))
        tokenizer = cached_tokenizer_from_config(self.model_config)
        if tokenizer is None:
            raise ValueError("QUANT_DATASET needs the tokenizer; leave out --skip-tokenizer-init")
        documents, length = (
            read_documents(settings.dataset, tokenizer),
            min(_TEXT_TOKENS, self.model_config.max_model_len),
        )
        return cut_samples(documents, tokenizer, settings.samples, length, settings.dataset)._replace(spread=False)

    def _finish(self, quantizers: dict[str, Quantizer]) -> None:
        seen = torch.tensor([each.seen_amax() for each in quantizers.values()])
        for (name, quantizer), amax in zip(
            quantizers.items(), largest_on_any_rank(seen, self.vllm_config).tolist(), strict=True
        ):
            if quantizer.needs_amax and not 0 <= amax < math.inf:
                cause = "no calibration token reached it" if amax < 0 else "its values hold NaN or infinity"
                raise ValueError(f"{name} has no amax, since {cause}; check the model and its --dtype")
            quantizer.finish(amax)


def _add_to_layers(model: Any, preset: Preset) -> list[tuple[Quantizer, Tensor]]:
    """Returns the matrices that are to be rounded, each with its quantizer."""
    weights = []
    for layer in list(model.modules()):
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            continue
        chosen = preset if isinstance(layer.quant_method, PlainLinear | PlainExperts) else {}
        for prefix in ("w13_", "w2_") if isinstance(layer, RoutedExperts) else ("",):
            for name in (f"{prefix}{kind}_quantizer" for kind in ("input", "weight", "output")):
                layer.add_module(name, Quantizer(rule_for(name, chosen)))
            if chosen:
                weight, quantizer = (getattr(layer, f"{prefix}{name}") for name in ("weight", "weight_quantizer"))
                weights += [(quantizer, matrix) for matrix in weight.data.view(-1, *weight.shape[-2:])]
    if preset and not weights:
        raise UnsupportedError("QUANT_CFG is set, but this model's layers take no quantization method; unset it")
    return weights


def _quantized(layer: Any, qkv: tuple[Tensor, ...]) -> list[Tensor]:
    sizes = (
        (layer.num_heads, layer.head_size),
        (layer.num_kv_heads, layer.head_size),
        (layer.num_kv_heads, layer.head_size_v),
    )
    return [
        getattr(layer, name)(x.reshape(-1, *size)).reshape(x.shape)
        for name, x, size in zip(_ATTENTION, qkv, sizes, strict=True)
    ]


def _attend(
    layer: Any, forward: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, **rest: Any
) -> Tensor:
    return forward(*_quantized(layer, (query, key, value)), **rest)
