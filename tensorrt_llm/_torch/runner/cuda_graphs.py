"""Decoding steps recorded as CUDA graphs, one for each batch size."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from tensorrt_llm._torch.attention_backend.interface import AttentionMetadata
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.errors import GpuError

# (token ids, positions, the rows whose logits are wanted, the prepared batch) -> [rows, vocab]
Forward = Callable[[Tensor, Tensor, Tensor, AttentionMetadata], Tensor]


class DecodeGraphs:
    def __init__(
        self, gpu: int, decoder: Decoder, forward: Forward, metadata: AttentionMetadata, sizes: list[int], pads: bool
    ) -> None:
        """`sizes` ascend. If it `pads`, a graph also serves the smaller batches that have none.

        It does not keep `forward`, whose owner keeps this. That cycle would hold the pool until a garbage collection.
        """
        self._sizes, self._pads = sizes, pads
        self._inputs = torch.zeros(2, sizes[-1], dtype=torch.long, device=decoder.device)
        self._rows = torch.arange(sizes[-1], device=decoder.device)
        self._logits = torch.empty(sizes[-1], decoder.vocab_size, dtype=torch.float32, device=decoder.device)
        self._metadata = {size: metadata.create_cuda_graph_metadata(size) for size in sizes}
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        recorder = runtime.GraphRecorder(gpu)
        for size in tqdm(sizes[::-1], desc="Recording CUDA graphs", leave=False):
            self._metadata[size].prepare_padding()
            try:
                self._graphs[size] = recorder.record(partial(self._step, forward, size))
            except RuntimeError as error:
                self.release()
                raise GpuError(
                    f"a CUDA graph of {size} sequences cannot be recorded; pass cuda_graph_config=None. "
                    f"The cause: {error}"
                ) from error

    def _step(self, forward: Forward, size: int) -> None:
        token_ids, positions = self._inputs[:, :size]
        self._logits[:size] = forward(token_ids, positions, self._rows[:size], self._metadata[size])

    def metadata_for(self, sequences: int) -> AttentionMetadata | None:
        """That of the graph which serves such a batch. Preparing it fills the tables that the graph reads."""
        at = bisect_left(self._sizes, sequences)
        fits = at < len(self._sizes) and (self._pads or self._sizes[at] == sequences)
        return self._metadata[self._sizes[at]] if fits else None

    def run(self, metadata: AttentionMetadata, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Returns logits that the next step overwrites."""
        count = len(token_ids)
        self._inputs[0, :count], self._inputs[1, :count] = token_ids, positions
        self._graphs[metadata.max_num_requests].replay()
        return self._logits[:count]

    def release(self) -> None:
        """Destroys the graphs, also while an error's traceback still holds one."""
        while self._graphs:
            self._graphs.popitem()[1].reset()
