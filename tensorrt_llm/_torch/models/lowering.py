"""Builds a `LoweredModel` on the weights of a transformers model in which our modules are installed."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.kernels.reference.rows import Activation
from tensorrt_llm._torch.models import blocks
from tensorrt_llm._torch.models.decoder import Decoder, Forward
from tensorrt_llm._torch.models.families import FAMILIES, Family
from tensorrt_llm._torch.models.lowering_check import first_mismatch
from tensorrt_llm._torch.models.rope import frequencies_of
from tensorrt_llm._torch.modules.linear import Linear, whole_of
from tensorrt_llm.logger import logger

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
}


class _CannotLower(Exception):
    pass


def choose_forward(decoder: Decoder) -> Forward:
    """Lowered blocks if the family is described and they match transformers, and else transformers' own pass."""
    model_type = decoder.model.config.model_type
    if model_type not in FAMILIES or not type(decoder.model).__module__.startswith("transformers."):
        logger.info("The model runs through transformers' forward pass, since %s is not a lowered family", model_type)
        return decoder.forward
    try:
        lowered = _Lowering(decoder, FAMILIES[model_type]).model()
    except (_CannotLower, AttributeError) as error:  # The latter if transformers has renamed a module.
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
        self._decoder, self._family, self._config = decoder, family, decoder.model.config
        self._base = decoder.model.model
        self._epsilon = float(self._config.rms_norm_eps)
        kinds = getattr(self._base.rotary_emb, "rope", self._base.rotary_emb).rope_type
        self._rope_kinds: list[str | None] = list(kinds) if isinstance(kinds, dict) else [None]  # By type of layer.

    def model(self) -> blocks.LoweredModel:
        ropes = (frequencies_of(self._base.rotary_emb, kind) for kind in self._rope_kinds)
        return blocks.LoweredModel(
            embed=self._embedding(),
            ropes=tuple(blocks.Rope(*each) for each in ropes),
            blocks=tuple(self._block(index, layer) for index, layer in enumerate(self._base.layers)),
            final_norm=self._norm_weight(self._base.norm),
            lm_head=self._decoder.model.lm_head,
            dtype=self._decoder.dtype,
            epsilon=self._epsilon,
            residual_scale=self._multiplier("residual_multiplier"),
            logit_scale=1 / self._multiplier("logits_scaling"),
            logit_cap=float(getattr(self._config, "final_logit_softcapping", None) or 0),
        )

    def _multiplier(self, name: str) -> float:
        return float(getattr(self._config, name)) if self._family.has_multipliers else 1.0

    def _embedding(self) -> blocks.Layer:
        module, multiplier = self._base.embed_tokens, self._multiplier("embedding_multiplier")
        if not isinstance(module, nn.Embedding):  # It is split over ranks.
            return lambda token_ids: module(token_ids).float() * multiplier
        # Gemma's scale is rounded to the model's dtype, as it was in training.
        own = getattr(module, "embed_scale", torch.ones(()))
        table, scale = module.weight, multiplier * float(own.to(module.weight.dtype))
        return lambda token_ids: ops.embed(table, token_ids, scale)

    def _norm_weight(self, norm: Any) -> Tensor:
        weight: Tensor = norm.weight.float() + self._family.norm_offset
        return weight

    def _norm(self, owner: Any, name: str | None) -> Tensor | None:
        return None if name is None else self._norm_weight(getattr(owner, name))

    def _block(self, index: int, layer: Any) -> blocks.Block:
        bodies = self._mixer(index, layer), self._feed_forward(getattr(layer, self._family.feed_forward))
        return tuple(
            blocks.Branch(self._norm(layer, before), body, self._norm(layer, after))
            for body, (before, after) in zip(bodies, self._family.norms, strict=True)
        )

    def _mixer(self, index: int, layer: Any) -> blocks.Body:
        for child in layer.children():
            if child in self._decoder.recurrent_layers:
                return blocks.Recurrence(child)
        module = layer.self_attn
        number = self._decoder.attention_modules.index(module)
        kind = None if self._rope_kinds == [None] else self._config.layer_types[index]
        has_norms = hasattr(module, "q_norm")
        return blocks.SelfAttention(
            layer=number,
            shape=self._decoder.shapes[number],
            qkv=_fused(module, "qkv_proj", ("q_proj", "k_proj", "v_proj")),
            output=module.o_proj,
            rope=self._rope_kinds.index(kind) if getattr(module, "use_rope", True) else None,
            q_norm=self._norm(module, "q_norm" if has_norms else None),
            k_norm=self._norm(module, "k_norm" if has_norms else None),
            epsilon=self._epsilon,
            gated=self._family.gated_attention,
        )

    def _feed_forward(self, module: Any) -> blocks.Body:
        if not hasattr(module, "experts"):
            return self._mlp(module)
        shared = getattr(module, "shared_experts", None) or getattr(module, "shared_expert", None)
        return blocks.Mixture(
            router=self._router(module.gate if hasattr(module, "gate") else module.router),
            experts=module.experts,
            activation=self._activation(module.experts.family),
            shared=None if shared is None else self._mlp(shared),
            shared_gate=getattr(module, "shared_expert_gate", None),
        )

    def _mlp(self, module: Any) -> blocks.GatedMlp:
        gate_up = _fused(module, "gate_up_proj", ("gate_proj", "up_proj"))
        return blocks.GatedMlp(gate_up, self._activation(module), module.down_proj)

    def _activation(self, module: Any) -> blocks.GatedActivation:
        if self._family.activation_key is None:
            return blocks.GatedActivation(Activation.CLAMPED_SWIGLU.value, float(module.alpha), float(module.limit))
        if (name := getattr(self._config, self._family.activation_key)) not in _ACTIVATIONS:
            raise _CannotLower(f"the op table has no activation {name}")
        return blocks.GatedActivation(_ACTIVATIONS[name].value)

    def _router(self, module: Any) -> blocks.Router:
        sigmoid = self._family.sigmoid_router
        return blocks.Router(
            weight=module.weight.float() if sigmoid else module.weight,
            bias=getattr(module, "bias", None),
            top_k=module.top_k,
            sigmoid=sigmoid,
            ranking_bias=module.e_score_correction_bias.float() if sigmoid else None,
            groups=module.num_group if sigmoid else 1,
            top_groups=module.topk_group if sigmoid else 1,
            normalize=bool(getattr(module, "norm_topk_prob", True)),
            scale=float(module.routed_scaling_factor) if sigmoid else 1.0,
        )


def _fused(module: Any, name: str, part_names: tuple[str, ...]) -> blocks.Layer:
    """One layer for projections of the same input. Parts with different weight formats stay separate GEMMs."""
    whole: Linear | None = getattr(module, name, None) or whole_of(getattr(module, part_names[0]))
    if whole is not None:
        return whole
    parts = [getattr(module, each) for each in part_names]
    return lambda x: torch.cat([part(x) for part in parts], 1)
