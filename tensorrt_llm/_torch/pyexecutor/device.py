"""Where the model runs."""

from importlib.util import find_spec

import torch

from tensorrt_llm._torch.kernels.native import current_path
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.errors import UnsupportedError


def choose_device(args: LlmArgs) -> torch.device:
    """The GPU if there is one, unless `device` says otherwise."""
    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise ValueError(f"device is {name!r} but must be 'cpu', 'cuda' or 'cuda:N'")
    if kind == "cpu":
        current_path()  # A bad TLLM_CPU_KERNELS should fail now, not in the first request.
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r} but torch sees {torch.cuda.device_count()} GPUs; pass device='cpu'")
    if find_spec("cuda") is None or find_spec("cuda.bindings") is None:
        raise UnsupportedError(
            "running on a GPU needs the [cuda] extra (`pip install '.[cuda]'` in the checkout) and "
            "attn_backend='VANILLA'; to use the CPU kernels, pass device='cpu'"
        )
    if args.attn_backend == "TRTLLM":
        raise UnsupportedError("the TRTLLM backend has no CUDA kernels; pass device='cpu' or attn_backend='VANILLA'")
    return torch.device(name)
