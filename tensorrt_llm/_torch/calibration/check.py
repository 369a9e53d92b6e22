"""Measures whether a calibration that was made from other weights harms these."""

import torch
from torch import Tensor
from torch.nn.functional import kl_div, pad

from tensorrt_llm._torch.calibration.samples import Batch, Samples, positions_at, sample_text
from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm.quantization.recipes import EXACT_FIRST
from tensorrt_llm.quantization.spec import LayerSpec, SideSpec

_TEXT = Samples(16, 64)
_TOGETHER = 4  # Sequences, since the logits of all their tokens are held at once.
# A calibration harms if its KL divergence is more than so many times a fresh one's, and is not negligible.
_MOST_TIMES = 2
_NEGLIGIBLE_KL = 1e-3


@torch.no_grad()
def harm_of(decoder: Decoder, given: list[LayerSpec], fresh: list[LayerSpec]) -> str | None:
    """What `given` costs on text that the model samples, or None if it is about as good as `fresh`.

    All ranks run it together, each with the specs of its own heads.
    """
    offsets, token_ids = sample_text(decoder, _TEXT)
    losses = torch.zeros(2)
    for some_offsets, some_ids in zip(offsets.split(_TOGETHER), token_ids.split(_TOGETHER), strict=True):
        exact = _log_probabilities(decoder, some_offsets, some_ids, None)
        for index, specs in enumerate((given, fresh)):
            rounded = _log_probabilities(decoder, some_offsets, some_ids, specs)
            losses[index] += float(kl_div(rounded, exact, reduction="sum", log_target=True))
    with_given, with_fresh = (losses / token_ids.numel()).tolist()
    if with_given <= max(_MOST_TIMES * with_fresh, _NEGLIGIBLE_KL):
        return None
    return f"the KL divergence is {with_given:.2g} with it and {with_fresh:.2g} with a fresh calibration"


def _log_probabilities(decoder: Decoder, offsets: Tensor, token_ids: Tensor, specs: list[LayerSpec] | None) -> Tensor:
    """With `specs`, the latest tokens are read quantized too, so that a short text shows what a long one would."""

    def store(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if specs is None:
            return k, v
        spec = specs[decoder.cache_layer_of(layer)]
        return _stored(k, spec, spec.key, spec.means_at(positions)), _stored(v, spec, spec.value, 0.0)

    positions = positions_at(offsets, 0, token_ids.shape[1]).flatten().to(decoder.device)
    batch = Batch(decoder, offsets, token_ids.shape[1], store=store)
    return batch.read(token_ids, every_token=True).log_softmax(-1)


def _stored(x: Tensor, spec: LayerSpec, side: SideSpec, segment_means: Tensor | float) -> Tensor:
    """x: [sequences, tokens, kv_heads * dim], as the cache would give it back."""
    transform = side.transform
    assert transform is not None
    assert transform.mean is not None
    heads = pad(x.float().reshape(-1, spec.kv_heads, side.dim).transpose(0, 1), (0, side.padded_dim - side.dim))
    centred = (heads - transform.mean[:, None]) @ transform.basis - segment_means
    encoded = spec.format.encode(centred, side.scale, spec.recipe.searches_scales, transform)
    decoded = (spec.format.decode(encoded, side.scale) + segment_means) @ transform.inverse + transform.mean[:, None]
    rounded = decoded[..., : side.dim].transpose(0, 1).reshape(x.shape).to(x.dtype)
    return torch.cat([x[:, :EXACT_FIRST], rounded[:, EXACT_FIRST:]], 1)
