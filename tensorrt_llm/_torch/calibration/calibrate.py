"""Calibrates a model's KV cache, by default on text that it samples itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorrt_llm._torch.calibration.samples import Samples, run_samples
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration import Moments, fit_transform, second_moment
from tensorrt_llm.quantization.recipes import Transform

OWN_SAMPLES = Samples(32, 64)
_FEWEST_SEQUENCES = 8  # Each is read at one offset, and RoPE turns the statistics with position.


def calibrate(decoder: Decoder, samples: Samples = OWN_SAMPLES) -> list[tuple[Transform, Transform]]:
    """Each layer's transforms for keys and for values."""
    layers = [(Moments(), Moments(), Moments()) for _ in decoder.shapes]

    def observe(layer: int, past: int, *qkv: Tensor) -> None:
        shape = decoder.shapes[layer]
        for moments, x, dim in zip(layers[layer], qkv, (shape.key_dim, shape.key_dim, shape.value_dim), strict=True):
            x = x if past else x[:, 1:]  # A first token is unlike all others, and is read exactly anyway.
            moments.add(x.flatten(0, 1).unflatten(1, (shape.kv_heads, -1, dim)).transpose(0, 1).flatten(1, 2))

    run_samples(decoder, samples, observe, "Calibrating the KV cache")
    if samples.text is not None and _is_too_little(samples.text):
        logger.info("That is too little text for a KV cache, so text that the model samples is added")
        run_samples(decoder, OWN_SAMPLES, observe, "Calibrating the KV cache")

    def fit(layer: int, stored: Moments, reader: Tensor) -> Transform:
        """Ranks that hold the same KV head each have some of its readers."""
        return fit_transform(stored, decoder.share(layer).of(decoder.copies_of_heads(layer, reader).mean(1)))

    return [
        (fit(index, keys, queries.second()), fit(index, values, _value_reader(decoder, index).cpu()))
        for index, (queries, keys, values) in enumerate(layers)
    ]


def _is_too_little(text: Sequence[Sequence[int]]) -> bool:
    return len(text) < _FEWEST_SEQUENCES or sum(map(len, text)) < OWN_SAMPLES.sequences * OWN_SAMPLES.length


def _value_reader(decoder: Decoder, index: int) -> Tensor:
    """[kv_heads, dim, dim]: the second moment of the output projection's rows that read each head's values."""
    shape, matrix = decoder.shapes[index], decoder.output_matrix(index)
    if matrix is not None:
        return second_moment(matrix.unflatten(1, (shape.kv_heads, -1, shape.value_dim)).transpose(0, 1).flatten(1, 2))
    logger.warning("Layer %d has no known output projection, so calibration weighs its value channels alike", index)
    return torch.eye(shape.value_dim).repeat(shape.kv_heads, 1, 1)
