"""Sparse attention's indexer: it keeps a small key for each few tokens, and chooses what each query is to read."""

import torch
from torch import Tensor

from tensorrt_llm.quantization.formats import Encoded
from tensorrt_llm.quantization.spec import LayerSpec


def choose_tokens(x: Tensor, spec: LayerSpec, pages: Tensor, sequences: Tensor, blocks: Tensor) -> Tensor:
    """Stores the new keys, and returns the positions that each token reads, as int32 [tokens, width] with -1 for none.

    x: float32 [tokens, heads * dim + dim + heads], with the queries, the key and the heads' weights.
    pages: uint8 [pages, the indexer's bytes]. sequences, blocks: those of `BatchTables`.

    Each `ratio` tokens make an entry, whose key is the last one's. Its score is the weighted sum of relu(query · key)
    over the heads. A token reads the tokens of the `budget` best entries so far, and those that no entry has yet.
    """
    index, cache_format = spec.index, spec.index_format
    assert index is not None
    rows, split = pages.unflatten(1, (-1, spec.index_row_bytes)), cache_format.code_bytes(index.dim)
    chosen = torch.full((len(x), index.width), -1, dtype=torch.int32, device=x.device)
    queries, keys, weights = x.split([index.heads * index.dim, index.dim, index.heads], 1)
    for (start, new, past, *_), table in zip(sequences.tolist(), blocks.long(), strict=True):
        entries = torch.arange((past + new) // index.ratio if new else 0, device=x.device)
        page, row = table[entries // rows.shape[1]], entries % rows.shape[1]
        fresh = slice(past // index.ratio, None)
        new_keys = keys[start - past + (entries[fresh] + 1) * index.ratio - 1]
        rows[page[fresh], row[fresh]] = torch.cat(list(cache_format.encode(new_keys, 1.0, False, None)), 1)
        stored = cache_format.decode(Encoded(rows[page, row, :split], rows[page, row, split:]), 1.0)
        for token, position in enumerate(range(past, past + new), start):
            count = (position + 1) // index.ratio
            scores = weights[token] @ (queries[token].view(index.heads, -1) @ stored[:count].T).relu()
            best = scores.sort(descending=True, stable=True).indices[: index.budget].sort().values
            members = (best[:, None] * index.ratio + torch.arange(index.ratio, device=x.device)).flatten()
            positions = torch.cat([members, torch.arange(count * index.ratio, position + 1, device=x.device)])
            chosen[token, : len(positions)] = positions
    return chosen
