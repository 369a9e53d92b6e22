"""Runs plans. It knows the model and the cache's memory, and nothing of requests."""

from dataclasses import replace

import torch
from torch import Tensor

from tensorrt_llm._torch.attention_backend.trtllm import check_gpu_kernels
from tensorrt_llm._torch.attention_backend.utils import get_attention_backend
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.models.decoder import Decoder, Forward
from tensorrt_llm._torch.models.image_rows import forward_with_images
from tensorrt_llm._torch.models.vision_families import sees_whole_images
from tensorrt_llm._torch.modules.mixers.attention import Attention
from tensorrt_llm._torch.modules.mixers.interface import Adapt, Mixers, running_with
from tensorrt_llm._torch.modules.mixers.recurrent import StateFormat
from tensorrt_llm._torch.pyexecutor.plan import StepPlan
from tensorrt_llm._torch.pyexecutor.scheduler import MAX_SCORED_TOKENS
from tensorrt_llm._torch.runner.buffers import PlanBuffers, StepInputs
from tensorrt_llm._torch.runner.capture import Capture
from tensorrt_llm._torch.runner.cuda_graphs import CudaGraphs
from tensorrt_llm._torch.runner.lora_slots import LoraSlots
from tensorrt_llm._torch.runner.replay import CpuReplay
from tensorrt_llm.config.cuda_graph import CudaGraphConfig
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.torch_compile import TorchCompileConfig


class ModelRunner:
    """The executor's `Runner`."""

    def __init__(self, decoder: Decoder, forward: Forward, pool: PagePool, args: LlmArgs) -> None:
        self._decoder, self._forward, self._pool = decoder, forward, pool
        self._max_sequences, self._max_tokens = min(args.max_batch_size, args.max_num_tokens), args.max_num_tokens
        backend = get_attention_backend(args.attn_backend)
        self.layers = []
        for index, shape in enumerate(decoder.shapes):
            cached = decoder.cache_layer_of(index)
            is_last_reader = decoder.readers(decoder.cached_layers[cached])[-1] == index
            windowed = replace(shape, window=pool.layers[cached].spec.window)
            self.layers.append(Attention(cached, windowed, backend, args.quant_config, is_last_reader))
        self._state_format = StateFormat(args.kv_cache_config.state_dtype, pool.geometry.max_drafts)
        self._metadata = backend.Metadata(
            max_num_requests=self._max_sequences, max_num_tokens=self._max_tokens, kv_cache_manager=pool
        )
        if args.attn_backend == "TRTLLM":  # That compiles them too, which no CUDA graph could contain.
            check_gpu_kernels([layer.spec for layer in pool.layers], decoder.device)
        self._buffers = PlanBuffers(pool, self._max_sequences, decoder.ranks)
        self.capture: Capture | None = None
        self._compiled: Forward | None = None
        self.lora: LoraSlots | None = None
        if args.lora_config:
            self.lora = LoraSlots(
                decoder, args.lora_config, lambda tokens, adapt: self._run_padding(1, tokens, 1, adapt)
            )

    @property
    def failure(self) -> str | None:
        return None

    def run(self, plan: StepPlan) -> Tensor:
        sequences = len(plan.table_rows)
        for slot, matrices in plan.new_adapters.items():
            assert self.lora
            self.lora.load(slot, matrices)
        if self.capture and plan.is_decode and (size := self.capture.size_for(sequences)):
            self._buffers.load_fixed(plan, size)
            return self.capture.replay(size)[:sequences]
        return self._run(self._buffers.load(plan))

    def keep_sampled(self, table_rows: list[int], token_ids: Tensor) -> None:
        self._buffers.keep_sampled(table_rows, token_ids)

    def compile(self, config: TorchCompileConfig) -> None:
        from tensorrt_llm._torch.runner.compiled import CompiledForward  # Importing the compiler takes seconds.

        self._compiled = CompiledForward(self._forward, config)
        self._run_padding(1, 3, 2)

    @torch.inference_mode()
    def capture_on_gpu(self, gpu: int, config: CudaGraphConfig) -> None:
        sizes = sorted({min(size, self._max_sequences) for size in config.batch_sizes or ()})
        self.capture = CudaGraphs(self._run, self._buffers, gpu, self._decoder.vocab_size, sizes, config.enable_padding)

    @torch.inference_mode()
    def capture_on_cpu(self) -> None:
        """Raises NotReplayable if a step has more than our kernels in it."""
        self.capture = CpuReplay(self._run, self._buffers, self._max_sequences)

    def release_capture(self) -> None:
        if self.capture:
            self.capture.release()
        self.capture = None

    def rehearse(self) -> None:
        """Takes as much memory as the largest step would."""
        logits = self._run_padding(self._max_sequences, self._max_tokens, self._max_sequences + MAX_SCORED_TOKENS)
        logits[:MAX_SCORED_TOKENS].log_softmax(-1)

    @torch.inference_mode()
    def _run_padding(self, sequences: int, tokens: int, rows: int, adapt: Adapt | None = None) -> Tensor:
        numbers = torch.arange(tokens, device=self._decoder.device)
        token_ids, positions = numbers % self._decoder.vocab_size, numbers % self._decoder.max_seq_len
        return self._run(self._buffers.padding(sequences, token_ids, positions, numbers[:rows]), adapt)

    def _run(self, inputs: StepInputs, adapt: Adapt | None = None) -> Tensor:
        metadata, states, recurrent = self._metadata, self._pool.states, self._decoder.recurrent_layers
        metadata.tables, metadata.decode_only = inputs.tables, inputs.one_token_each

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, index: Tensor | None) -> Tensor:
            if inputs.bidirectional and sees_whole_images(
                self._decoder.model.config, self._decoder.shapes[layer].window
            ):
                return self._attend_both_ways(self.layers[layer], inputs, q, k, v)
            out: Tensor = self.layers[layer](q, k, v, index, metadata)
            return out

        def recur(layer: int, x: Tensor, a: Tensor | None, b: Tensor | None) -> Tensor:
            return recurrent[layer].mix(x, a, b, states[layer], inputs.recurrent, self._state_format)

        if self.lora and inputs.adapter_slots is not None:
            adapt = self.lora.for_tokens(inputs.adapter_slots)
        tokens = inputs.token_ids, inputs.positions, inputs.logit_rows
        with running_with(Mixers(attend, recur, adapt)):
            if inputs.images:
                logits = forward_with_images(self._decoder, self._forward, *tokens, inputs.images)
            else:
                logits = (self._compiled or self._forward)(*tokens)
        return logits[:, : self._decoder.vocab_size]

    def _attend_both_ways(self, layer: Attention, inputs: StepInputs, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A mask holds for a whole launch, so each kind of sequence gets its own."""
        assert inputs.bidirectional
        metadata, (tables, causal_tables, tokens) = self._metadata, inputs.bidirectional
        metadata.tables = tables
        out: Tensor = layer(q, k, v, None, metadata, causal=False)
        if causal_tables:
            metadata.tables = causal_tables
            out = out.where(tokens, layer(q, k, v, None, metadata))
        metadata.tables = inputs.tables
        return out
