"""Where the model runs."""

import torch

from tensorrt_llm._torch.kernels.cpu.native import current_path
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.config.llm_args import LlmArgs


def choose_device(name: str | None) -> torch.device:
    """The current GPU if there is one, unless `name` says otherwise."""
    if name is None:
        return runtime.default_device()
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise ValueError(f"device is {name!r} but must be 'cpu', 'cuda' or 'cuda:N'")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r} but torch sees {torch.cuda.device_count()} GPUs; pass device='cpu'")
    return torch.device(name) if index else runtime.default_device()


def device_of_rank(first: torch.device, local_rank: int) -> torch.device:
    """A machine's ranks take one GPU each, counting from the first."""
    if first.type == "cpu":
        return first
    if (index := first.index + local_rank) >= torch.cuda.device_count():
        raise ValueError(
            f"the ranks need the GPUs from {first} to cuda:{index} but torch sees {torch.cuda.device_count()}; "
            "lower tensor_parallel_size, or use several machines with torchrun"
        )
    return torch.device("cuda", index)


def describe_kernels(args: LlmArgs, device: torch.device) -> str:
    """Raises if the device has none, so that this shows before a model is loaded."""
    index = runtime.gpu_index(device)
    if index is None:
        path = current_path()  # Linear layers use it under either backend.
        return f"{path} kernels" if args.attn_backend == "TRTLLM" else "attention in plain torch"
    if args.attn_backend != "TRTLLM":
        return "attention in plain torch"
    runtime.require_cuda_extra()
    from tensorrt_llm._torch.kernels.cuda.driver import gpu

    return (
        f"{gpu(index).architecture} kernels on {gpu(index).name} (the CUDA kernels are verified by emulation and "
        "have not yet been run on hardware; `make gpu-check` tests them on this GPU)"
    )
