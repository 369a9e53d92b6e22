"""A model's forward pass, lowered or not, as one compiled graph for any number of tokens and sequences."""

from types import FunctionType

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.fx.experimental import _config as shape_config

from tensorrt_llm._torch.models.decoder import Forward
from tensorrt_llm.config.torch_compile import TorchCompileConfig
from tensorrt_llm.errors import UnsupportedError


def _step(forward: Forward, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    return forward(token_ids, positions, rows)


class CompiledForward:
    """A `Forward`. The first call compiles."""

    def __init__(self, forward: Forward, config: TorchCompileConfig) -> None:
        self._forward = forward
        # torch keeps its graphs on the code object, and only eight of them, so each model gets a copy of the code.
        step = FunctionType(_step.__code__.replace(), _step.__globals__)
        backend = "inductor" if config.enable_inductor else "eager"
        # Only what is marked is dynamic. Otherwise each constant that differs from an earlier model's would be too.
        self._step = torch.compile(step, fullgraph=config.enable_fullgraph, dynamic=False, backend=backend)

    def __call__(self, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        """Each tensor begins its storage, since an offset would become part of the graph."""
        inputs = [x.detach() if len(x) else x.new_zeros(1) for x in (token_ids, positions, rows)]  # So would no rows.
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 0)
        try:
            # torch specializes on size 1 even where a dimension is dynamic, unless it is told to be oblivious.
            with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
                logits: Tensor = self._step(self._forward, *inputs)
        except TorchDynamoException as error:
            raise UnsupportedError(
                "torch cannot compile this model; set enable_fullgraph=False or enable_inductor=False in "
                f"torch_compile_config, or leave it out. The cause: {error}"
            ) from error
        return logits[: len(rows)]
