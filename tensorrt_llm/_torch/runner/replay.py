"""The CPU's `Capture`: the kernel launches of a whole step, which then run in one call without the GIL."""

from torch import Tensor

from tensorrt_llm._torch.kernels.cpu import native
from tensorrt_llm._torch.kernels.cpu.linear import FEW_TOKENS
from tensorrt_llm._torch.runner.buffers import PlanBuffers, StepInputs
from tensorrt_llm._torch.runner.capture import RunStep


class NotReplayable(Exception):
    pass


class CpuReplay:
    """One recording serves every batch up to its size, since a smaller one uses the first rows of each tensor."""

    def __init__(self, run: RunStep, buffers: PlanBuffers, max_sequences: int) -> None:
        self._size = min(FEW_TOKENS, max_sequences)  # Beyond it torch's GEMM may be faster than ours.
        buffers.make_fixed(self._size)
        inputs = buffers.fixed(self._size)
        with native.recording() as self._launches:  # They keep their tensors alive.
            self._logits = run(inputs)
        _check_dataflow(inputs, self._launches, self._logits)
        self._program = native.Program()
        for kernel, fields in self._launches:
            sizes = native.KERNELS[kernel].batch_sizes
            self._program.add(kernel, fields, {name: int(fields[name] or 0) // self._size for name in sizes})

    def size_for(self, sequences: int) -> int | None:
        return sequences if sequences <= self._size else None

    def replay(self, size: int) -> Tensor:
        self._program.run(size)
        return self._logits

    def release(self) -> None:
        self._size = 0


def _check_dataflow(inputs: StepInputs, launches: list[tuple[str, native.Fields]], logits: Tensor) -> None:
    """Every declared input must be a buffer of the plan or an earlier kernel's output. torch's own are not recorded."""
    given = (
        inputs.token_ids,
        inputs.positions,
        inputs.logit_rows,
        inputs.recurrent,
        inputs.adapter_slots,
        *(x for tables in inputs.tables for x in tables),
    )
    written = {x.untyped_storage() for x in given if x is not None}
    for kernel, fields in launches:
        signature = native.KERNELS[kernel]
        if not written >= {x.untyped_storage() for x in native.tensors_among(fields, signature.inputs)}:
            raise NotReplayable(f"a torch operation comes before the {kernel} kernel")
        written |= {x.untyped_storage() for x in native.tensors_among(fields, signature.outputs)}
    if logits.untyped_storage() not in written:
        raise NotReplayable("a torch operation makes the logits")
