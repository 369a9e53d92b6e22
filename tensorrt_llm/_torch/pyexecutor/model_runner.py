"""Runs the model on one step's tokens."""

import torch
from torch import Tensor

from tensorrt_llm._torch.attention_backend.interface import KVCacheParams
from tensorrt_llm._torch.attention_backend.utils import get_attention_backend
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.modules.attention import Attention
from tensorrt_llm._torch.pyexecutor.scheduler import Batch
from tensorrt_llm.config.llm_args import LlmArgs


class ModelRunner:
    def __init__(self, decoder: Decoder, pool: PagePool, args: LlmArgs) -> None:
        backend = get_attention_backend(args.attn_backend)
        self._decoder = decoder
        self._layers = [Attention(i, shape, backend, args.quant_config) for i, shape in enumerate(decoder.shapes)]
        self._metadata = backend.Metadata(
            max_num_requests=args.max_batch_size, max_num_tokens=args.max_num_tokens, kv_cache_manager=pool
        )

    def run(self, batch: Batch) -> list[Tensor]:
        """Caches the batch's tokens, and returns for each chunk, contexts first, the logits that it needs.

        Those are of the chunk's last positions: the prompt's unscored ones, or else the sequence's very last.
        """
        chunks = batch.contexts + batch.generations
        token_ids: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        counts = []
        for sequence, tokens in chunks:
            end = sequence.cached + tokens
            token_ids += sequence.token_ids[sequence.cached : end]
            positions += range(sequence.cached, end)
            scoring = sequence.scored < len(sequence.request.prompt)
            counts.append(max(0, end - sequence.scored) if scoring else int(end == len(sequence.token_ids)))
            rows += range(len(token_ids) - counts[-1], len(token_ids))

        metadata = self._metadata
        metadata.seq_lens = torch.tensor([chunk.tokens for chunk in chunks], dtype=torch.int32)
        metadata.num_contexts = len(batch.contexts)
        metadata.request_ids = [chunk.sequence.id for chunk in chunks]
        metadata.kv_cache_params = KVCacheParams(True, [chunk.sequence.cached for chunk in chunks])
        metadata.prepare()

        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=self._decoder.device)

        logits = self._decoder.logits(
            tensor(token_ids), tensor(positions), tensor(rows), lambda i, q, k, v: self._layers[i](q, k, v, metadata)
        )
        for sequence, tokens in chunks:
            sequence.cached += tokens
        return list(logits[:, : self._decoder.vocab_size].split(counts))
