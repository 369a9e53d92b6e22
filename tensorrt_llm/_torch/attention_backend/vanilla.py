"""Attention in plain torch, on the same packed pages. It computes what the kernels compute, slowly."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorrt_llm._torch.attention_backend.interface import AttentionBackend
from tensorrt_llm._torch.kernels.attention import AttentionOptions, BatchTables, LayerCache
from tensorrt_llm._torch.kernels.reference.indexer import choose_tokens
from tensorrt_llm._torch.kv_cache.layout import pack, ring_rows, unpack
from tensorrt_llm.quantization.formats import saturating_cast
from tensorrt_llm.quantization.spec import SideSpec

_PAGES_AT_ONCE = 16
_QUERIES_AT_ONCE = 512


class _Keys(NamedTuple):
    """Tokens as they are stored: keys and values [kv_heads, tokens, dim], at `positions` [tokens]."""

    keys: Tensor
    values: Tensor
    positions: Tensor
    exact: bool


class VanillaAttention(AttentionBackend):
    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, tables: BatchTables, options: AttentionOptions
    ) -> Tensor:
        out = q.new_zeros(len(q), self.num_heads * layer.spec.value.dim)
        chosen = q.new_empty(len(q), 0, dtype=torch.long)
        if options.indexer_inputs is not None:
            chosen = choose_tokens(
                options.indexer_inputs, layer.spec, layer.index_pages, tables.sequences, tables.blocks
            ).long()
        for row, blocks, ring in zip(*tables, strict=True):
            start, new, past, exact_first, exact_recent = row.tolist()
            if new:
                tokens = slice(start, start + new)
                sequence = _Sequence(layer, options, blocks.long(), ring.long(), past, exact_first, exact_recent)
                out[tokens] = saturating_cast(sequence.step(q[tokens], k[tokens], v[tokens], chosen[tokens]), q.dtype)
        return out


class _Sequence:
    """One sequence's part of a step."""

    def __init__(
        self,
        layer: LayerCache,
        options: AttentionOptions,
        blocks: Tensor,
        ring: Tensor,
        past: int,
        exact_first: int,
        exact_recent: int,
    ) -> None:
        self.spec, self.pages, self.options = layer.spec, layer.pages[:, : layer.spec.attention_bytes], options
        self.key, self.value = layer.spec.key, layer.spec.value
        if options.kv_scales is not None:
            _, key_scale, value_scale = options.kv_scales.tolist()
            self.key, self.value = replace(self.key, scale=key_scale), replace(self.value, scale=value_scale)
        self.blocks, self.ring, self.past = blocks, ring, past
        self.exact_first, self.exact_from = exact_first, past - exact_recent

    def step(self, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
        """Writes the pages, attends, and only then updates the ring, whose old rows the first queries need."""
        positions = self._range(self.past, self.past + len(q))
        keys, values = self._to_stored(k, self.key), self._to_stored(v, self.value)
        if self.options.writes_pages:
            self._write_pages(keys - self.spec.means_at(positions), values)
        exact = torch.cat([keys, values], -1).half().transpose(0, 1)
        pieces = zip(*(x.split(_QUERIES_AT_ONCE) for x in (q, positions, chosen)), strict=True)
        out = torch.cat([self._attend(queries, at, some, exact) for queries, at, some in pieces])
        if self.spec.recipe.has_ring and self.options.updates_ring:
            kept = (positions < self.spec.exact_first) | (positions[-1] - positions < self.spec.recent_rows)
            rows, index = ring_rows(self.spec, self.pages, self.ring, positions[kept])
            rows[index] = exact[kept]
        return out

    def _range(self, begin: int, end: int) -> Tensor:
        return torch.arange(begin, end, device=self.pages.device)

    def _to_stored(self, x: Tensor, side: SideSpec) -> Tensor:
        """[tokens, kv_heads * dim] -> [kv_heads, tokens, padded dim], centred and in the stored basis.

        A vector that is not finite, or overflows the float16 that it is kept in, becomes all NaN.
        """
        x = pad(x.float().unflatten(1, (-1, side.dim)).transpose(0, 1), (0, side.padded_dim - side.dim))
        if side.transform is not None:
            x = (x if side.transform.mean is None else x - side.transform.mean[:, None]) @ side.transform.basis
        kept = x.half() if self.spec.recipe.has_ring or self.spec.format.element == torch.float16 else x
        return x.where(kept.isfinite().all(-1, keepdim=True), torch.nan).contiguous()

    def _write_pages(self, keys: Tensor, values: Tensor) -> None:
        spec, count = self.spec, keys.shape[1]
        first_page, at = divmod(self.past, spec.tokens_per_block)
        touched = self.blocks[first_page : (self.past + count - 1) // spec.tokens_per_block + 1]
        stored = unpack(spec, self.pages[touched])
        for x, side, (codes, scales) in zip((keys, values), (self.key, self.value), stored, strict=True):
            new = spec.format.encode(x, side.scale, spec.recipe.searches_scales, side.transform)
            codes[:, at : at + count], scales[:, at : at + count] = new
        self.pages[touched] = pack(spec, *stored)

    def _read(self, begin: int, end: int, new_exact: Tensor) -> Iterator[_Keys]:
        """The exact copies, then positions [begin, end) from the pages, a few pages at a time."""
        spec = self.spec
        if spec.recipe.has_ring:
            held = self._range(0, self.past)
            held = held[(held < self.exact_first) | (held >= self.exact_from)]
            rows, index = ring_rows(spec, self.pages, self.ring, held)
            exact = torch.cat([rows[index], new_exact]).float().transpose(0, 1)
            positions = torch.cat([held, self._range(self.past, self.past + len(new_exact))])
            yield _Keys(exact[..., : self.key.padded_dim], exact[..., self.key.padded_dim :], positions, exact=True)
        size = spec.tokens_per_block
        for start in range(begin // size * size, end, _PAGES_AT_ONCE * size):
            stop = min(start + _PAGES_AT_ONCE * size, end)
            keys, values = unpack(spec, self.pages[self.blocks[start // size : -(-stop // size)]])
            positions = self._range(start, stop)
            yield _Keys(
                spec.format.decode(keys, self.key.scale)[:, : stop - start] + spec.means_at(positions),
                spec.format.decode(values, self.value.scale)[:, : stop - start],
                positions,
                exact=False,
            )

    def _visible(self, queries: Tensor, chosen: Tensor, read: _Keys) -> Tensor:
        """[queries, keys]: whether the query sees the key, and reads it from this copy."""
        distance = queries[:, None] - read.positions
        visible = (distance >= 0) | (not self.options.causal)
        if self.options.window:
            visible &= distance < self.options.window
        if chunk := self.options.chunk:
            visible &= queries[:, None] // chunk == read.positions // chunk
        if self.spec.index:
            is_chosen = visible.new_zeros(len(queries), 2 + int(queries[-1]))  # Column 0 takes each -1.
            visible &= is_chosen.scatter(1, chosen + 1, True)[:, (read.positions + 1).clamp(max=is_chosen.shape[1] - 1)]
        if self.spec.recipe.has_ring:
            recent = (distance < self.spec.exact_recent) & (read.positions >= self.exact_from)
            visible &= ((read.positions < self.exact_first) | recent) == read.exact
        return visible

    def _attend(self, q: Tensor, positions: Tensor, chosen: Tensor, new_exact: Tensor) -> Tensor:
        """q: [tokens, heads * query_dim] -> [tokens, heads * value dim], by a running softmax."""
        key, value, options = self.key, self.value, self.options
        # From here on: [group, kv_heads, tokens, ...]
        q = (
            q.float().unflatten(1, (self.spec.kv_heads, -1, self.spec.query_dim)).permute(2, 1, 0, 3)
            * options.softmax_scale
        )
        latent = pad(q[..., key.dim :], (0, value.padded_dim - value.dim))  # It meets the values.
        if self.spec.latent and value.transform:
            latent = latent @ value.transform.inverse.mT
        q = pad(q[..., : key.dim], (0, key.padded_dim - key.dim))
        offset = torch.zeros_like(q[..., :1])  # The key mean's share of every logit.
        if key.transform:
            offset = offset if key.transform.mean is None else q @ key.transform.mean[..., None]
            q = q @ key.transform.inverse.mT

        top, total = torch.full_like(offset, torch.finfo(torch.float32).min), torch.zeros_like(offset)
        sums = q.new_zeros(*q.shape[:-1], value.padded_dim)
        begin = max(0, int(positions[0]) + 1 - options.window) if options.window else 0
        end = int(positions[-1]) + 1 if options.causal else self.past + len(new_exact)
        for read in self._read(begin, end, new_exact):
            logits = q @ read.keys.mT + (latent @ read.values.mT if self.spec.latent else 0)
            if options.soft_cap:
                logits = options.soft_cap * torch.tanh((logits + offset) / options.soft_cap)
            logits = logits.masked_fill(~self._visible(positions, chosen, read), -torch.inf)
            new_top = torch.maximum(top, logits.amax(-1, keepdim=True))
            weights, rescale, top = (logits - new_top).exp(), (top - new_top).exp(), new_top
            total = total * rescale + weights.sum(-1, keepdim=True)
            sums = sums * rescale + weights @ read.values

        if value.transform:
            sums = sums @ value.transform.inverse
            sums = sums if value.transform.mean is None else sums + total * value.transform.mean[:, None]
        if options.sinks is not None:
            sinks = options.sinks.float().view(self.spec.kv_heads, -1).T[..., None, None]
            total = total + (sinks - (top if options.soft_cap else top + offset)).exp()
        return (sums / total)[..., : value.dim].permute(2, 1, 0, 3).flatten(1)
