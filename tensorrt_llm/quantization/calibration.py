"""The `calibrated` recipe's mathematics: from a layer's statistics to its transforms."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm.quantization.nvfp4 import BLOCK
from tensorrt_llm.quantization.recipes import Transform, flat_orthogonal
from tensorrt_llm.quantization.spec import padded

# Raise it when the same weights would calibrate differently, so that cached results are made again.
RECIPE_VERSION = 1

_RIDGE = 1e-3
_WHITENING = 3 / 8


def second_moment(x: Tensor) -> Tensor:
    """x: [heads, samples, dim] -> [heads, dim, dim] in float64."""
    x = x.double()
    return x.mT @ x / x.shape[1]


def fit_transform(samples: Tensor, reader: Tensor) -> Transform:
    """The transform under which quantization error costs the reader least.

    samples: [heads, tokens, dim], keys or values. reader: [heads, dim, dim], the second moment of what
    multiplies them: the queries for keys, and the output projection's rows for values.
    """
    extra = padded(samples.shape[-1]) - samples.shape[-1]
    samples = pad(samples.double(), (0, extra))
    mean = samples.mean(1)
    covariance = _with_ridge(second_moment(samples - mean[:, None]))
    reader = _with_ridge(pad(reader.double(), (0, extra, 0, extra)))

    eigenvalues, eigenvectors = torch.linalg.eigh(reader)
    root = eigenvectors * eigenvalues.sqrt()[:, None] @ eigenvectors.mT
    spread, directions = torch.linalg.eigh(root @ covariance @ root)
    basis = root @ (directions * spread[:, None] ** -_WHITENING) @ flat_orthogonal(samples.shape[-1])
    basis = basis / _mean_eigenvalue(basis.mT @ covariance @ basis).sqrt()
    return Transform(*(x.float().contiguous() for x in (basis, mean, _feedback(basis, reader))))


def _mean_eigenvalue(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1).mean(-1)[:, None, None]


def _with_ridge(matrix: Tensor) -> Tensor:
    """Makes it positive definite. A head that is all zeros, as after pruning, gets the identity."""
    size = _mean_eigenvalue(matrix)
    return matrix + torch.where(size > 0, _RIDGE * size, 1.0) * torch.eye(matrix.shape[-1])


def _feedback(basis: Tensor, reader: Tensor) -> Tensor:
    """Row block b holds the change of the later channels that best hides an error in block b."""
    factor = torch.linalg.cholesky(basis.mT @ torch.linalg.solve(reader, basis), upper=True)
    feedback = torch.zeros_like(factor)
    for start in range(0, basis.shape[-1] - BLOCK, BLOCK):
        block, later = slice(start, start + BLOCK), slice(start + BLOCK, None)
        feedback[:, block, later] = torch.linalg.solve_triangular(
            factor[:, block, block], factor[:, block, later], upper=True
        )
    return feedback
