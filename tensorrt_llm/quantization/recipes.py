"""Recipes: what happens to keys and values on their way into a format. docs/kv-cache.md gives the steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

# The default ring: how many of a sequence's first and latest tokens are read in 16 bits.
EXACT_FIRST = 4
EXACT_RECENT = 32
SEGMENT_TOKENS = 64  # So many positions share a key mean.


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

    Calibrated keys have two more. turning: [kv_heads, 3, dim] holds a, b and f, and the keys' mean around position p
    is a * cos(f * p) + b * sin(f * p). query_map: [kv_heads, dim + 1, dim], see `nvfp4.quantize`.
    """

    basis: Tensor
    mean: Tensor | None = None
    feedback: Tensor | None = None
    turning: Tensor | None = None
    query_map: Tensor | None = None

    @cached_property
    def inverse(self) -> Tensor:
        inverse: Tensor = torch.linalg.inv(self.basis.double())
        return inverse.float().contiguous()

    def parts(self) -> dict[str, Tensor]:
        return {each.name: x for each in fields(self) if (x := getattr(self, each.name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Transform":
        return Transform(**{name: change(x) for name, x in self.parts().items()})

    def to(self, device: torch.device) -> "Transform":
        return self.map(lambda x: x.to(device))

    def with_residual(self) -> "Transform":
        """For twice the channels, with zeros in the new ones.

        The feedback moves each channel's rounding error into its twin, and the inverse basis adds the two. So the
        kernels need to know nothing of it. The error that is left is too small to aim.
        """
        heads, dim, _ = self.basis.shape
        basis, feedback = pad(self.basis, (0, dim, 0, dim)), self.basis.new_zeros(heads, 2 * dim, 2 * dim)
        identity = torch.eye(dim, device=basis.device)
        basis[:, dim:], feedback[:, :dim, dim:] = torch.cat([-identity, identity], 1), -identity
        mean, turning = (None if x is None else pad(x, (0, dim)) for x in (self.mean, self.turning))
        query_map = None if self.query_map is None else basis.new_zeros(heads, 2 * dim + 1, 2 * dim)
        return Transform(basis, mean, feedback, turning, query_map)

    def segment_means(self, positions: int) -> Tensor | None:
        """float16 [kv_heads, segments, dim]: each segment's mean, transformed. None if the mean does not turn."""
        if self.turning is None or self.mean is None or not self.turning[:, 2].cpu().any():
            return None
        middles = torch.arange(0, positions, SEGMENT_TOKENS, device=self.basis.device) + (SEGMENT_TOKENS - 1) / 2
        cosines, sines, frequencies = self.turning.split(1, 1)
        angles = middles[:, None] * frequencies
        means: Tensor = cosines * angles.cos() + sines * angles.sin()
        return ((means - self.mean[:, None]) @ self.basis).half()


def part_shapes(dim: int, of_keys: bool) -> dict[str, tuple[int, ...]]:
    """Of one head in a calibrated `Transform`."""
    shapes: dict[str, tuple[int, ...]] = {"basis": (dim, dim), "mean": (dim,), "feedback": (dim, dim)}
    return shapes | ({"turning": (3, dim), "query_map": (dim + 1, dim)} if of_keys else {})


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
