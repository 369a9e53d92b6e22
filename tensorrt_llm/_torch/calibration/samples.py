"""Runs a model over calibration text, the user's or its own, with attention on a dense cache."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm import tqdm

from tensorrt_llm._torch.models.decoder import Decoder
from tensorrt_llm._torch.modules.mixers.attention import AttentionShape
from tensorrt_llm._torch.modules.mixers.interface import Mixers
from tensorrt_llm.documents import cut_windows
from tensorrt_llm.logger import logger

SHORTEST_SAMPLE = 16
_SEED = 0
_CACHED_TOKENS = 16384  # Of sequences that are sampled together.
_CHUNK = 256
_PASSAGE = 64  # Tokens that are sampled in a row for `with_repeats`,
_PHRASE = 16  # and that are repeated in a row.

# (layer, the tokens before these in each sequence, q, k, v), each of the three [sequences, tokens, its heads * dim]
Observer = Callable[[int, int, Tensor, Tensor, Tensor], object]


class Attended(NamedTuple):
    """One layer's attention for the latest tokens of one sequence, in float32."""

    queries: Tensor  # [kv_heads, group, new tokens, dim]. In latent attention, the part that meets the values follows.
    keys: Tensor  # [kv_heads, tokens, dim]
    values: Tensor
    weights: Tensor  # [kv_heads, group, new tokens, tokens]
    positions: Tensor  # [tokens], on the CPU.


class Samples(NamedTuple):
    sequences: int
    length: int
    text: Sequence[Sequence[int]] | None = None  # Without it the model samples its own, from a fixed seed.
    start_token: int | None = None  # Begins every other sampled sequence. The rest begin with a random token.
    spread: bool = True  # Over the whole context, since the statistics change with position.


def start_token_of(config: Any) -> int | None:
    token = getattr(config, "bos_token_id", None)
    return token if isinstance(token, int) and 0 <= token < config.vocab_size else None


def first_tokens(samples: Samples, vocab_size: int) -> tuple[Tensor, torch.Generator]:
    """[sequences, 1] for a model to go on from, and the generator to sample with."""
    generator = torch.Generator().manual_seed(_SEED)
    token_ids = torch.randint(vocab_size, (samples.sequences, 1), generator=generator)
    if samples.start_token is not None:
        token_ids[::2] = samples.start_token
    return token_ids, generator


def cut_samples(documents: list[str], tokenizer: Any, count: int, length: int, source: Path) -> Samples:
    windows = [each for each in cut_windows(documents, tokenizer, count, length) if len(each) >= SHORTEST_SAMPLE]
    if not windows:
        raise ValueError(f"the dataset {source} has fewer than {SHORTEST_SAMPLE} tokens; give more text, or none")
    if (tokens := sum(map(len, windows))) < 0.9 * count * length:
        logger.warning(
            f"{source} gives only {tokens:,} of the {count * length:,} tokens asked for; calibrating on those"
        )
    return Samples(len(windows), length, windows)


