"""Float64 attention on the bytes in a pool. It follows docs/kernels.md and shares no code with the package."""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
_code = torch.arange(128).double()
_positive = torch.where(_code < 8, _code / 8 * 2.0**-6, (1 + _code % 8 / 8) * 2.0 ** (_code // 8 - 7))
E4M3 = torch.cat([_positive, -_positive])


def relative_rms(actual, expected):
    actual, expected = (torch.as_tensor(x).double() for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def _decode_tiles(tiles, name, dim, is_key):
    """[..., tile bytes] -> [..., 16 tokens, dim]"""
    token, channel = torch.arange(16)[:, None], torch.arange(dim)
    if name == "nvfp4":
        word, inner = (token, channel % 16) if is_key else (channel % 16, token)
        byte = tiles[..., channel // 16 * 128 + inner // 8 * 64 + word * 4 + inner % 4].long()
        return E2M1[(byte >> (inner & 4)) & 15] * E4M3[tiles[..., 8 * dim + channel // 16 * 16 + token].long()]
    if name.startswith("fp8"):
        scales = tiles[..., 16 * dim :].contiguous().view(torch.float32)[..., None] if name == "fp8_dynamic" else 1
        return E4M3[tiles[..., token * dim + channel].long()] * scales
    values = tiles.contiguous().view(getattr(torch, name)).double()
    return values[..., token * dim + channel]


def read_pages(spec, pages, length):
    """pages: one sequence's, in order -> its stored keys and values [kv_heads, length, padded dim]."""
    name, sides, start = spec.format.name, [], 0
    for side, is_key in ((spec.key, True), (spec.value, False)):
        dim = side.padded_dim
        tile = {"float32": 64 * dim, "fp8": 16 * dim, "fp8_dynamic": 16 * dim + 64, "nvfp4": 9 * dim}.get(
            name, 32 * dim
        )
        size = spec.tokens_per_block // 16 * tile
        heads = pages.reshape(len(pages), spec.kv_heads, -1)
        tiles = heads[..., start : start + size].reshape(len(pages), spec.kv_heads, -1, tile)
        values = _decode_tiles(tiles.swapaxes(0, 1), name, dim, is_key).reshape(spec.kv_heads, -1, dim)
        sides.append(values[:, :length] * (1 if name == "fp8_dynamic" else side.scale))
        start += size
    return sides[0] + segment_means(spec, length), sides[1]


def segment_means(spec, length):
    """What the pages' keys lack: the mean at the middle of each 64 positions, transformed and kept in float16."""
    if spec.key.transform is None or spec.key.transform.turning is None:
        return 0
    middles = torch.arange(length).clamp(max=spec.max_seq_len - 1).double()[:, None] // 64 * 64 + 31.5
    a, b, frequencies = spec.key.transform.turning.double().split(1, 1)
    means = a * (middles * frequencies).cos() + b * (middles * frequencies).sin()
    return to_stored(means[..., : spec.key.dim], spec.key).half().double()


def to_stored(x, side):
    """[kv_heads, tokens, dim] -> centred, in the stored basis."""
    x = torch.nn.functional.pad(x.double(), (0, side.padded_dim - side.dim))
    if side.transform is None:
        return x
    mean = 0 if side.transform.mean is None else side.transform.mean.double()[:, None]
    return (x - mean) @ side.transform.basis.double()


def from_stored(x, side):
    if side.transform is not None:
        mean = 0 if side.transform.mean is None else side.transform.mean.double()[:, None]
        x = x @ side.transform.basis.double().inverse() + mean
    return x[..., : side.dim]


def chosen_tokens(spec, inputs, queries):
    """inputs: an indexer's, of all of a sequence's tokens -> bool [its last `queries` tokens, tokens]."""
    heads, dim, ratio, budget = spec.index.heads, spec.index.dim, spec.index.ratio, spec.index.budget
    keys = inputs[ratio - 1 :: ratio, heads * dim : -heads]
    if spec.format.quant_algo and ratio > 1 and spec.recipe.has_ring:
        keys = keys.half().double()
    elif spec.format.quant_algo:
        scales = keys.abs().amax(1, keepdim=True) / 448
        keys = (keys / scales).to(torch.float8_e4m3fn).double() * scales
    else:
        keys = keys.to(spec.format.element).double()
    chosen = torch.ones(queries, len(inputs), dtype=torch.bool)
    for row, position in zip(chosen, range(len(inputs) - queries, len(inputs)), strict=True):
        products = inputs[position, : heads * dim].double().view(heads, dim) @ keys[: (position + 1) // ratio].T
        for entry in (inputs[position, -heads:].double() @ products.clamp(min=0)).argsort(descending=True)[budget:]:
            row[entry * ratio : (entry + 1) * ratio] = False
    return chosen


def attention(
    q,
    packed,
    exact,
    scale,
    window=None,
    soft_cap=None,
    sinks=None,
    causal=True,
    held=(4, 0),
    recent=32,
    chunk=None,
    chosen=True,
    latent=False,
):
    """q: [heads, queries, dim], of a sequence's last tokens -> [queries, heads * value dim].

    packed, exact: (keys, values), each [kv_heads, tokens, dim]; exact is None without a ring.
    held: the ring has the first held[0] tokens, and those from position held[1] on. chosen: bool [queries, tokens].
    """
    length = packed[0].shape[1]
    i, j = torch.arange(length - q.shape[1], length)[:, None], torch.arange(length)
    visible = ((j <= i) | (not causal)) & (i - j < (window or length)) & chosen
    visible &= i // (chunk or length) == j // (chunk or length)
    from_ring = ((j < held[0]) | ((i - j < recent) & (j >= held[1]))) & (exact is not None)
    keys, values = (torch.cat(pair, 1).double() for pair in zip(packed, exact or packed, strict=True))
    q = q.double().unflatten(0, (len(keys), -1))
    logits = q @ (torch.cat([keys, values], -1) if latent else keys)[:, None].mT * scale
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    logits = logits.masked_fill(~torch.cat([visible & ~from_ring, visible & from_ring], 1), -torch.inf)
    sinks = torch.full(q.shape[:2], -torch.inf) if sinks is None else sinks.view(q.shape[:2])
    logits = torch.cat([logits, sinks.double()[..., None, None].expand(*logits.shape[:3], 1)], -1)
    return (logits.softmax(-1)[..., :-1] @ values[:, None]).permute(2, 0, 1, 3).flatten(1)
