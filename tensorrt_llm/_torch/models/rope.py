"""How long a model's sequences may be, and RoPE that is the same at every length."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.models.text_model import text_config

_DEFAULT_LENGTH = 2048


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    settings = getattr(text_config(config), "rope_parameters", None) or {}
    return [settings] if "rope_type" in settings else [x for x in settings.values() if isinstance(x, dict)]


def _trained_length(config: Any) -> int | None:
    trained = getattr(text_config(config), "max_position_embeddings", None)
    return int(trained) if trained and trained > 0 else None


def longest_max_seq_len(config: Any) -> int | None:
    """None if the model has no limit."""
    if (trained := _trained_length(config)) is None:
        return None
    # These types stretch a length that the config may still give as the unstretched one.
    stretched = [
        int(rope.get("original_max_position_embeddings", trained) * rope["factor"])
        for rope in _rope_settings(config)
        if rope["rope_type"] in ("dynamic", "linear", "yarn") and rope.get("factor")
    ]
    return max([trained, *stretched])


def resolve_max_seq_len(config: Any, wanted: int | None) -> int:
    """By default, the longest at which `longrope` and `dynamic` keep the frequencies of a short sequence."""
    if wanted is None:
        longrope = [rope for rope in _rope_settings(config) if rope["rope_type"] == "longrope"]
        originals = [int(rope["original_max_position_embeddings"]) for rope in longrope]
        return min([_trained_length(config) or _DEFAULT_LENGTH, *originals])
    if (limit := longest_max_seq_len(config)) and wanted > limit:
        raise ValueError(f"max_seq_len is {wanted:,} but the model has {limit:,} positions; lower max_seq_len")
    return wanted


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
        key = layer_type, x.dtype  # `rope` rounds to x's dtype.
        if key not in self._tables:
            # A sequence's last token is never read, so its position must not count in choosing the frequencies.
            everywhere = torch.arange(self.max_seq_len, device=x.device).clamp(max=self.max_seq_len - 2)[None]
            self._tables[key] = self.rope(x, everywhere, *([layer_type] if layer_type else []))
        return tuple(table[0, position_ids] for table in self._tables[key])


def frequencies_of(rope: Any, layer_type: str | None) -> tuple[Tensor, float]:
    """The float32 frequencies of a RoPE module, and the factor on its cosines and sines."""
    prefix = f"{layer_type}_" if layer_type else ""
    if isinstance(rope, FixedRope):
        rope, last = rope.rope, next(rope.buffers()).new_full((1, 1), rope.max_seq_len - 2)
        rope(last, last.long(), *([layer_type] if layer_type else []))  # It keeps the frequencies that it chooses.
    return getattr(rope, f"{prefix}inv_freq").float().clone(), float(getattr(rope, f"{prefix}attention_scaling"))


def depends_on_length(module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", ())
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any(kind == "longrope" or "dynamic" in kind for kind in kinds)