class _DenseCache:
    def __init__(self, shape: AttentionShape, sequences: int, length: int, like: Tensor) -> None:
        self._shape, self.count = shape, 0
        self._keys = like.new_empty(sequences, shape.kv_heads, length, shape.key_dim)
        self._values = like.new_empty(sequences, shape.kv_heads, length, shape.value_dim)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Takes the next tokens of every sequence, as an observer does. Also gives the first one's `Attended`."""
        shape, (sequences, tokens, _) = self._shape, q.shape
        past, self.count = self.count, self.count + tokens
        for cache, new in ((self._keys, k), (self._values, v)):
            cache[:, :, past : self.count] = new.unflatten(2, (shape.kv_heads, -1)).transpose(1, 2)
        queries = q.float().unflatten(2, (shape.kv_heads, shape.heads // shape.kv_heads, -1)).permute(0, 2, 3, 1, 4)
        keys, values = (cache[:, :, : self.count].float() for cache in (self._keys, self._values))
        logits = (
            queries.flatten(2, 3) * shape.softmax_scale @ (torch.cat([keys, values], 3) if shape.latent else keys).mT
        )
        if shape.soft_cap:
            logits = shape.soft_cap * torch.tanh(logits / shape.soft_cap)
        positions = torch.arange(self.count, device=q.device)
        distance = positions[past:, None] - positions
        hidden = (distance < 0) | (distance >= (shape.window or self.count))
        if shape.chunk:
            hidden |= positions[past:, None] // shape.chunk != positions // shape.chunk
        logits = pad(logits.unflatten(2, (-1, tokens)).masked_fill(hidden, -torch.inf), (0, 1), value=-torch.inf)
        if shape.sinks is not None:
            logits[..., -1] = shape.sinks.view(shape.kv_heads, -1, 1)
        weights = logits.softmax(-1)[..., :-1]
        out = (weights.flatten(2, 3) @ values).view(*queries.shape[:-1], -1).permute(0, 3, 1, 2, 4)
        return out.reshape(sequences * tokens, -1).to(q.dtype), (queries[0], keys[0], values[0], weights[0])


def positions_at(offsets: Tensor, begin: int, end: int) -> Tensor:
    """[sequences, tokens] for those tokens of a `Batch`."""
    steps = torch.arange(begin, end)
    return steps + offsets[:, None] * (steps > 0)


class Batch:
    """Sequences that advance together. All but their first tokens are moved on by their `offsets`."""

    def __init__(
        self,
        decoder: Decoder,
        offsets: Tensor,
        length: int,
        observe: Observer = lambda *_: None,
        store: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] = lambda layer, k, v: (k, v),
        attended: Callable[[int, Attended], object] = lambda *_: None,
    ) -> None:
        """`store` gives what the cache is to hold for a layer's keys and values. `attended` sees one sequence."""
        like = torch.empty(0, dtype=decoder.dtype, device=decoder.device)
        self._decoder, self._offsets, self._length = decoder, offsets, length
        self._observe, self._store, self._attended = observe, store, attended
        self._caches = [_DenseCache(shape, len(offsets), length, like) for shape in decoder.shapes]
        self._states = [each.new_states(len(offsets)) for each in decoder.recurrent_layers]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, index: Tensor | None) -> Tensor:
        """An indexer would choose all tokens of so short a text."""
        q, k, v = (x.unflatten(0, (len(self._offsets), -1)) for x in (q, k, v))
        self._observe(layer, self._caches[layer].count, q, k, v)
        out, first = self._caches[layer].attend(q, *self._store(layer, k, v))
        self._attended(layer, Attended(*first, positions_at(self._offsets[:1], 0, self._caches[layer].count)[0]))
        return out

    def sample(self, next_ids: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
        """Goes on from these first tokens to the batch's length, and yields each step's [sequences, 1] once read."""
        for _ in range(self._length):
            totals = self.read(next_ids).softmax(-1).cumsum(-1).cpu()
            yield next_ids
            next_ids = torch.searchsorted(totals, torch.rand(len(totals), 1, generator=generator) * totals[:, -1:])
            next_ids = self._decoder.ranks.of_leader(next_ids)  # Another machine may round otherwise.

    def read(self, token_ids: Tensor, every_token: bool = False) -> Tensor:
        """[sequences, tokens] -> the logits after each sequence's last token, or after every token."""
        past = self._caches[0].count
        return self.read_at(token_ids, positions_at(self._offsets, past, past + token_ids.shape[1]), every_token)

    def read_at(self, token_ids: Tensor, positions: Tensor, every_token: bool = False) -> Tensor:
        """`read`, at positions [sequences, tokens] of the caller's choice."""
        decoder, (sequences, tokens) = self._decoder, token_ids.shape
        wanted = torch.arange(sequences * tokens).view(sequences, tokens)[:, 0 if every_token else -1 :]
        token_ids, positions, rows = (x.flatten().to(decoder.device) for x in (token_ids, positions, wanted))
        past, layers = self._caches[0].count, decoder.recurrent_layers
        mixers = Mixers(
            self._attend, lambda at, x, a, b: layers[at].mix_equal_sequences(x, a, b, self._states[at], past)
        )
        logits = decoder.logits(token_ids, positions, rows, mixers)
        if not logits.isfinite().all():
            raise ValueError(
                f"the model's logits are not finite in {decoder.dtype}; check its weights, or try dtype='float32'"
            )
        return logits[:, : decoder.vocab_size]


@torch.no_grad()
def run_samples(
    decoder: Decoder,
    samples: Samples,
    observe: Observer,
    title: str,
    attended: Callable[[int, Attended], object] = lambda *_: None,
) -> None:
    """`attended` needs samples that have their text."""
    length, offsets = _length_and_offsets(decoder, samples)
    quiet = decoder.ranks.rank > 0
    with tqdm(desc=title, total=samples.sequences * length, unit="token", leave=False, disable=quiet) as progress:
        if samples.text is not None:
            for offset, token_ids in zip(offsets.split(1), samples.text, strict=True):
                batch = Batch(decoder, offset, length, observe, attended=attended)
                for chunk in torch.tensor([token_ids[:length]]).split(_CHUNK, 1):
                    batch.read(chunk)
                    progress.update(chunk.numel())
            return
        for steps in _sampled_batches(decoder, samples, observe):
            for step in steps:
                progress.update(len(step))


@torch.no_grad()
def sample_text(decoder: Decoder, samples: Samples) -> tuple[Tensor, Tensor]:
    """The offsets [sequences], and the tokens [sequences, length] that the model samples at them."""
    batches = [torch.cat(list(steps), 1) for steps in _sampled_batches(decoder, samples)]
    return _length_and_offsets(decoder, samples)[1], torch.cat(batches)


def _sampled_batches(
    decoder: Decoder, samples: Samples, observe: Observer = lambda *_: None
) -> Iterator[Iterator[Tensor]]:
    """The steps of `Batch.sample`, for as many sequences at a time as a dense cache should hold."""
    length, offsets = _length_and_offsets(decoder, samples)
    first_ids, generator = first_tokens(samples, decoder.vocab_size)
    together = max(1, _CACHED_TOKENS // length)
    for some_offsets, some_ids in zip(offsets.split(together), first_ids.split(together), strict=True):
        yield Batch(decoder, some_offsets, length, observe).sample(some_ids, generator)


def with_repeats(decoder: Decoder, samples: Samples) -> Samples:
    """The samples with a text: passages that the model samples, and then their phrases again, in another order.

    The heads that recall from far back do so only where something recurs.
    """
    length = min(samples.length, decoder.max_seq_len)
    sequences, half = samples.sequences * samples.length // length, -(-length // 2)
    passage = min(_PASSAGE, half)
    passages = samples._replace(sequences=sequences * -(-half // passage), length=passage, spread=False)
    generator, text = torch.Generator().manual_seed(_SEED), []
    for token_ids in sample_text(decoder, passages)[1].view(sequences, -1)[:, :half]:
        phrases = token_ids.split(_PHRASE)
        order = torch.randperm(len(phrases), generator=generator).tolist()
        text.append(torch.cat([token_ids, *(phrases[index] for index in order)])[:length].tolist())
    return samples._replace(sequences=sequences, length=length, text=text)


def _length_and_offsets(decoder: Decoder, samples: Samples) -> tuple[int, Tensor]:
    length = min(samples.length, decoder.max_seq_len)
    return length, torch.linspace(0, (decoder.max_seq_len - length) * samples.spread, samples.sequences).long()
