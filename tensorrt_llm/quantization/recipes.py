"""Recipes: what happens to keys and values on their way into a format. docs/kv-cache.md gives the steps."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

EXACT_FIRST = 4
EXACT_RECENT = 32


@dataclass(frozen=True)
class Recipe:
    name: str
    changes_basis: bool = False
    calibrated: bool = False
    searches_scales: bool = False
    has_ring: bool = False  # Whether the first and the latest tokens are read in 16 bits.


RECIPES = {
    each.name: each
    for each in (
        Recipe("plain"),
        Recipe("rotated", changes_basis=True, searches_scales=True, has_ring=True),
        Recipe("calibrated", changes_basis=True, calibrated=True, searches_scales=True, has_ring=True),
    )
}


@dataclass(frozen=True, eq=False)
class Transform:
    """One layer's keys, or values, are stored as (x - mean) @ basis. All tensors are float32.

    mean: [kv_heads, dim]. basis: [kv_heads, dim, dim]. feedback: the same, see `nvfp4.quantize`.
    """

    basis: Tensor
    mean: Tensor | None = None
    feedback: Tensor | None = None

    @cached_property
    def inverse(self) -> Tensor:
        inverse: Tensor = torch.linalg.inv(self.basis.double())
        return inverse.float().contiguous()

    def to(self, device: torch.device) -> "Transform":
        mean, feedback = (None if x is None else x.to(device) for x in (self.mean, self.feedback))
        return Transform(self.basis.to(device), mean, feedback)


def flat_orthogonal(dim: int) -> Tensor:
    """An orthogonal float64 matrix that spreads each channel evenly over all of them.

    It is a Hadamard matrix, times a Hartley matrix for the odd factor of `dim`.
    """
    odd = dim // (dim & -dim)
    steps = torch.arange(odd, dtype=torch.float64)
    angles = torch.outer(steps, steps) * (2 * math.pi / odd)
    matrix = angles.cos() + angles.sin()
    while len(matrix) < dim:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), matrix)
    return matrix / math.sqrt(dim)


def fixed_rotation(kv_heads: int, dim: int) -> Transform:
    """The `rotated` recipe's basis. Its scrambled signs keep a constant vector from landing in one channel."""
    signs = torch.tensor([1 - 2 * (pow(3, i + 7, 65537) & 1) for i in range(dim)])
    return Transform((signs[:, None] * flat_orthogonal(dim)).float().repeat(kv_heads, 1, 1))
