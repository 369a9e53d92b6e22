"""The package's exceptions. A bad setting is a ValueError; a request that fails is a RequestError."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar

T = TypeVar("T")
_SIMILAR = 0.75  # Two swapped letters in a name of four give this ratio.


class RequestError(RuntimeError):
    """One request failed. The engine and the other requests go on.

    When `LLM.generate` raises it for a request that had started, `outputs` holds the whole batch's
    `RequestOutput`s, so that the answers of the others are not lost.
    """

    outputs: Sequence[Any] = ()


class InvalidRequestError(RequestError, ValueError):
    """The request itself is at fault, and mostly refused before it starts. `param` is the field, if that is known."""

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param


class EngineError(RequestError):
    """The engine has died, and serves no more requests."""


class RankError(EngineError):
    """One of a model's tensor-parallel ranks has failed, and the others cannot go on without it."""


class TransferError(RequestError):
    """A prompt's pages did not get from the context engine to the generation engine."""


class UnsupportedError(ValueError):
    """A model or an upstream option that this engine cannot serve."""


class CalibrationFileError(ValueError):
    """A calibration file is missing, damaged or made for a model of another shape."""


class CheckpointError(ValueError):
    """A quantized checkpoint is damaged, or contradicts itself."""


class GpuError(RuntimeError):
    """The CUDA kernels cannot be compiled or launched, or they fail their self-check."""


def choose(what: str, name: str, choices: Mapping[str, T]) -> T:
    """`choices[name]`, or a ValueError that lists the choices."""
    if name not in choices:
        raise ValueError(f"{what} is {name!r} but must be one of: {', '.join(choices)}")
    return choices[name]


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a key that is not one of `known`."""
    shown = str(name)[:100]
    similar = get_close_matches(shown.lower(), list(known), n=1, cutoff=_SIMILAR)
    remedy = f"the nearest valid one is {similar[0]!r}" if similar else "leave it out"
    return f"{what} {shown!r} is unknown or not supported; {remedy}"
