"""A CPU's counterpart of CUDA graphs: the launches of all layers are recorded once, and a decoding step is one call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tensorrt_llm._torch.attention_backend.interface import AttentionMetadata
from tensorrt_llm._torch.kernels.cpu import native
from tensorrt_llm._torch.kernels.attention import BatchTables
from tensorrt_llm._torch.kernels.cpu.linear import FEW_TOKENS
from tensorrt_llm._torch.models.decoder import Attend
from tensorrt_llm._torch.models.fused_layers import FusedLayers, Inputs

# The kernels' fields that a step sets, beside the addresses of its tensors: each with the table whose size it is.
_SIZES = {"num_sequences": ("sequences", 0), "block_table_width": ("blocks", 1), "ring_table_width": ("rings", 1)}


def _values(inputs: Inputs, tables: Sequence[BatchTables]) -> dict[object, int]:
    values: dict[object, int] = {"tokens": len(inputs.stream)}
    values |= {name: x.data_ptr() for name, x in inputs._asdict().items()}
    for group, each in enumerate(tables):
        values |= {(group, name): x.data_ptr() for name, x in each._asdict().items()}
        values |= {(group, name): getattr(each, table).shape[axis] for name, (table, axis) in _SIZES.items()}
    return values


class DecodeReplay:
    """One recording serves every batch up to its size, since a smaller one uses the first rows of each buffer."""

    def __init__(
        self, layers: FusedLayers, metadata: AttentionMetadata, attend: Callable[[AttentionMetadata], Attend]
    ) -> None:
        self._layers, self.size = layers, min(FEW_TOKENS, metadata.max_num_requests)
        padding = metadata.create_cuda_graph_metadata(self.size)
        padding.prepare_padding()
        nothing = torch.zeros(self.size, dtype=torch.long)
        inputs = layers.inputs(nothing, nothing)
        with native.recording() as self._launches:  # They keep the buffers alive.
            self._hidden = layers.run(inputs, attend(padding))

        slots = {key: slot for slot, key in enumerate(_values(inputs, padding.tables))}
        keys: dict[int, object] = {id(x): name for name, x in inputs._asdict().items()}
        groups = {id(each.sequences): group for group, each in enumerate(padding.tables)}
        for group, each in enumerate(padding.tables):
            keys |= {id(x): (group, name) for name, x in each._asdict().items()}
        self._program = native.Program()
        for kernel, fields in self._launches:
            varying = {name: keys[id(x)] for name, x in fields.items() if id(x) in keys} | {"tokens": "tokens"}
            if kernel == "attention":
                varying |= {name: (groups[id(fields["sequences"])], name) for name in _SIZES}
            self._program.add(kernel, fields, {name: slots[key] for name, key in varying.items()})

    @property
    def is_whole(self) -> bool:
        """Whether each kernel reads what the one before wrote. A torch operation between them is not recorded."""
        written = None
        for _, fields in self._launches:
            source = next((fields[name] for name in ("x", "q", "out") if name in fields), None)
            if _address(source) != written:
                return False
            written = _address(fields["out"])
        return True

    def logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor, tables: Sequence[BatchTables]) -> Tensor:
        inputs = self._layers.inputs(token_ids, positions)
        self._program.run(list(_values(inputs, tables).values()))
        return self._layers.head(self._hidden, rows)


def _address(x: object) -> int | None:
    return x.data_ptr() if isinstance(x, Tensor) else None
