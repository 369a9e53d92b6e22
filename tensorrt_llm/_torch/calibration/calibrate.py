"""Calibrates a model's KV cache, by default on text that it samples itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorrt_llm._torch.calibration.find_turning import find_turnings
from tensorrt_llm._torch.calibration.samples import Attended, Samples, run_samples, with_repeats
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.modules.mixers.latent import up_projections_of
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration import READ_SHARE, fit_key_transform, fit_transform, latent_reader
from tensorrt_llm.quantization.moments import KeyMoments, Moments, second_moment
from tensorrt_llm.quantization.recipes import EXACT_FIRST, EXACT_RECENT, Transform
from tensorrt_llm.quantization.turning import Turning

OWN_SAMPLES = Samples(4, 512)


def calibrate(decoder: Decoder, samples: Samples = OWN_SAMPLES) -> list[tuple[Transform, Transform]]:
    """The transforms for keys and for values of each of the cache's layers, fitted to all that read it."""
    turnings = find_turnings(decoder)
    layers = [_LayerMoments(turnings[layer]) for layer in decoder.cached_layers]

    def add(layer: int, seen: Attended) -> None:
        layers[decoder.cache_layer_of(layer)].add(seen)

    def run(some: Samples) -> None:
        some = with_repeats(decoder, some) if some.text is None else some
        run_samples(decoder, some, lambda *_: None, "Calibrating the KV cache", add)

    run(samples)
    if samples.text is not None and _is_too_little(samples.text):
        logger.info("That is too little text for a KV cache, so text that the model samples is added")
        run(OWN_SAMPLES)
    return [moments.fit(decoder, layer) for layer, moments in zip(decoder.cached_layers, layers, strict=True)]


class _LayerMoments:
    def __init__(self, turning: Turning) -> None:
        self._turning, self._keys, self._values, self._read_values = turning, KeyMoments(), Moments(), Moments()
        self._latent_queries, self._reading_latent_queries = Moments(), Moments()

    def add(self, seen: Attended) -> None:
        undo, moments, (new, tokens) = self._turning.undo, self._keys, seen.weights.shape[2:]
        past = tokens - new
        # An error e in a logit moves that key's weight p by p * (1 - p) * e. The default ring's tokens have no error.
        stakes = (seen.weights * (1 - seen.weights)).square_().tril_(past - EXACT_RECENT)
        stakes[..., :EXACT_FIRST] = 0
        stakes, of_keys = stakes.flatten(1, 2), stakes.sum((1, 2))
        dim = seen.keys.shape[2]
        if (latent := seen.queries[..., dim:].flatten(1, 2)).shape[2]:
            self._latent_queries.add(latent)
            self._reading_latent_queries.add(latent, stakes.sum(2))
            seen = seen._replace(queries=seen.queries[..., :dim])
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
        reader = joined(torch.stack([_value_reader(decoder, each).cpu() for each in decoder.readers(index)]).mean(0))
        if (shape := decoder.shapes[index]).latent:
            queries = self._latent_queries.map(joined).blended(self._reading_latent_queries.map(joined), READ_SHARE)
            reader = latent_reader(values, reader, queries.second() * shape.softmax_scale**2)
        return keys, fit_transform(values, reader)


def _is_too_little(text: Sequence[Sequence[int]]) -> bool:
    return len(text) < OWN_SAMPLES.sequences or sum(map(len, text)) < OWN_SAMPLES.sequences * OWN_SAMPLES.length


def _value_reader(decoder: Decoder, index: int) -> Tensor:
    """[kv_heads, dim, dim]: the second moment of the output projection's rows that read each head's values."""
    shape, matrix = decoder.shapes[index], decoder.output_matrix(index)
    if matrix is not None and (up := up_projections_of(decoder.attention_modules[index])):
        by_head = second_moment(matrix.unflatten(1, (shape.heads, -1)).transpose(0, 1))
        return (by_head @ up.values.double()).flatten(0, 1).T[None] @ up.values.double().flatten(0, 1) / shape.heads
    if matrix is not None:
        return second_moment(matrix.unflatten(1, (shape.kv_heads, -1, shape.value_dim)).transpose(0, 1).flatten(1, 2))
    logger.warning("Layer %d has no known output projection, so calibration weighs its value channels alike", index)
    return torch.eye(shape.value_dim, dtype=torch.float64).repeat(shape.kv_heads, 1, 1)
