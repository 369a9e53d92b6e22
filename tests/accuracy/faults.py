"""Faults of a 4-bit cache that are easy to make, planted around the real kernels."""

from tensorrt_llm._torch.kv_cache.layout import pack, unpack


def _spans(tables):
    for (_, new, past, *_), blocks, ring in zip(tables.sequences.tolist(), tables.blocks, tables.rings, strict=True):
        if new:
            yield past, past + new, blocks.long(), ring.long()


def value_scales_shifted(attend, layer, tables):
    out, size = attend(), layer.spec.tokens_per_block
    for begin, end, blocks, _ in _spans(tables):
        pages = blocks[: -(-end // size)]
        keys, values = unpack(layer.spec, layer.pages[pages])
        values.scales[:, begin:end] = values.scales[:, :end].roll(1, 1)[:, begin:]
        layer.pages[pages] = pack(layer.spec, keys, values)
    return out


def ring_left_stale(attend, layer, tables):
    """Only a sequence's first chunk writes it."""
    before = [(ring, layer.pages[ring]) for begin, _, _, ring in _spans(tables) if begin]
    out = attend()
    for ring, pages in before:
        layer.pages[ring] = pages
    return out


def basis_not_undone(attend, layer, tables):
    """The output stays in the values' stored basis."""
    out, transform = attend(), layer.spec.value.transform
    heads = out.float().unflatten(1, (layer.spec.kv_heads, -1, layer.spec.value.dim))
    return ((heads - transform.mean[:, None]) @ transform.basis + transform.mean[:, None]).flatten(1).to(out.dtype)


FAULTS = [value_scales_shifted, ring_left_stale, basis_not_undone]
