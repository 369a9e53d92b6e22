"""Sends a model's attention to a cache of ours, for just those calls that are given one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from inspect import Signature, signature
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from transformers import AttentionInterface

_IMPLEMENTATION = "trtllm_cache"  # With no mask function under this name, transformers builds no masks.
_locks: WeakKeyDictionary[nn.Module, RLock] = WeakKeyDictionary()

# (layer, q, k, v), each [batch, its heads, tokens, dim] -> [batch, tokens, heads, value dim]
BatchAttend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class AttendingCache(ABC):
    @abstractmethod
    def _step(self, body: nn.Module, rows: int, tokens: int, mask: object) -> AbstractContextManager[BatchAttend]: ...


def lock_of(body: nn.Module) -> RLock:
    """The implementation is a field of the config, so calls on one model take turns."""
    return _locks.setdefault(body, RLock())


@contextmanager
def implementation(config: Any, name: str) -> Iterator[None]:
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own


class _RoutedForward:
    """Unlike hooks, it also tidies up after a KeyboardInterrupt. Unlike a closure, it is copied with its model."""

    def __init__(self, body: nn.Module) -> None:
        self._body, self._forward = body, body.forward
        self._names = list(self.__signature__.parameters)

    @property
    def __signature__(self) -> Signature:
        return signature(self._forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        cache = next((each for each in given.values() if isinstance(each, AttendingCache)), None)
        tokens = next((x for name in ("input_ids", "inputs_embeds") if (x := given.get(name)) is not None), None)
        if cache is None or tokens is None:
            return self._forward(*args, **kwargs)
        with (
            lock_of(self._body),
            cache._step(self._body, tokens.shape[0], tokens.shape[1], given.get("attention_mask")) as attend,
            implementation(self._body.config, _IMPLEMENTATION),
        ):
            return self._forward(*args, **kwargs, trtllm_attend=attend)


def route(body: nn.Module) -> None:
    """body: the model without its output layer."""
    if not isinstance(vars(body).get("forward"), _RoutedForward):
        body.forward = _RoutedForward(body)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: object, trtllm_attend: BatchAttend | None = None, **__: object
) -> tuple[Tensor, None]:
    if trtllm_attend is None:
        raise RuntimeError(
            "another thread is running this model on an Nvfp4Cache; give every thread one, or let them take turns"
        )
    return trtllm_attend(module.trtllm_layer, q, k, v), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
