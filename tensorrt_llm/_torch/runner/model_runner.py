"""Runs the model on one step's tokens."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.attention_backend.interface import AttentionMetadata, KVCacheParams
from tensorrt_llm._torch.attention_backend.utils import get_attention_backend
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.models.decoder import Attend, Decoder
from tensorrt_llm._torch.models.fused_layers import FusedLayers
from tensorrt_llm._torch.modules.attention import Attention
from tensorrt_llm._torch.runner.cpu_replay import DecodeReplay
from tensorrt_llm._torch.runner.cuda_graphs import DecodeGraphs
from tensorrt_llm._torch.pyexecutor.scheduler import MAX_SCORED_TOKENS, Batch
from tensorrt_llm.config.cuda_graph import CudaGraphConfig
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.torch_compile import TorchCompileConfig


class Step(NamedTuple):
    """A batch in plain numbers, contexts first."""

    sequence_ids: list[int]
    cached: list[int]
    new_tokens: list[int]
    contexts: int
    token_ids: list[int]
    rows: list[int]  # Among the tokens, those whose logits are wanted.


class ModelRunner:
    def __init__(self, decoder: Decoder, pool: PagePool, args: LlmArgs) -> None:
        backend = get_attention_backend(args.attn_backend)
        self._decoder = decoder
        self.layers = [
            Attention(i, replace(shape, window=pool.layers[i].spec.window), backend, args.quant_config)
            for i, shape in enumerate(decoder.shapes)
        ]
        self._metadata = backend.Metadata(
            max_num_requests=min(args.max_batch_size, args.max_num_tokens),
            max_num_tokens=args.max_num_tokens,
            kv_cache_manager=pool,
        )
        self._graphs: DecodeGraphs | None = None
        self._replay: DecodeReplay | None = None
        fuses = runtime.gpu_index(decoder.device) is None and args.attn_backend == "TRTLLM"
        self._fused = FusedLayers.of(decoder) if fuses else None
        self._logits = (self._fused or decoder).logits

    @property
    def failure(self) -> str | None:
        """Why it can run no more steps. With several ranks, that can come about between two."""
        return None

    def compile(self, config: TorchCompileConfig) -> None:
        from tensorrt_llm._torch.runner.compiled import CompiledDecoder  # Importing the compiler takes seconds.

        self._logits = CompiledDecoder(self._decoder, config).logits
        self._run_padding(1, 3, 2)

    @torch.inference_mode()
    def record_graphs(self, gpu: int, config: CudaGraphConfig) -> None:
        sizes = sorted({min(size, self._metadata.max_num_requests) for size in config.batch_sizes or ()})
        self._graphs = DecodeGraphs(gpu, self._decoder, self._forward, self._metadata, sizes, config.enable_padding)

    def release_graphs(self) -> None:
        """NCCL can neither abort nor shut down while a graph that uses it is alive. Later steps run eagerly."""
        if self._graphs:
            self._graphs.release()
        self._graphs = None

    @torch.inference_mode()
    def record_replay(self) -> None:
        if self._fused and (replay := DecodeReplay(self._fused, self._metadata, self._attend)).is_whole:
            self._replay = replay

    def rehearse(self) -> None:
        """Takes as much memory as the largest step would."""
        sequences = self._metadata.max_num_requests
        logits = self._run_padding(sequences, self._metadata.max_num_tokens, sequences + MAX_SCORED_TOKENS)
        logits[:MAX_SCORED_TOKENS].log_softmax(-1)

    @torch.inference_mode()
    def _run_padding(self, sequences: int, tokens: int, rows: int) -> Tensor:
        """A step whose tokens belong to no sequence, so that it needs no pages."""
        metadata = self._metadata.create_cuda_graph_metadata(sequences)
        metadata.prepare_padding()
        metadata.decode_only = False
        numbers = torch.arange(tokens, device=self._decoder.device)
        token_ids, positions = numbers % self._decoder.vocab_size, numbers % self._decoder.max_seq_len
        return self._forward(token_ids, positions, numbers[:rows], metadata)

    def run(self, batch: Batch) -> list[Tensor]:
        """Caches the batch's tokens, and returns for each chunk, contexts first, the logits that it needs.

        Those are of the chunk's last positions: the prompt's unscored ones, or else the sequence's very last.
        """
        chunks = batch.contexts + batch.generations
        token_ids: list[int] = []
        rows: list[int] = []
        counts = []
        for sequence, tokens in chunks:
            end = sequence.cached + tokens
            token_ids += sequence.token_ids[sequence.cached : end]
            counts.append(max(0, end - sequence.scored) if sequence.scoring else int(end == len(sequence.token_ids)))
            rows += range(len(token_ids) - counts[-1], len(token_ids))

        ids, cached = [each.sequence.id for each in chunks], [each.sequence.cached for each in chunks]
        logits = self.execute(Step(ids, cached, [each.tokens for each in chunks], len(batch.contexts), token_ids, rows))
        for sequence, tokens in chunks:
            sequence.cached += tokens
        return list(logits.split(counts))

    def execute(self, step: Step) -> Tensor:
        captured = self._graphs.metadata_for(len(step.cached)) if self._graphs and not step.contexts else None
        metadata = captured or self._metadata
        metadata.seq_lens = torch.tensor(step.new_tokens, dtype=torch.int32)
        metadata.num_contexts = step.contexts
        metadata.request_ids = step.sequence_ids
        metadata.kv_cache_params = KVCacheParams(True, step.cached)
        metadata.prepare()

        spans = zip(step.cached, step.new_tokens, strict=True)
        positions = [position for cached, new in spans for position in range(cached, cached + new)]
        numbers = runtime.upload(torch.tensor(step.token_ids + positions + step.rows), self._decoder.device)
        ids, at, rows = numbers.split([len(positions), len(positions), len(step.rows)])
        if self._replay and not step.contexts and len(ids) <= self._replay.size:
            return self._replay.logits(ids, at, rows, metadata.tables)[:, : self._decoder.vocab_size]
        if self._graphs and captured:
            return self._graphs.run(captured, ids, at)
        return self._forward(ids, at, rows, metadata)

    def _forward(self, token_ids: Tensor, positions: Tensor, rows: Tensor, metadata: AttentionMetadata) -> Tensor:
        return self._logits(token_ids, positions, rows, self._attend(metadata))[:, : self._decoder.vocab_size]

    def _attend(self, metadata: AttentionMetadata) -> Attend:
        return lambda layer, q, k, v: self.layers[layer](q, k, v, metadata)
