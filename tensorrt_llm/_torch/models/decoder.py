"""A transformers model run on packed tokens, with our mixers in it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tensorrt_llm._torch.distributed.ranks import ALONE, Ranks
from tensorrt_llm._torch.models.matrices import dense_matrix, is_linear
from tensorrt_llm._torch.models.text_model import text_config
from tensorrt_llm._torch.modules.mixers.attention import AttentionShape
from tensorrt_llm._torch.modules.mixers.indexers import indexer_of
from tensorrt_llm._torch.modules.mixers.interface import Mixers, attend, running_with
from tensorrt_llm._torch.modules.mixers.latent import OUR_IMPLEMENTATIONS, up_projections_of
from tensorrt_llm._torch.modules.mixers.recurrent import RecurrentLayer
from tensorrt_llm._torch.modules.parallel import Cut
from tensorrt_llm.quantization.checkpoint.kv_scales import KvScale, KvScales

IMPLEMENTATION = OUR_IMPLEMENTATIONS
# Where each family's attention module keeps its output projection.
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "dense", "c_proj")

# The token ids and positions [tokens] of any sequences end to end, and the rows whose logits are wanted, give
# float32 [rows, vocab]. It runs within `running_with`.
Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


class HeadShare(NamedTuple):
    """A rank's KV heads in one layer. With more ranks than heads, neighbouring ranks hold the same one."""

    total: int
    own: range

    def of(self, x: Tensor) -> Tensor:
        """[total, ...] -> [own, ...]"""
        return x[self.own.start : self.own.stop]


@dataclass(frozen=True)
class Decoder:
    """A `layer` here is a number among the attention layers."""

    model: Any
    attention_modules: list[nn.Module]
    shapes: list[AttentionShape]
    vocab_size: int
    max_seq_len: int
    recurrent_layers: list[RecurrentLayer] = field(default_factory=list)
    fingerprint: str = ""  # The identity of its weights.
    sampled_fingerprint: str = ""  # Only to know the calibration files that name the weights by it.
    kv_scales: KvScales = field(default_factory=dict)  # The checkpoint's.
    ranks: Ranks = ALONE  # Among several, the model and the shapes are this rank's part.
    shares: list[HeadShare] = field(default_factory=list)  # For each layer, among several ranks.
    cuts: dict[str, Cut] = field(default_factory=dict)  # Likewise, this rank's part of each linear layer.

    @property
    def cached_layers(self) -> list[int]:
        """Those with keys and values of their own. The cache has a layer for each."""
        return [layer for layer, shape in enumerate(self.shapes) if shape.source is None]

    def cache_layer_of(self, layer: int) -> int:
        source = self.shapes[layer].source
        return self.cached_layers.index(layer if source is None else source)

    def readers(self, layer: int) -> list[int]:
        """It, and those that read its keys and values."""
        return [other for other, shape in enumerate(self.shapes) if layer in (other, shape.source)]

    def kv_scale(self, layer: int, side: str) -> KvScale | None:
        """A checkpoint numbers all its layers, and gives a latent its keys' scale."""
        number = getattr(self.attention_modules[layer], "layer_idx", None)
        return self.kv_scales.get((layer if number is None else number, "k" if self.shapes[layer].latent else side))

    def share(self, layer: int) -> HeadShare:
        heads = self.shapes[layer].kv_heads
        return self.shares[layer] if self.shares else HeadShare(heads, range(heads))

    def copies_of_heads(self, layer: int, x: Tensor) -> Tensor:
        """Every rank's [own KV heads, ...] -> [all KV heads, the ranks that hold each, ...]."""
        return self.ranks.gather(x).view(self.share(layer).total, -1, *x.shape[1:])

    @property
    def config(self) -> Any:
        """The text model's."""
        return text_config(self.model.config)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.dtype
        return dtype

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device

    def settings(self) -> dict[str, Any]:
        """The whole config, since RoPE, windows and scales all shape a calibration."""
        settings: dict[str, Any] = self.model.config.to_dict()
        return {name: x for name, x in settings.items() if name not in ("_name_or_path", "transformers_version")}

    def output_matrix(self, layer: int) -> Tensor | None:
        """[outputs, heads * a head's outputs] of the projection after the layer's attention, if it has a known one."""
        shape, module = self.shapes[layer], self.attention_modules[layer]
        matrix, up = self._matrix(output_projection(module)), up_projections_of(module)
        width = shape.heads * (up.values.shape[1] if up else shape.value_dim)
        return matrix if matrix is not None and matrix.shape[1] == width else None

    def _matrix(self, linear: Any) -> Tensor | None:
        known = is_linear(linear) or hasattr(linear, "in_features")
        return dense_matrix(linear, self.dtype, self.device) if known else None

    def logits(self, token_ids: Tensor, positions: Tensor, rows: Tensor, mixers: Mixers) -> Tensor:
        with running_with(mixers):
            return self.forward(token_ids, positions, rows)

    def forward(self, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        """transformers' own `Forward`."""
        return run_packed(self.model, token_ids, positions, rows)


def output_projection(module: nn.Module) -> Any:
    return next((x for name in OUTPUT_PROJECTIONS if isinstance(x := getattr(module, name, None), nn.Module)), None)


def run_packed(model: Any, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """positions: [tokens], or [axes, tokens]."""
    inputs = {"input_ids": token_ids[None], "position_ids": positions.unsqueeze(-2)}
    logits: Tensor = model(**inputs, use_cache=False, logits_to_keep=rows, return_dict=True).logits[0].float()
    return logits


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
    """q, k, v: [1, heads, tokens, dim]. The other arguments never change, and `probe` has read them."""
    (heads, tokens), value_dim = q.shape[1:3], v.shape[3]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if torch.compiler.is_compiling():  # Whether `reshape` copies depends on the tokens, so one graph would not do.
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    q, k, v = (x.reshape(tokens, -1) for x in (q, k, v))
    up, indexer = up_projections_of(module), indexer_of(module)
    index = None if indexer is None else indexer.take_inputs()
    out = attend(q if up is None else up.fold_queries(q), k, v, index, module.trtllm_layer, heads * value_dim)
    return (out if up is None else up.unfold_outputs(out)).view(1, tokens, heads, -1), None


# With no mask function under this name, transformers builds no masks.
AttentionInterface.register(IMPLEMENTATION, _attention)
