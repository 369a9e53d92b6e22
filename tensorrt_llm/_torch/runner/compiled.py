"""The model's step as one compiled graph, for any number of tokens and sequences."""

import itertools
from functools import partial
from types import FunctionType
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.fx.experimental import _config as shape_config

from tensorrt_llm._torch.models.decoder import Attend, Decoder
from tensorrt_llm.config.torch_compile import TorchCompileConfig
from tensorrt_llm.errors import UnsupportedError


class CompiledDecoder:
    """Attention is one opaque op in the graph, so the compiler sees neither the pool nor the batch's tables."""

    def __init__(self, decoder: Decoder, config: TorchCompileConfig) -> None:
        handle = next(_handles)
        _decoders[handle] = self
        self.attend: Attend | None = None  # The running step's.
        widths = [shape.heads * shape.value_dim for shape in decoder.shapes]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out: Tensor = _ATTEND(q, k, v, handle, layer, widths[layer])
            return out

        # torch keeps its graphs on the code object, and only eight of them, so each model gets a copy of the code.
        step = FunctionType(Decoder.logits.__code__.replace(), Decoder.logits.__globals__)
        backend = "inductor" if config.enable_inductor else "eager"
        # Only what is marked is dynamic. Otherwise each constant that differs from an earlier model's would be too.
        compiled = torch.compile(step, fullgraph=config.enable_fullgraph, dynamic=False, backend=backend)
        self._step = partial(compiled, decoder)
        self._traced_attend = attend

    def logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor, attend: Attend) -> Tensor:
        """As `Decoder.logits`. The first call compiles."""
        # Copies, since a view's offset would become part of the graph. So would having no rows.
        inputs = [x.clone() if len(x) else x.new_zeros(1) for x in (token_ids, positions, rows)]
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 0)
        self.attend = attend
        try:
            # Or a size of 1 would get a graph of its own.
            with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
                logits: Tensor = self._step(*inputs, self._traced_attend)
        except TorchDynamoException as error:
            raise UnsupportedError(
                "torch cannot compile this model; set enable_fullgraph=False or enable_inductor=False in "
                f"torch_compile_config, or leave it out. The cause: {error}"
            ) from error
        finally:
            self.attend = None
        return logits[: len(rows)]


def _attend(q: Tensor, k: Tensor, v: Tensor, handle: int, layer: int, width: int) -> Tensor:
    attend = _decoders[handle].attend
    assert attend is not None
    return attend(layer, q, k, v)


_handles = itertools.count()
_decoders: WeakValueDictionary[int, CompiledDecoder] = WeakValueDictionary()

torch.library.define("trtllm::attend", "(Tensor q, Tensor k, Tensor v, int handle, int layer, int width) -> Tensor")
# After a graph break, the compiler would try to trace what the op does.
torch.library.impl("trtllm::attend", ("cpu", "cuda"), torch.compiler.disable(_attend))
torch.library.register_fake("trtllm::attend", lambda q, k, v, handle, layer, width: q.new_empty((q.shape[0], width)))
_ATTEND = torch.ops.trtllm.attend.default
