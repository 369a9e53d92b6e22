"""Learns what a model asks of attention by running it once, so that no family needs a file of its own."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tensorrt_llm._torch.loading.architectures import refusal
from tensorrt_llm._torch.models.decoder import IMPLEMENTATION, Decoder, run_packed
from tensorrt_llm._torch.models.text_model import is_wrapper, text_config, text_model
from tensorrt_llm._torch.modules.mixers.attention import AttentionShape
from tensorrt_llm._torch.modules.mixers.indexers import indexer_of
from tensorrt_llm._torch.modules.mixers.interface import Mixers, running_with
from tensorrt_llm._torch.modules.mixers.latent import up_projections_of
from tensorrt_llm._torch.modules.mixers.recurrent import RecurrentLayer
from tensorrt_llm._torch.modules.parallel import SplitEmbedding

PROBE = "trtllm_probe"
# Tensors that reach the attention function without changing its result.
_HARMLESS = {"position_ids", "cache_position", "logits_to_keep"}


@dataclass(frozen=True)
class _Mask:
    """Stands in for a layer's mask. Some families state their window nowhere else."""

    window: int | None
    causal: bool


def _describe_mask(mask_function: Any, local_size: int | None = None, **_: object) -> _Mask:
    zero = torch.zeros((), dtype=torch.long)
    return _Mask(local_size, causal=not mask_function(zero, zero, zero, zero + 1))


_recorder: ContextVar["_Recorder"] = ContextVar("recorder")


def _forward_call(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _recorder.get()(module, *args, **kwargs), None


AttentionInterface.register(PROBE, _forward_call)
AttentionMaskInterface.register(PROBE, _describe_mask)


class _Recorder:
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.shapes: list[AttentionShape] = []
        self.obstacles: list[str] = []
        self.keys: list[Tensor] = []

    def __call__(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: object = None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: object,
    ) -> Tensor:
        up, indexer = up_projections_of(module), indexer_of(module)
        mask = attention_mask if isinstance(attention_mask, _Mask) else _Mask(None, causal=indexer is not None)
        if indexer is not None:
            del others["indices"]
            indexer.take_inputs()
        if hasattr(module, "kv_b_proj") and up is None:
            self.obstacles.append("its latent attention expands the latent in a way that we do not know")
        if (up or indexer) and (softcap or s_aux is not None or mask.window):
            self.obstacles.append("its latent or sparse attention has a window, a soft cap or sinks")
        if not mask.causal:
            self.obstacles.append("its attention mask is not a causal or sliding one")
        if unknown := [name for name, x in others.items() if isinstance(x, Tensor) and name not in _HARMLESS]:
            self.obstacles.append(f"its attention takes {', '.join(unknown)}")
        if not all(_same(x[0, :, 0], x[0, :, 2]) for x in (q, k, v)):
            self.obstacles.append("it ignores position_ids, or mixes tokens outside attention")
        heads, kv_heads, dim = q.shape[1], k.shape[1], q.shape[3]
        sinks = None if s_aux is None else s_aux.detach().float()
        scale = dim**-0.5 if scaling is None else float(scaling)
        shape = AttentionShape(
            *(heads, kv_heads, k.shape[3], v.shape[3], scale, mask.window, softcap, sinks),
            chunk=mask.window if _layer_type(module) == "chunked_attention" else None,
            source=next((layer for layer, keys in enumerate(self.keys) if keys is k), None),
            latent=up is not None,
            index=None if indexer is None else indexer.spec,
        )
        if shape.source is not None and self.shapes[shape.source].window != shape.window:
            self.obstacles.append("its layers share keys and values, but not their window")
        self.modules.append(module)
        self.shapes.append(shape)
        self.keys.append(k)
        out = shape.attend_to_self(v[0].transpose(0, 1))
        return (out if up is None else up.unfold_outputs(out)).view(1, q.shape[2], heads, -1)


def _layer_type(module: Any) -> str | None:
    types = getattr(getattr(module, "config", None), "layer_types", None)
    return types[module.layer_idx] if types and "chunked_attention" in types else None


def _same(a: Tensor, b: Tensor) -> bool:
    """Up to the rounding by which two rows of one matrix product may differ."""
    return not (a.float() - b.float()).norm() > 0.05 * a.float().norm()


def probe(model: Any, max_seq_len: int) -> Decoder:
    """Takes a model loaded with the PROBE attention, and switches it to ours."""
    recorder, unprompted = _Recorder(), _Recorder()
    embedding = model.get_input_embeddings()
    vocab_size = embedding.num_embeddings if isinstance(embedding, SplitEmbedding) else len(embedding.weight)
    # Here each token attends only to itself. The first and last are alike, so a model that can run on packed
    # sequences gives them the same q, k and v in every layer.
    token_ids = torch.tensor([vocab_size // 2, vocab_size // 3, vocab_size // 2], device=model.device)
    positions = torch.tensor([0, 1, 0], device=model.device)
    rows = torch.tensor([1], device=model.device)
    recurrent = [each for each in model.modules() if isinstance(each, RecurrentLayer)]
    mixers = Mixers(None, lambda layer, *inputs: recurrent[layer].mix_each_token_alone(*inputs))
    previous = _recorder.set(recorder)
    try:
        with torch.no_grad(), running_with(mixers):
            logits = run_packed(model, token_ids, positions, rows)
            if is_wrapper(model.config) and hasattr(text_model(model), "embed_positions"):
                _recorder.set(unprompted)  # Given no positions, it may count them from its padding token.
                model(input_ids=token_ids[None], use_cache=False)
    except (TypeError, AttributeError, ValueError) as error:
        raise refusal(model.config, f"it does not run through transformers' attention interface ({error})") from error
    finally:
        _recorder.reset(previous)

    if not recorder.modules and recurrent:
        recorder.obstacles.append("it has no attention layer")
    if not recorder.modules or len(set(recorder.modules)) != len(recorder.modules):
        recorder.obstacles.append("its layers do not each call transformers' attention interface once")
    if unprompted.keys and not _same(recorder.keys[0][0, :, :2], unprompted.keys[0][0, :, :2]):
        recorder.obstacles.append("it does not count its positions from 0")
    if logits.shape[:-1] != (1,):
        recorder.obstacles.append("it ignores logits_to_keep")
    if recorder.obstacles:
        raise refusal(model.config, recorder.obstacles[0])
    for index, module in enumerate(recorder.modules):
        setattr(module, "trtllm_layer", index)  # noqa: B010
    for module in recorder.modules:  # A rank's attention may have a config of its own.
        getattr(module, "config", text_config(model.config))._attn_implementation = IMPLEMENTATION
    text_config(model.config)._attn_implementation = IMPLEMENTATION
    return Decoder(model, recorder.modules, recorder.shapes, min(vocab_size, logits.shape[-1]), max_seq_len, recurrent)
