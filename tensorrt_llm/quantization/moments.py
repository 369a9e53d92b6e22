"""The statistics that a calibration is fitted to."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad


def second_moment(x: Tensor) -> Tensor:
    """x: [heads, samples, dim] -> [heads, dim, dim] in float64."""
    x = x.double()
    return x.mT @ x / x.shape[1]


@dataclass
class Moments:
    """Running sums over each head's vectors, in float64. The results are on the CPU."""

    # [heads, dim + 1, dim + 1]: the weighted outer products of (x, 1), so the last entry is the total weight.
    sums: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))

    def add(self, x: Tensor, weights: Tensor | None = None) -> "Moments":
        """x: [heads, samples, dim]. weights: [heads, samples]."""
        x = pad(x.double(), (0, 1), value=1)
        return self._add(x, x if weights is None else x * weights[..., None])

    def add_pairs(self, x: Tensor, weighted: Tensor, weights: Tensor) -> "Moments":
        """The products of each x with other vectors, given as their weighted sum and their total weight."""
        return self._add(pad(x.double(), (0, 1), value=1), torch.cat([weighted, weights[..., None]], -1).double())

    def _add(self, left: Tensor, right: Tensor) -> "Moments":
        self.sums = self.sums + left.mT @ right
        return self

    def map(self, change: Callable[[Tensor], Tensor]) -> "Moments":
        return Moments(change(self.sums.cpu()))

    def normalized(self) -> Tensor:
        """`sums` for a total weight of 1. A head that has had no weight gives zeros."""
        sums = self.sums.cpu()
        return sums / sums[:, -1:, -1:].clamp(min=torch.finfo(sums.dtype).tiny)

    def mean(self) -> Tensor:
        return self.normalized()[:, :-1, -1]

    def second(self) -> Tensor:
        return self.normalized()[:, :-1, :-1]

    def blended(self, other: "Moments", share: float) -> "Moments":
        """With `other` making up that share of each head's weight, where it has any."""
        return Moments(self.normalized().lerp(other.normalized(), share))


@dataclass
class KeyMoments:
    """Of one layer's keys and queries, with RoPE undone.

    The `read` ones weigh each pair of a query and a packed key by how much an error in its logit would matter.
    """

    keys: Moments = field(default_factory=Moments)
    queries: Moments = field(default_factory=Moments)
    read_keys: Moments = field(default_factory=Moments)
    read_queries: Moments = field(default_factory=Moments)
    read_pairs: Moments = field(default_factory=Moments)  # Keys times queries, both turned back by the key's position.

    def map(self, change: Callable[[Tensor], Tensor]) -> "KeyMoments":
        return KeyMoments(**{name: each.map(change) for name, each in vars(self).items()})
