"""Decoding steps recorded as CUDA graphs, one for each batch size."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from tensorrt_llm._torch.attention_backend.interface import AttentionMetadata
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.errors import GpuError

# (token ids, positions, the rows whose logits are wanted, the prepared batch) -> [rows, vocab]
Forward = Callable[[Tensor, Tensor, Tensor, AttentionMetadata], Tensor]


class Graph(NamedTuple):
    metadata: AttentionMetadata  # Preparing it fills the tables that the graph reads.
    replay: Callable[[], None]


class DecodeGraphs:
    def __init__(
        self, gpu: int, decoder: Decoder, forward: Forward, metadata: AttentionMetadata, sizes: list[int], pads: bool
    ) -> None:
        """`sizes` ascend. If it `pads`, a graph also serves the smaller batches that have none."""
        self._sizes, self._pads, self._forward = sizes, pads, forward
        self._inputs = torch.zeros(2, sizes[-1], dtype=torch.long, device=decoder.device)
        self._rows = torch.arange(sizes[-1], device=decoder.device)
        self._logits = torch.empty(sizes[-1], decoder.vocab_size, dtype=torch.float32, device=decoder.device)
        self._graphs = {}
        recorder = runtime.GraphRecorder(gpu)
        for size in tqdm(sizes[::-1], desc="Recording CUDA graphs", leave=False):
            empty = metadata.create_cuda_graph_metadata(size)
            empty.prepare_padding()
            try:
                self._graphs[size] = Graph(empty, recorder.record(partial(self._step, size, empty)))
            except RuntimeError as error:
                raise GpuError(
                    f"a CUDA graph of {size} sequences cannot be recorded; pass cuda_graph_config=None. "
                    f"The cause: {error}"
                ) from error

    def _step(self, size: int, metadata: AttentionMetadata) -> None:
        token_ids, positions = self._inputs[:, :size]
        self._logits[:size] = self._forward(token_ids, positions, self._rows[:size], metadata)

    def graph_for(self, sequences: int) -> Graph | None:
        at = bisect_left(self._sizes, sequences)
        fits = at < len(self._sizes) and (self._pads or self._sizes[at] == sequences)
        return self._graphs[self._sizes[at]] if fits else None

    def run(self, graph: Graph, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Returns logits that the next step overwrites."""
        count = len(token_ids)
        self._inputs[0, :count], self._inputs[1, :count] = token_ids, positions
        graph.replay()
        return self._logits[:count]
