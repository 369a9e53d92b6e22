"""Builds a `LoweredModel` on the weights of a transformers model in which our modules are installed."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.models import blocks
from tensorrt_llm._torch.models.attention_blocks import lower_attention
from tensorrt_llm._torch.models.decoder import Decoder, Forward
from tensorrt_llm._torch.models.families import FAMILIES, CannotLower, Family
from tensorrt_llm._torch.models.feed_forward_blocks import FeedForwards, PerLayerGate
from tensorrt_llm._torch.models.lowering_check import first_mismatch
from tensorrt_llm._torch.models.rope import frequencies_of
from tensorrt_llm._torch.models.text_model import text_model
from tensorrt_llm._torch.modules.embedding import PackedEmbedding, scale_of
from tensorrt_llm._torch.modules.linear import Layer
from tensorrt_llm._torch.modules.mixers.recurrent import RecurrentLayer
from tensorrt_llm.logger import logger


def choose_forward(decoder: Decoder) -> Forward:
    """Lowered blocks if the family is described and they match transformers, and else transformers' own pass."""
    model_type = decoder.config.model_type
    if model_type not in FAMILIES or not type(decoder.model).__module__.startswith("transformers."):
        logger.info("The model runs through transformers' forward pass, since %s is not a lowered family", model_type)
        return decoder.forward
    try:
        lowered = _Lowering(decoder, FAMILIES[model_type]).model()
    except (CannotLower, AttributeError) as error:  # The latter if transformers has renamed a module.
        problem: str | None = str(error)
    else:
        problem = first_mismatch(lowered, decoder)
    if decoder.ranks.least(problem is None):
        logger.info("The model runs as lowered %s blocks", model_type)
        return lowered
    logger.warning(
        "The model runs through transformers' slower forward pass, since it cannot be lowered: %s",
        problem or "another rank's blocks differ from transformers'",
    )
    return decoder.forward


class _Lowering:
    def __init__(self, decoder: Decoder, family: Family) -> None:
        self._decoder, self._family, self._config = decoder, family, decoder.config
        self._base = text_model(decoder.model)
        self._epsilon = float(getattr(self._config, family.epsilon_key))
        self._feed_forwards = FeedForwards(family, self._config, self._epsilon)
        self._rope_kinds: list[str | None] = []  # By type of layer.
        if family.has_rope and (rotary := self._base.rotary_emb) is not None:
            kinds = getattr(rotary, "rope", rotary).rope_type
            self._rope_kinds = list(kinds) if isinstance(kinds, dict) else [None]

    def model(self) -> blocks.LoweredModel:
        ropes = (frequencies_of(self._base.rotary_emb, kind) for kind in self._rope_kinds)
        return blocks.LoweredModel(
            embed=_embedding(getattr(self._base, self._family.embedding), self._multiplier("embedding_multiplier")),
            per_layer_inputs=self._per_layer_inputs() if hasattr(self._base, "embed_tokens_per_layer") else None,
            ropes=tuple(blocks.Rope(*each) for each in ropes),
            blocks=tuple(self._block(index, layer) for index, layer in enumerate(self._base.layers)),
            final_norm=self._family.norm_weight(getattr(self._base, self._family.final_norm)),
            lm_head=self._decoder.model.get_output_embeddings(),
            dtype=self._decoder.dtype,
            epsilon=self._epsilon,
            residual_scale=self._multiplier("residual_multiplier"),
            logit_scale=1 / self._multiplier("logits_scaling"),
            logit_cap=float(getattr(self._config, "final_logit_softcapping", None) or 0),
        )

    def _multiplier(self, name: str) -> float:
        return float(getattr(self._config, name)) if self._family.has_multipliers else 1.0

    def _per_layer_inputs(self) -> blocks.PerLayerInputs:
        base, weight = self._base, self._family.norm_weight(self._base.per_layer_projection_norm)
        epsilon = self._epsilon / base.per_layer_model_projection_scale**2  # In place of that scale before the norm.
        norm = blocks.Norm(weight.repeat(len(base.layers)), len(weight), epsilon)
        embed, scale = _embedding(base.embed_tokens_per_layer, 1.0), base.per_layer_input_scale
        return blocks.PerLayerInputs(embed, base.per_layer_model_projection, norm, scale, self._decoder.dtype)

    def _norm(self, layer: Any, name: str | None) -> Tensor | None:
        return None if name is None else self._family.norm_weight(getattr(layer, name))

    def _block(self, index: int, layer: Any) -> blocks.Block:
        mixer, (*_, last_norms) = self._mixer(index, layer), self._family.norms
        parts = [(mixer, self._family.norms[0])] if mixer else []
        if getattr(layer, "enable_moe_block", False):
            parts.append((self._feed_forwards.beside_experts(layer), (None, last_norms[1])))
        elif len(parts) < len(self._family.norms):
            parts.append((self._feed_forwards.of(layer), last_norms))
        if hasattr(layer, "per_layer_input_gate"):
            first, activation = index * layer.hidden_size_per_layer_input, self._feed_forwards.activation().kind
            gate = PerLayerGate(layer.per_layer_input_gate, activation, first, layer.per_layer_projection)
            parts.append((gate, (None, "post_per_layer_input_norm")))
        *branches, last = (
            blocks.Branch(self._norm(layer, before), body, self._norm(layer, after)) for body, (before, after) in parts
        )
        return *branches, replace(last, scale=float(getattr(layer, "layer_scalar", 1)))

    def _mixer(self, index: int, layer: Any) -> blocks.Body | None:
        for child in layer.children():
            if isinstance(child, RecurrentLayer):
                return blocks.Recurrence(child.run)
            if child in self._decoder.attention_modules:
                rope = None
                if self._rope_kinds and getattr(child, "use_rope", True):
                    rope = 0 if self._rope_kinds == [None] else self._rope_kinds.index(self._config.layer_types[index])
                return lower_attention(child, self._decoder, self._family, rope, self._epsilon)
        return None


def _embedding(module: Any, multiplier: float) -> Layer:
    if not isinstance(module, nn.Embedding | PackedEmbedding):  # It is split over ranks.
        return lambda token_ids: module(token_ids).float() * multiplier
    table, scale = module.weight, multiplier * scale_of(module)
    if isinstance(module, PackedEmbedding):
        return lambda token_ids: module.rows(token_ids, scale)
    return lambda token_ids: ops.embed(table, token_ids, scale)
