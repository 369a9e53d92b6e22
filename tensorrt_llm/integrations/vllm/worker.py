"""vLLM's worker, which also calibrates its heads and sets the rings aside."""

from pathlib import Path
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.attention.backends.registry import register_backend

from tensorrt_llm._torch.attention_backend.trtllm import check_gpu_kernels
from tensorrt_llm._torch.calibration import cache_specs
from tensorrt_llm._torch.kernels.attention import FOREIGN_RING_ROWS
from tensorrt_llm.config.kv_cache import KvCacheConfig
from tensorrt_llm.errors import CalibrationFileError, UnsupportedError
from tensorrt_llm.integrations.vllm import backend
from tensorrt_llm.integrations.vllm.configure import BACKENDS, SETTINGS
from tensorrt_llm.integrations.vllm.decoder import VllmDecoder
from tensorrt_llm.integrations.vllm.plugin import OPTION
from tensorrt_llm.integrations.vllm.ranks import PlatformWorker, largest_on_any_rank
from tensorrt_llm.integrations.vllm.rings import ring_pages_for
from tensorrt_llm.integrations.vllm.schedule import Schedule
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration_file import Calibration, load_calibration
from tensorrt_llm.quantization.recipes import Transform
from tensorrt_llm.quantization.spec import LayerSpec

_REMEDY = "unset TLLM_VLLM_CALIBRATION_FILE"


class PackedCacheWorker(PlatformWorker):
    def load_model(self, **options: Any) -> None:
        config = KvCacheConfig(**self.vllm_config.additional_config[SETTINGS])
        register_backend(self.vllm_config.attention_config.backend, f"{backend.__name__}.{BACKENDS[config.dtype]}")
        super().load_model(**options)
        decoder = VllmDecoder.of(self.get_model(), self.vllm_config)
        caching = self.compilation_config.static_forward_context.values()
        impls = [each.impl for each in caching if hasattr(each, "get_kv_cache_spec") and hasattr(each, "impl")]
        if not impls or not all(isinstance(each, backend.PackedAttention) for each in impls):
            raise UnsupportedError(f"{OPTION} is set, but this model brings its own attention; unset it")
        with torch.inference_mode():
            specs = self._specs(decoder, config)
        check_gpu_kernels(specs, decoder.device)

        self._schedule = Schedule(self.model_runner)
        pages, self._ring_bytes = ring_pages_for(self.scheduler_config.max_num_seqs), 0
        for layer, spec in zip(decoder.layers, specs, strict=True):
            layer.impl.spec, layer.impl.schedule = spec, self._schedule
            if spec.recipe.has_ring:  # Zeros, so that vLLM counts them when it measures the free memory.
                shape = pages, FOREIGN_RING_ROWS * spec.ring_row_bytes
                layer.impl.ring_pages = torch.zeros(shape, dtype=torch.uint8, device=decoder.device)
                self._ring_bytes += layer.impl.ring_pages.nbytes
        means = sum(spec.segment_means.nbytes for spec in specs if spec.segment_means is not None)
        logger.debug("The keys' segment means take %d bytes", means)  # Made here, so that vLLM counts them too.
        logger.info(
            f"vLLM's KV cache is {config.dtype} with the {specs[0].recipe.name} recipe: "
            f"{sum(spec.bytes_per_token for spec in specs):,} bytes a token, and {self._ring_bytes / 2**20:,.1f} MiB "
            f"of rings for {self.scheduler_config.max_num_seqs} sequences"
        )

    def execute_model(self, scheduler_output: Any) -> Any:
        with self._schedule.running(scheduler_output):
            return super().execute_model(scheduler_output)

    def determine_available_memory(self) -> int:
        available: int = super().determine_available_memory()
        if not self.cache_config.kv_cache_memory_bytes:
            return available
        if self._ring_bytes >= available:
            raise ValueError(
                f"the rings of {self.scheduler_config.max_num_seqs} sequences take {self._ring_bytes:,} of the KV "
                f"cache's {available:,} bytes; lower --max-num-seqs, or raise --kv-cache-memory-bytes"
            )
        return available - self._ring_bytes

    def _specs(self, decoder: VllmDecoder, config: KvCacheConfig) -> list[LayerSpec]:
        specs = cache_specs.layer_specs(decoder, config)
        if not specs[0].recipe.calibrated:
            return cache_specs.add_transforms(specs, decoder, None)
        if config.calibration_file:
            return self._from_file(specs, decoder, config.calibration_file)
        decoder = decoder.with_fingerprint()
        known = cache_specs.recall_calibration(specs, decoder)
        # Ranks run the model together, so all calibrate if any must.
        if largest_on_any_rank(torch.tensor([int(known is None)]), self.vllm_config) or known is None:
            return cache_specs.calibrate_and_keep(specs, decoder)
        return known

    def _from_file(self, specs: list[LayerSpec], decoder: VllmDecoder, path: Path) -> list[LayerSpec]:
        """The file has all heads. With more ranks than heads, neighbouring ranks hold the same one."""
        heads, ranks = self.model_config.get_total_num_kv_heads(), self.parallel_config.tensor_parallel_size
        first = get_tensor_model_parallel_rank() * heads // ranks

        def own(transform: Transform) -> Transform:
            if len(transform.basis) != heads:
                raise ValueError(f"it has {len(transform.basis)} KV heads but the model has {heads}")
            return transform.map(lambda x: x[first : first + specs[0].kv_heads])

        whole = load_calibration(path)
        try:
            calibration = Calibration([(own(key), own(value)) for key, value in whole.layers], whole.weights)
            specs = cache_specs.apply_calibration(specs, decoder, calibration)
        except ValueError as error:
            raise CalibrationFileError(
                f"the calibration file {path} is for another model: {error}; {_REMEDY}"
            ) from error
        if self.vllm_config.lora_config is None:  # With adapters, the model runs only inside vLLM's own steps.
            decoder = decoder.with_fingerprint()
            is_doubtful = cache_specs.needs_check(specs, decoder, whole)
            if largest_on_any_rank(torch.tensor([int(is_doubtful)]), self.vllm_config):
                cache_specs.check_calibration(specs, decoder, whole, path, _REMEDY)
        return specs
