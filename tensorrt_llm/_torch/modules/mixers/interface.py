"""How a model reaches its layers' state: whoever runs it supplies the `Mixers` of the step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

# (layer, q, k, v, an indexer's inputs), with the three as [tokens, their heads * dim] -> [tokens, heads * value dim]
Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor | None], Tensor]
# (layer, and the x, a and b of `RecurrentLayer.mix`) -> [tokens, outputs]
Recur = Callable[[int, Tensor, Tensor | None, Tensor | None], Tensor]
# (a linear layer's site, its output, its input) adds each token's adapter to the output.
Adapt = Callable[[int, Tensor, Tensor], None]


class Mixers(NamedTuple):
    """Attention layers and recurrent layers are each numbered from 0."""

    attend: Attend | None
    recur: Recur | None = None
    adapt: Adapt | None = None


_current: ContextVar[Mixers] = ContextVar("mixers")


@contextmanager
def running_with(mixers: Mixers) -> Iterator[None]:
    """For this thread's forward pass. They cannot be an argument, since some families drop unknown keywords."""
    token = _current.set(mixers)
    try:
        yield
    finally:
        _current.reset(token)


def attend(q: Tensor, k: Tensor, v: Tensor, index: Tensor | None, layer: int, width: int) -> Tensor:
    """A compiler gets one opaque op with `width` outputs, so it sees neither the cache nor the batch's tables."""
    out: Tensor = (_ATTEND if torch.compiler.is_compiling() else _attend)(q, k, v, index, layer, width)
    return out


def recur(x: Tensor, a: Tensor | None, b: Tensor | None, layer: int, width: int) -> Tensor:
    out: Tensor = (_RECUR if torch.compiler.is_compiling() else _recur)(x, a, b, layer, width)
    return out


def adapt(out: Tensor, x: Tensor, site: int) -> Tensor:
    """It may change `out` in place."""
    if torch.compiler.is_compiling():
        adapted: Tensor = _ADAPT(out, x, site)
        return adapted
    if (mixers := _current.get(None)) and mixers.adapt:
        mixers.adapt(site, out, x)
    return out


def _adapt_a_copy(out: Tensor, x: Tensor, site: int) -> Tensor:
    out = out.clone(memory_format=torch.contiguous_format)
    if add := _current.get().adapt:
        add(site, out, x)
    return out


def _attend(q: Tensor, k: Tensor, v: Tensor, index: Tensor | None, layer: int, width: int) -> Tensor:
    attend = _current.get().attend
    assert attend is not None
    return attend(layer, q, k, v, index)


def _recur(x: Tensor, a: Tensor | None, b: Tensor | None, layer: int, width: int) -> Tensor:
    recur = _current.get().recur
    assert recur is not None
    return recur(layer, x, a, b)


def _rows_of_width(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], rest[-1]))


def _opaque(name: str, function: Callable[..., Tensor], fake: Callable[..., Tensor] = _rows_of_width) -> None:
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    # After a graph break, the compiler would try to trace what the op does.
    torch.library.impl(name, ("cpu", "cuda"), torch.compiler.disable(function))
    torch.library.register_fake(name, fake)


_opaque("trtllm::attend", _attend)
_opaque("trtllm::recur", _recur)
_opaque("trtllm::adapt", _adapt_a_copy, lambda out, *_: out.new_empty(out.shape))
_ADAPT = torch.ops.trtllm.adapt.default
_ATTEND, _RECUR = torch.ops.trtllm.attend.default, torch.ops.trtllm.recur.default
