"""How RoPE turns one layer's keys and queries with position, and what that does to their moments."""

from typing import NamedTuple

import torch
from torch import Tensor


class Turning(NamedTuple):
    """At position p, channel c becomes x[c] * cos(f[c] * p) + x[partners[c]] * sin(f[c] * p). Both are [dim].

    A pair's two frequencies have opposite signs. A channel that RoPE leaves alone has the frequency 0.
    """

    partners: Tensor
    frequencies: Tensor

    @classmethod
    def none(cls, dim: int) -> "Turning":
        return cls(torch.arange(dim), torch.zeros(dim, dtype=torch.float64))

    def undo(self, x: Tensor, positions: Tensor) -> Tensor:
        """x: [..., tokens, dim] -> the same in float64, turned back by `positions` [tokens]."""
        angles = (positions[:, None] * self.frequencies).to(x.device)
        return x * angles.cos() - x[..., self.partners.to(x.device)] * angles.sin()

    def mean_over(self, x: Tensor, begin: float, end: float) -> Tensor:
        """The mean of x [..., dim], turned to every position in that range."""
        cos, sin = _mean_cos_sin(self.frequencies, begin, end)
        return x * cos + x[..., self.partners] * sin

    def products_over(self, products: Tensor, begin: float, end: float) -> Tensor:
        """The same for a mean [..., dim, dim] of outer products, both of whose factors turn."""
        f, swapped = self.frequencies, products[..., self.partners, :]
        (cos_sum, sin_sum), (cos_gap, sin_gap) = (_mean_cos_sin(f[:, None] + x, begin, end) for x in (f, -f))
        return (
            products * (cos_gap + cos_sum)
            + products[..., self.partners] * (sin_sum - sin_gap)
            + swapped * (sin_sum + sin_gap)
            + swapped[..., self.partners] * (cos_gap - cos_sum)
        ) / 2


def _mean_cos_sin(frequencies: Tensor, begin: float, end: float) -> tuple[Tensor, Tensor]:
    middle, size = frequencies * (begin + end) / 2, torch.sinc(frequencies * (end - begin) / (2 * torch.pi))
    return size * middle.cos(), size * middle.sin()
