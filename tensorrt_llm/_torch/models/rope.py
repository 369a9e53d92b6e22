"""How long a model's sequences may be, and RoPE that is the same at every length."""

from typing import Any

import torch
from torch import Tensor, nn

_DEFAULT_LENGTH = 2048


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    settings = getattr(config, "rope_parameters", None) or {}
    return [settings] if "rope_type" in settings else [x for x in settings.values() if isinstance(x, dict)]


def resolve_max_seq_len(config: Any, wanted: int | None) -> int:
    trained = getattr(config, "max_position_embeddings", None)
    if not trained or trained < 0:
        return wanted or _DEFAULT_LENGTH
    limit = trained
    for rope in _rope_settings(config):
        # These types stretch a length that the config may still give as the unstretched one.
        if rope["rope_type"] in ("dynamic", "linear", "yarn") and rope.get("factor"):
            limit = max(limit, int(rope.get("original_max_position_embeddings", trained) * rope["factor"]))
    if wanted is not None and wanted > limit:
        raise ValueError(f"max_seq_len is {wanted:,} but the model has {limit:,} positions; lower max_seq_len")
    return wanted or int(trained)


class FixedRope(nn.Module):
    """A table of what `rope` gives for one sequence of max_seq_len tokens.

    `longrope` and `dynamic` choose their frequencies by the largest position in the batch, so one request
    would change its neighbours, and its own cached keys would go stale.
    """

    def __init__(self, rope: nn.Module, max_seq_len: int) -> None:
        super().__init__()
        self.rope = rope
        self.max_seq_len = max_seq_len
        self._tables: dict[tuple[str | None, torch.dtype], tuple[Tensor, ...]] = {}

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, ...]:
        key = layer_type, x.dtype  # `rope` rounds to x's dtype, and the fused layers ask in float32.
        if key not in self._tables:
            everywhere = torch.arange(self.max_seq_len, device=x.device)[None]
            self._tables[key] = self.rope(x, everywhere, *([layer_type] if layer_type else []))
        return tuple(table[0, position_ids] for table in self._tables[key])


def depends_on_length(module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", ())
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any(kind == "longrope" or "dynamic" in kind for kind in kinds)
