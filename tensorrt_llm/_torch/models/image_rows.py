"""A forward pass in which some rows are an image's features, and not a token's embedding."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels import ops
from tensorrt_llm._torch.models.blocks import LoweredModel, StepValues
from tensorrt_llm._torch.models.decoder import Decoder, Forward, run_packed
from tensorrt_llm._torch.models.text_model import text_model


class ImageRows(NamedTuple):
    rows: Tensor  # int64, among the step's tokens.
    # [rows, levels, hidden]. The first level replaces the embedding, and level i is added after layer i - 1.
    features: Tensor
    positions: Tensor | None  # int64 [3, the step's tokens], with mRoPE.


def forward_with_images(
    decoder: Decoder, forward: Forward, token_ids: Tensor, positions: Tensor, rows: Tensor, images: ImageRows
) -> Tensor:
    if not isinstance(forward, LoweredModel):
        return _through_transformers(decoder.model, token_ids, positions, rows, images)
    first, *deeper = images.features.float().unbind(1)
    residual = forward.embed(token_ids).index_copy(0, images.rows, first)
    step = forward.step_values(token_ids, positions, residual)
    if images.positions is not None:
        (rope,) = forward.ropes
        by_axis = torch.stack([ops.cos_sin(each, rope.frequencies, rope.scale) for each in images.positions])
        axes = _axes_of_pairs(decoder, len(rope.frequencies)).expand(1, *by_axis.shape[1:])
        step = StepValues([by_axis.gather(0, axes)[0]], step.per_layer_inputs)
    for block, features in zip(forward.blocks, deeper, strict=False):
        residual = forward.run([block], residual, step)[0].index_add(0, images.rows, features)
    return forward.logits(forward.run(forward.blocks[len(deeper) :], residual, step)[1], rows)


def _axes_of_pairs(decoder: Decoder, pairs: int) -> Tensor:
    """The axis whose position turns each pair of channels, as the family's own RoPE shows it."""
    one_each = torch.eye(3, dtype=torch.long, device=decoder.device)
    _, sines = text_model(decoder.model).rotary_emb(one_each.float(), one_each[:, None])
    axes: Tensor = sines[0, :, :pairs].abs().argmax(0)
    return axes


def _through_transformers(model: Any, token_ids: Tensor, positions: Tensor, rows: Tensor, images: ImageRows) -> Tensor:
    def put(change: Any, features: Tensor, _: object, __: object, out: Tensor) -> Any:
        return change(out, 1, images.rows, features[None])

    modules = [model.get_input_embeddings(), *text_model(model).layers]
    with ExitStack() as hooks:
        for level, features in enumerate(images.features.unbind(1)):
            change = torch.index_add if level else torch.index_copy
            hooks.enter_context(modules[level].register_forward_hook(partial(put, change, features)))
        return run_packed(model, token_ids, positions if images.positions is None else images.positions, rows)
