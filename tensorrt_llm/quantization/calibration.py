"""The `calibrated` recipe's mathematics: from a layer's statistics to its transforms."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm.quantization.nvfp4 import BLOCK
from tensorrt_llm.quantization.recipes import Transform, flat_orthogonal
from tensorrt_llm.quantization.spec import padded

# Raise it when the same weights would calibrate differently, so that cached results are made again.
RECIPE_VERSION = 2

_RIDGE = 1e-3
_WHITENING = 3 / 8


def second_moment(x: Tensor) -> Tensor:
    """x: [heads, samples, dim] -> [heads, dim, dim] in float64."""
    x = x.double()
    return x.mT @ x / x.shape[1]


class Moments:
    """Running sums over each head's vectors, in float64. The results are on the CPU."""

    def __init__(self) -> None:
        self._count = 0
        self._sum = self._products = torch.zeros((), dtype=torch.float64)

    def add(self, x: Tensor) -> "Moments":
        """x: [heads, samples, dim]."""
        x = x.double()
        self._count, self._sum, self._products = (
            self._count + x.shape[1],
            self._sum + x.sum(1),
            self._products + x.mT @ x,
        )
        return self

    def mean(self) -> Tensor:
        return self._sum.cpu() / self._count

    def second(self) -> Tensor:
        return self._products.cpu() / self._count


def fit_transform(stored: Moments, reader: Tensor) -> Transform:
    """The transform under which quantization error costs the reader least.

    stored: of the keys, or the values. reader: [heads, dim, dim], the second moment of what
    multiplies them: the queries for keys, and the output projection's rows for values.
    """
    mean, second = stored.mean(), stored.second()
    extra = padded(mean.shape[-1]) - mean.shape[-1]
    covariance = second - mean[:, :, None] * mean[:, None]
    # For a constant head the difference is rounding error alone, and may be negative.
    covariance *= _mean_eigenvalue(covariance) > 1e-12 * _mean_eigenvalue(second)
    mean, covariance = pad(mean, (0, extra)), _with_ridge(pad(covariance, (0, extra, 0, extra)))
    reader = _with_ridge(pad(reader.double(), (0, extra, 0, extra)))

    eigenvalues, eigenvectors = torch.linalg.eigh(reader)
    root = eigenvectors * eigenvalues.sqrt()[:, None] @ eigenvectors.mT
    spread, directions = torch.linalg.eigh(root @ covariance @ root)
    basis = root @ (directions * spread[:, None] ** -_WHITENING) @ flat_orthogonal(mean.shape[-1])
    basis = basis / _mean_eigenvalue(basis.mT @ covariance @ basis).sqrt()
    return Transform(*(x.float().contiguous() for x in (basis, mean, _feedback(basis, reader))))


def _mean_eigenvalue(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1).mean(-1)[:, None, None]


def _with_ridge(matrix: Tensor) -> Tensor:
    """Makes it positive definite. A head that is all zeros, as after pruning, gets the identity."""
    size = _mean_eigenvalue(matrix)
    return matrix + torch.where(size > 0, _RIDGE * size, 1.0) * torch.eye(matrix.shape[-1])


def _feedback(basis: Tensor, reader: Tensor) -> Tensor:
    """The changes of later channels that best hide an error from the reader, laid out as `nvfp4.quantize` says."""
    factor = torch.linalg.cholesky(basis.mT @ torch.linalg.solve(reader, basis), upper=True)
    feedback = torch.zeros_like(factor)
    for start in range(0, basis.shape[-1], BLOCK):
        block, later = slice(start, start + BLOCK), slice(start + BLOCK, None)
        within = factor[:, block, block]
        feedback[:, block, later] = torch.linalg.solve_triangular(within, factor[:, block, later], upper=True)
        pivots = within.diagonal(dim1=1, dim2=2)
        weights = pivots**-2 / (pivots**-2).mean(1, keepdim=True)
        feedback[:, block, block] = (within / pivots[..., None]).triu(1) + (weights - 1).diag_embed()
    return feedback
