"""Calibrates a model's KV cache, by default on text that it samples itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorrt_llm._torch.calibration.find_turning import find_turnings
from tensorrt_llm._torch.calibration.samples import Attended, Samples, run_samples, with_repeats
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration import READ_SHARE, fit_key_transform, fit_transform
from tensorrt_llm.quantization.moments import KeyMoments, Moments, second_moment
from tensorrt_llm.quantization.recipes import EXACT_FIRST, EXACT_RECENT, Transform
from tensorrt_llm.quantization.turning import Turning

OWN_SAMPLES = Samples(4, 512)


def calibrate(decoder: Decoder, samples: Samples = OWN_SAMPLES) -> list[tuple[Transform, Transform]]:
    """Each layer's transforms for keys and for values."""
    layers = [_LayerMoments(turning) for turning in find_turnings(decoder)]

    def run(some: Samples) -> None:
        some = with_repeats(decoder, some) if some.text is None else some
        run_samples(decoder, some, lambda *_: None, "Calibrating the KV cache", lambda at, seen: layers[at].add(seen))

    run(samples)
    if samples.text is not None and _is_too_little(samples.text):
        logger.info("That is too little text for a KV cache, so text that the model samples is added")
        run(OWN_SAMPLES)
    return [layer.fit(decoder, index) for index, layer in enumerate(layers)]


class _LayerMoments:
    def __init__(self, turning: Turning) -> None:
        self._turning, self._keys, self._values, self._read_values = turning, KeyMoments(), Moments(), Moments()

    def add(self, seen: Attended) -> None:
        undo, moments, (new, tokens) = self._turning.undo, self._keys, seen.weights.shape[2:]
        past = tokens - new
        # An error e in a logit moves that key's weight p by p * (1 - p) * e. The default ring's tokens have no error.
        stakes = (seen.weights * (1 - seen.weights)).square_().tril_(past - EXACT_RECENT)
        stakes[..., :EXACT_FIRST] = 0
        stakes, of_keys = stakes.flatten(1, 2), stakes.sum((1, 2))
        keys, queries = undo(seen.keys, seen.positions), undo(seen.queries, seen.positions[past:])

        unseen = slice(max(past, 1), None)  # A first token is unlike all others, and is read exactly anyway.
        moments.keys.add(keys[:, unseen])
        moments.queries.add(queries[:, :, int(past == 0) :].flatten(1, 2))
        self._values.add(seen.values[:, unseen])
        moments.read_keys.add(keys, of_keys)
        moments.read_queries.add(queries.flatten(1, 2), stakes.sum(2))
        moments.read_pairs.add_pairs(keys, undo(stakes.mT @ seen.queries.flatten(1, 2), seen.positions), of_keys)
        self._read_values.add(seen.values, of_keys)

    def fit(self, decoder: Decoder, index: int) -> tuple[Transform, Transform]:
        def joined(x: Tensor) -> Tensor:
            """Ranks that hold the same KV head each have some of its readers."""
            return decoder.share(index).of(decoder.copies_of_heads(index, x).mean(1))

        values = self._values.blended(self._read_values.map(joined), READ_SHARE)
        keys = fit_key_transform(self._keys.map(joined), self._turning, decoder.max_seq_len)
        return keys, fit_transform(values, joined(_value_reader(decoder, index).cpu()))


def _is_too_little(text: Sequence[Sequence[int]]) -> bool:
    return len(text) < OWN_SAMPLES.sequences or sum(map(len, text)) < OWN_SAMPLES.sequences * OWN_SAMPLES.length


def _value_reader(decoder: Decoder, index: int) -> Tensor:
    """[kv_heads, dim, dim]: the second moment of the output projection's rows that read each head's values."""
    shape, matrix = decoder.shapes[index], decoder.output_matrix(index)
    if matrix is not None:
        return second_moment(matrix.unflatten(1, (shape.kv_heads, -1, shape.value_dim)).transpose(0, 1).flatten(1, 2))
    logger.warning("Layer %d has no known output projection, so calibration weighs its value channels alike", index)
    return torch.eye(shape.value_dim).repeat(shape.kv_heads, 1, 1)
