"""OpenAI's logit_bias, as a logits processor."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime


class LogitBias:
    """It reads no token ids, so the sampler does not copy a sequence's whole history for it in every step."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        self._token_ids = torch.tensor(list(bias))
        self._values = torch.tensor(list(bias.values()), dtype=torch.float32)

    def __call__(self, _: int, logits: Tensor, *__: object) -> None:
        token_ids, values = (runtime.upload(x, logits.device) for x in (self._token_ids, self._values))
        logits[0, 0, token_ids] += values
