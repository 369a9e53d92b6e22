"""Gives the op table its Triton kernels. Triton is imported only when one of them runs."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import first_use
from tensorrt_llm._torch.kernels.reference import activations

_QUANTIZING = ("quantize", "add_norm_quantized", "gated_activation_quantized")


def triton_op(module: str, reference: Callable[..., Any]) -> Callable[..., Any]:
    """The function of the reference's name in that module, which is checked when a variant of it is first used."""
    name = reference.__name__

    def kernel(*args: Any) -> Any:
        return getattr(import_module(f"{__package__}.{module}"), name)(*args)

    def trial(args: list[Any]) -> tuple[Any, Any]:
        kept = name == "embed"  # Its table is too large to make up.
        args = [
            first_use.random_like(x) if isinstance(x, Tensor) and x.is_floating_point() and not kept else x
            for x in args
        ]
        actual, expected = kernel(*args), reference(*args)
        if name in _QUANTIZING:  # Of the kernel's own floats, since a last bit there may tip a code.
            exact = activations.quantize(args[0] if name == "quantize" else actual[-4], *args[-2:])
            ours, theirs = (activations.dequantize(activations.Quantized(*x[-3:]), args[-2]) for x in (actual, exact))
            return (actual[:-3], ours), (expected[:-3], theirs)
        return actual, expected

    def run(*args: Any) -> Any:
        ready = [_in_rows(x) if isinstance(x, Tensor) else x for x in args]
        if all(len(x) for x in ready if isinstance(x, Tensor)):
            first_use.check(name, tuple(map(_kind_of, ready)), lambda: trial(ready))
        return kernel(*ready)

    return run


def _in_rows(x: Tensor) -> Tensor:
    """A matrix's rows may lie any distance apart."""
    return x if x.ndim == 2 and x.stride(1) == 1 else x.contiguous()


def _kind_of(argument: Any) -> Any:
    """All that a kernel is compiled for. Of a float, that is only whether it is used."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.device, argument.shape[1:]
    return bool(argument) if isinstance(argument, float) else argument
