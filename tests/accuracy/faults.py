"""Faults of a 4-bit cache that are easy to make. Each is planted around a whole step, which may be a replay."""

from functools import partial

import torch

from tensorrt_llm._torch.kv_cache.layout import pack, unpack
from tensorrt_llm._torch.runner.model_runner import ModelRunner


def plant(fault, monkeypatch):
    """In every engine with an NVFP4 cache. The list grows by whether each of their steps was a replay."""
    run, replayed = ModelRunner.run, []

    def faulty(runner, plan):
        layers, step = runner._pool.layers, partial(run, runner, plan)
        if layers[0].spec.format.name != "nvfp4":
            return step()
        replayed.append(plan.is_decode and runner.capture is not None)
        return fault(step, layers, runner._buffers.load(plan).tables[0])

    monkeypatch.setattr(ModelRunner, "run", faulty)
    return replayed


def _spans(tables):
    for (_, new, past, *_), blocks, ring in zip(tables.sequences.tolist(), tables.blocks, tables.rings, strict=True):
        yield past, past + new, blocks.long(), ring.long()


def value_scales_shifted(step, layers, tables):
    logits = step()
    for layer in layers:
        for begin, end, blocks, _ in _spans(tables):
            size = layer.spec.tokens_per_block
            pages, (begin, end) = (
                blocks[begin // size : -(-end // size)],
                (x - begin // size * size for x in (begin, end)),
            )
            keys, values = unpack(layer.spec, layer.pages[pages])
            values.scales[:, begin:end] = values.scales[:, :end].roll(1, 1)[:, begin:]
            layer.pages[pages] = pack(layer.spec, keys, values)
    return logits


def _keeping_rings(step, layers, rings):
    before = [(layer, ring, layer.pages[ring]) for layer in layers for ring in rings]
    logits = step()
    for layer, ring, pages in before:
        layer.pages[ring] = pages
    return logits


def ring_left_stale(step, layers, tables):
    """Only a sequence's first chunk writes it."""
    return _keeping_rings(step, layers, [ring for begin, _, _, ring in _spans(tables) if begin])


def ring_not_written_in_decode(step, layers, tables):
    return _keeping_rings(step, layers, [ring for begin, end, _, ring in _spans(tables) if end == begin + 1])


def basis_not_undone(step, layers, tables):
    """The output stays in the values' stored basis."""
    for layer in layers:
        layer.fields["value_reader"][:] = torch.eye(layer.spec.value.padded_dim)
    return step()


def value_feedback_lost(step, layers, tables):
    """A mild one, which raises the KL divergence by a sixth."""
    for layer in layers:
        layer.fields["value_feedback"].zero_()
    return step()


FAULTS = [ring_not_written_in_decode, value_scales_shifted, ring_left_stale, basis_not_undone]
