"""Sends a model's attention to a cache of ours, for just those calls that are given one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from inspect import Signature, signature
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

from tensorrt_llm._torch.models.text_model import is_wrapper
from tensorrt_llm._torch.modules.mixers.latent import OUR_IMPLEMENTATIONS, up_projections_of
from tensorrt_llm.errors import UnsupportedError

_IMPLEMENTATION = f"{OUR_IMPLEMENTATIONS}_cache"  # With no mask function under this name, transformers builds no masks.
# Their tokens may see each other both ways, which our attention would not do.
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs")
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

    def __init__(self, outer: nn.Module, body: nn.Module) -> None:
        self._body, self._forward = body, outer.forward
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
        if media := [name for name in _MEDIA if any(x is not None for x in tree_leaves(given.get(name)))]:
            raise UnsupportedError(
                f"Nvfp4Cache takes only text, but the call has {media[0]}; use transformers' own cache"
            )
        if "logits_to_keep" in kwargs:  # Gemma 4's sharing layers would skip the other tokens. The head still does.
            kwargs["logits_to_keep"] = 0
        with (
            lock_of(self._body),
            cache._step(self._body, tokens.shape[0], tokens.shape[1], given.get("attention_mask")) as attend,
            implementation(self._body.config, _IMPLEMENTATION),
        ):
            return self._forward(*args, **kwargs, trtllm_attend=attend)


def route(model: Any, body: Any) -> None:
    """body: the text model without its output layer. A wrapper may build the masks, so there it begins earlier."""
    outer = model.base_model if is_wrapper(model.config) else body
    if not isinstance(vars(outer).get("forward"), _RoutedForward):
        outer.forward = _RoutedForward(outer, body)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: object, trtllm_attend: BatchAttend | None = None, **__: object
) -> tuple[Tensor, None]:
    if trtllm_attend is None:
        raise RuntimeError(
            "another thread is running this model on an Nvfp4Cache; give every thread one, or let them take turns"
        )
    if (up := up_projections_of(module)) is None:
        return trtllm_attend(module.trtllm_layer, q, k, v), None
    rows, heads, tokens = q.shape[:3]
    folded = up.fold_queries(q.transpose(1, 2).reshape(rows * tokens, -1)).view(rows, tokens, heads, -1).transpose(1, 2)
    out = trtllm_attend(module.trtllm_layer, folded, k, v)
    return up.unfold_outputs(out.reshape(rows * tokens, -1)).view(rows, tokens, heads, -1), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
