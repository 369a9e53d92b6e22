"""OpenAI's logit_bias, as a logits processor."""

from collections.abc import Mapping

import torch
from torch import Tensor


class LogitBias:
    """It reads no token ids, so the sampler does not copy a sequence's whole history for it in every step."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        self._token_ids = torch.tensor(list(bias))
        self._values = torch.tensor(list(bias.values()), dtype=torch.float32)

    def __call__(self, _: int, logits: Tensor, *__: object) -> None:
        logits[0, 0, self._token_ids] += self._values.to(logits.device)
