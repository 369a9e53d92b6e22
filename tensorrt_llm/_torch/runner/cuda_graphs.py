"""A GPU's `Capture`: a CUDA graph for each of several batch sizes."""

from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.runner.buffers import PlanBuffers, StepInputs
from tensorrt_llm._torch.runner.capture import RunStep
from tensorrt_llm.errors import GpuError


class CudaGraphs:
    def __init__(
        self, run: RunStep, buffers: PlanBuffers, gpu: int, vocab_size: int, sizes: list[int], pads: bool
    ) -> None:
        """`sizes` ascend. If it `pads`, a graph also serves the smaller batches that have none."""
        self._sizes, self._pads = sizes, pads
        buffers.make_fixed(sizes[-1])
        self._logits = buffers.fixed(1).token_ids.new_empty(sizes[-1], vocab_size, dtype=torch.float32)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        recorder = runtime.GraphRecorder(gpu)
        for size in tqdm(sizes[::-1], desc="Recording CUDA graphs", leave=False):
            try:
                self._graphs[size] = recorder.record(partial(self._step, run, buffers.fixed(size)))
            except RuntimeError as error:
                self.release()
                raise GpuError(
                    f"a CUDA graph of {size} sequences cannot be recorded; pass cuda_graph_config=None. "
                    f"The cause: {error}"
                ) from error

    def _step(self, run: RunStep, inputs: StepInputs) -> None:
        self._logits[: len(inputs.token_ids)] = run(inputs)

    def size_for(self, sequences: int) -> int | None:
        at = bisect_left(self._sizes, sequences)
        return self._sizes[at] if at < len(self._sizes) and (self._pads or self._sizes[at] == sequences) else None

    def replay(self, size: int) -> Tensor:
        self._graphs[size].replay()
        return self._logits

    def release(self) -> None:
        """Destroys the graphs, also while an error's traceback still holds one."""
        while self._graphs:
            self._graphs.popitem()[1].reset()
