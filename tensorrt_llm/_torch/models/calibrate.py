"""Calibrates a model on text that it samples itself."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm import trange

from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.modules.attention import AttentionShape
from tensorrt_llm.logger import logger
from tensorrt_llm.quantization.calibration import fit_transform, second_moment
from tensorrt_llm.quantization.recipes import Transform

_SEQUENCES = 32
_LENGTH = 64
_SEED = 0
# Where each family's attention module keeps its output projection.
_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "dense", "c_proj")


class _LayerSamples:
    """One layer's dense cache for the sampled sequences, and the second moment of its queries."""

    def __init__(self, shape: AttentionShape, length: int, like: Tensor) -> None:
        self.shape = shape
        self.keys = like.new_empty(_SEQUENCES, shape.kv_heads, length, shape.key_dim)
        self.values = like.new_empty(_SEQUENCES, shape.kv_heads, length, shape.value_dim)
        self.query_moment = torch.zeros(
            shape.kv_heads, shape.key_dim, shape.key_dim, dtype=torch.float64, device=like.device
        )
        self.count = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Takes the next token of every sequence."""
        shape, seen = self.shape, self.count + 1
        self.keys[:, :, self.count] = k.view(_SEQUENCES, shape.kv_heads, -1)
        self.values[:, :, self.count] = v.view(_SEQUENCES, shape.kv_heads, -1)
        queries = q.float().view(_SEQUENCES, shape.kv_heads, -1, shape.key_dim)
        if self.count:
            self.query_moment += second_moment(queries.transpose(0, 1).flatten(1, 2))
        self.count = seen

        visible = slice(max(0, seen - (shape.window or seen)), seen)
        logits = queries @ self.keys[:, :, visible].float().mT * shape.softmax_scale
        if shape.soft_cap:
            logits = shape.soft_cap * torch.tanh(logits / shape.soft_cap)
        logits = pad(logits, (0, 1), value=-torch.inf)
        if shape.sinks is not None:
            logits[..., -1] = shape.sinks.view(shape.kv_heads, -1)
        return (logits.softmax(-1)[..., :-1] @ self.values[:, :, visible].float()).flatten(1).to(q.dtype)

    def fit(self, value_reader: Tensor) -> tuple[Transform, Transform]:
        # A first token is unlike all others, and is read exactly anyway.
        keys, values = (x[:, :, 1:].transpose(0, 1).flatten(1, 2).cpu() for x in (self.keys, self.values))
        return fit_transform(keys, self.query_moment.cpu()), fit_transform(values, value_reader.cpu())


@torch.no_grad()
def calibrate(decoder: Decoder) -> list[tuple[Transform, Transform]]:
    """Each layer's transforms for keys and for values."""
    length, device = min(_LENGTH, decoder.max_seq_len), decoder.device
    like = torch.empty(0, dtype=decoder.dtype, device=device)
    layers = [_LayerSamples(shape, length, like) for shape in decoder.shapes]
    generator = torch.Generator().manual_seed(_SEED)
    # RoPE turns the statistics with position, so the sequences are spread over the whole context.
    offsets = torch.linspace(0, decoder.max_seq_len - length, _SEQUENCES).long().to(device)
    rows = torch.arange(_SEQUENCES, device=device)
    token_ids = torch.randint(decoder.vocab_size, (_SEQUENCES,), generator=generator)
    for step in trange(length, desc="Calibrating the KV cache", leave=False):
        positions = offsets + step if step else torch.zeros_like(offsets)
        logits = decoder.logits(token_ids.to(device), positions, rows, lambda i, q, k, v: layers[i].attend(q, k, v))
        if not logits.isfinite().all():
            raise ValueError(
                f"the model's logits are not finite in {decoder.dtype}; check its weights, or try dtype='float32'"
            )
        totals = logits[:, : decoder.vocab_size].softmax(-1).cumsum(-1).cpu()
        draws = torch.rand(_SEQUENCES, 1, generator=generator) * totals[:, -1:]
        token_ids = torch.searchsorted(totals, draws)[:, 0]
    return [layer.fit(_value_reader(decoder, index)) for index, layer in enumerate(layers)]


def _value_reader(decoder: Decoder, index: int) -> Tensor:
    """[kv_heads, dim, dim]: the second moment of the output projection's rows that read each head's values."""
    shape, module = decoder.shapes[index], decoder.attention_modules[index]
    for name in _OUTPUT_PROJECTIONS:
        weight = getattr(getattr(module, name, None), "weight", None)
        if weight is not None and weight.shape[1] == shape.heads * shape.value_dim:
            return second_moment(
                weight.unflatten(1, (shape.kv_heads, -1, shape.value_dim)).transpose(0, 1).flatten(1, 2)
            )
    logger.warning("Layer %d has no known output projection, so calibration weighs its value channels alike", index)
    return torch.eye(shape.value_dim).repeat(shape.kv_heads, 1, 1)
