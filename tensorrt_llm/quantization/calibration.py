"""The `calibrated` recipe's mathematics: from a layer's statistics to its transforms."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm.quantization.moments import KeyMoments, Moments
from tensorrt_llm.quantization.nvfp4 import BLOCK
from tensorrt_llm.quantization.recipes import SEGMENT_TOKENS, Transform, flat_orthogonal
from tensorrt_llm.quantization.spec import padded
from tensorrt_llm.quantization.turning import Turning

# Raise it when the same weights would calibrate differently, so that cached results are made again.
RECIPE_VERSION = 3

# The share of the statistics that follows attention. The rest counts all tokens alike, as few get much attention.
READ_SHARE = 0.6
_READING_SHARE = 0.8

_RIDGE = 1e-3
_WHITENING = 3 / 8
_REGRESSION_RIDGE = 0.2
_AIM = 32  # The expected query counts as much as this many channels.
# Keeps a segment's mean within about 100 times the spread around it, since the ring holds their sum in float16.
_TURNING_RIDGE = 1e-4


def fit_transform(stored: Moments, reader: Tensor) -> Transform:
    """The transform under which quantization error costs the reader least.

    stored: of the vectors. reader: [heads, dim, dim], the second moment of what multiplies them.
    """
    mean = stored.mean()
    return _fit(mean, _covariance(stored.second(), mean), reader)[0]


def latent_reader(latents: Moments, output_reader: Tensor, queries: Tensor) -> Tensor:
    """A latent has two readers. An error e in it reaches the output directly, and also moves its logit by query · e.

    The second shifts weight between it and the other tokens, so it counts as much as their outputs differ.
    queries: [1, dim, dim], their second moment with the softmax's scale.
    """
    spread = (output_reader * _covariance(latents.second(), latents.mean())).sum((1, 2), keepdim=True)
    return output_reader + spread * queries


def fit_key_transform(moments: KeyMoments, turning: Turning, positions: int) -> Transform:
    """`fit_transform` for keys at any of that many positions, with their turning mean and their query map."""
    half = SEGMENT_TOKENS / 2

    def in_segment(keys: Moments) -> tuple[Tensor, Tensor]:
        """The mean of a segment around position 0, and the covariance within any segment."""
        mean = turning.mean_over(keys.mean(), -half, half)
        within = _covariance(turning.products_over(keys.second(), -half, half), mean)
        return mean, turning.products_over(within, 0, positions)

    keys = moments.keys.blended(moments.read_keys, READ_SHARE)
    turned, covariance = in_segment(keys)
    mean = turning.mean_over(turned, 0, positions)
    covariance += _TURNING_RIDGE * _covariance(turning.products_over(_outer(turned, turned), 0, positions), mean)
    queries = _unit_size(moments.queries.second()).lerp(_unit_size(moments.read_queries.second()), _READING_SHARE)
    transform, factor = _fit(mean, covariance, turning.products_over(queries, 0, positions))

    # A linear regression of the attending query on the centred key, over all positions.
    pairs, read_covariance = moments.read_pairs.normalized(), in_segment(moments.read_keys)[1]
    read_key, query = pairs[:, :-1, -1], pairs[:, -1, :-1]
    cross = turning.products_over(pairs[:, :-1, :-1] - _outer(read_key, query), 0, positions)
    slope = torch.linalg.solve(read_covariance + _REGRESSION_RIDGE * _with_ridge(covariance), cross)
    bias = turning.mean_over(query - ((read_key - keys.mean())[:, None] @ slope)[:, 0], 0, positions)

    waves = torch.stack([turned, turned[:, turning.partners], turning.frequencies.expand_as(turned)], 1)
    query_map = _query_map(slope, bias, read_covariance, transform, factor)
    return replace(transform, turning=_padded(waves, 1).float(), query_map=query_map)


def _fit(mean: Tensor, covariance: Tensor, reader: Tensor) -> tuple[Transform, Tensor]:
    """With the upper Cholesky factor of the reader's inverse, in the stored basis."""
    covariance, reader = _with_ridge(_padded(covariance, 2)), _with_ridge(_padded(reader.double(), 2))
    eigenvalues, eigenvectors = torch.linalg.eigh(reader)
    root = eigenvectors * eigenvalues.sqrt()[:, None] @ eigenvectors.mT
    spread, directions = torch.linalg.eigh(root @ covariance @ root)
    basis = root @ (directions * spread[:, None] ** -_WHITENING) @ flat_orthogonal(reader.shape[-1])
    basis = basis / _mean_eigenvalue(basis.mT @ covariance @ basis).sqrt()
    factor = torch.linalg.cholesky(basis.mT @ torch.linalg.solve(reader, basis), upper=True)
    return Transform(*(x.float().contiguous() for x in (basis, _padded(mean, 1), _feedback(factor)))), factor


def _query_map(slope: Tensor, bias: Tensor, covariance: Tensor, transform: Transform, factor: Tensor) -> Tensor:
    """From query = key @ slope + bias, for keys of that covariance, to what `nvfp4.quantize` takes."""
    inverse = transform.inverse.double()
    slope, bias = (x @ inverse.mT @ factor.mT for x in (_padded(slope, 2), _padded(bias[:, None], 1)))
    size = (slope * (_padded(covariance, 2) @ slope)).sum((1, 2), keepdim=True) + bias.square().sum(2, keepdim=True)
    scale = torch.where(size > 0, _AIM / size * _channel_weights(factor)[:, None], 0).sqrt()
    return (torch.cat([inverse @ slope, bias], 1) * scale).float().contiguous()


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left[:, :, None] * right[:, None]


def _covariance(second: Tensor, mean: Tensor) -> Tensor:
    covariance = second - _outer(mean, mean)
    # For a constant head the difference is rounding error alone, and may be negative.
    return covariance * (_mean_eigenvalue(covariance) > 1e-12 * _mean_eigenvalue(second))


def _padded(x: Tensor, dims: int) -> Tensor:
    return pad(x, (0, padded(x.shape[-1]) - x.shape[-1]) * dims)


def _unit_size(matrix: Tensor) -> Tensor:
    return matrix / _mean_eigenvalue(matrix).clamp(min=torch.finfo(matrix.dtype).tiny)


def _mean_eigenvalue(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1).mean(-1)[:, None, None]


def _with_ridge(matrix: Tensor) -> Tensor:
    """Makes it positive definite. A head that is all zeros, as after pruning, gets the identity."""
    size = _mean_eigenvalue(matrix)
    return matrix + torch.where(size > 0, _RIDGE * size, 1.0) * torch.eye(matrix.shape[-1])


def _channel_weights(factor: Tensor) -> Tensor:
    """What an error in each channel costs the reader after feedback. They average 1."""
    costs = factor.diagonal(dim1=1, dim2=2) ** -2
    return costs / costs.mean(1, keepdim=True)


def _feedback(factor: Tensor) -> Tensor:
    """The changes of later channels that best hide an error from the reader, laid out as `nvfp4.quantize` says."""
    feedback = (_channel_weights(factor) - 1).diag_embed()
    for start in range(0, factor.shape[-1], BLOCK):
        block, later = slice(start, start + BLOCK), slice(start + BLOCK, None)
        within = factor[:, block, block]
        feedback[:, block, later] = torch.linalg.solve_triangular(within, factor[:, block, later], upper=True)
        feedback[:, block, block] += (within / within.diagonal(dim1=1, dim2=2)[..., None]).triu(1)
    return feedback
