"""Drafts the greedy tokens of a smaller model, which has a cache of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorrt_llm._torch.loading.assembly import assemble
from tensorrt_llm._torch.loading.model import Model, load_weights, prepare
from tensorrt_llm._torch.pyexecutor.plan import StepPlan
from tensorrt_llm._torch.pyexecutor.sequence import Sequence
from tensorrt_llm.config.kv_cache import KvCacheConfig
from tensorrt_llm.config.llm_args import LlmArgs
from tensorrt_llm.config.speculative import DraftTargetDecodingConfig
from tensorrt_llm.errors import UnsupportedError
from tensorrt_llm.logger import logger

_MOST_SEQUENCES = 16
_MEMORY_FRACTION = 0.1
_CHUNK = 256  # Of a prompt, in one step.
_PRIOR, _LEARNING, _FORGETTING = 0.8, 0.05, 0.001


@dataclass
class _Follower:
    row: int
    drafted_from: int = 0  # The sequence's length then.
    drafts: list[int] = field(default_factory=list)  # All but the last are in the cache, as uncommitted steps.
    chance: float = _PRIOR


class ModelDrafter:
    def __init__(self, config: DraftTargetDecodingConfig, args: LlmArgs, target: Model) -> None:
        logger.info("Loading the draft model")
        shared = {name: getattr(args, name) for name in ("trust_remote_code", "attn_backend", "device", "dtype")}
        cache = {name: getattr(args.kv_cache_config, name) for name in ("dtype", "recipe", "tokens_per_block")}
        own = LlmArgs(
            model=config.speculative_model,
            load_format=config.load_format or "auto",
            skip_tokenizer_init=target.tokenizer is None,
            max_batch_size=_MOST_SEQUENCES,
            max_num_tokens=_MOST_SEQUENCES * _CHUNK,
            kv_cache_config=KvCacheConfig(**cache, free_gpu_memory_fraction=_MEMORY_FRACTION, enable_block_reuse=False),
            speculative_config=config,  # For the spare rows of its ring.
            **shared,
        )
        model = load_weights(prepare(own))
        _check(model, target)
        _, self._pool, self._runner = assemble(own, model)
        self._max_seq_len = model.decoder.max_seq_len
        self._own_vocab, self._target_vocab = model.decoder.vocab_size, target.decoder.vocab_size
        self._plan = StepPlan(self._pool.geometry.exact_first, self._pool.geometry.exact_recent)
        self._followers: dict[Sequence, _Follower] = {}
        self._free_rows = list(range(_MOST_SEQUENCES))

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        if (follower := self._followers.get(sequence)) is None:
            if not (self._free_rows and self._pool.allocate(sequence.id, sequence.length)):
                return []
            follower = self._followers[sequence] = _Follower(self._free_rows.pop())
        self._settle(sequence, follower)
        follower.chance += _FORGETTING * (_PRIOR - follower.chance)
        return [follower.chance] * min(most, self._max_seq_len - sequence.length)

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """A sequence gets none until the draft model has caught up with it."""
        pool, unread = self._pool, {}
        for sequence, length in lengths.items():
            if pool.allocate(sequence.id, sequence.length + length):
                start = pool.allocation(sequence.id).committed
                unread[sequence] = list(sequence.token_ids[start : start + _CHUNK])
        going = []
        for sequence, token_id in self._step(unread).items():
            pool.commit(sequence.id, len(unread[sequence]))
            if pool.allocation(sequence.id).committed == sequence.length:
                self._followers[sequence].drafted_from, self._followers[sequence].drafts = sequence.length, [token_id]
                going.append(sequence)
        drafts = {each: self._followers[each].drafts for each in going}
        while going := [each for each in going if len(drafts[each]) < lengths[each]]:
            stepped = self._step({each: drafts[each][-1:] for each in going})
            for sequence, token_id in stepped.items():
                drafts[sequence].append(token_id)
            going = list(stepped)
        return drafts

    def remove(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self._pool.cancel_steps(sequence.id)
            self._pool.release(sequence.id)
            self._free_rows.append(follower.row)

    def close(self) -> None:
        self._runner.release_capture()

    def _settle(self, sequence: Sequence, follower: _Follower) -> None:
        """Keeps the drafts that have come true. The sequence's last token is always read again, for its logits."""
        actual = sequence.token_ids[follower.drafted_from : follower.drafted_from + len(follower.drafts)]
        for place, (draft, token_id) in enumerate(zip(follower.drafts, actual, strict=False)):
            follower.chance += _LEARNING * ((draft == token_id) - follower.chance)
            if draft != token_id:
                break
            if place + 1 < min(len(follower.drafts), sequence.length - follower.drafted_from):
                self._pool.commit(sequence.id, 1)
        self._pool.cancel_steps(sequence.id)
        follower.drafts = []

    def _step(self, tokens: Mapping[Sequence, list[int]]) -> dict[Sequence, int]:
        """The next token of each that has found room."""
        plan, stepped = self._plan, [each for each, ids in tokens.items() if self._pool.reserve(each.id, len(ids))]
        plan.clear()
        for sequence in stepped:
            place = self._pool.allocation(sequence.id), self._followers[sequence].row
            token_ids = [each if each < self._own_vocab else 0 for each in tokens[sequence]]
            plan.add_decode(*place, token_ids[0]) if len(token_ids) == 1 else plan.add(*place, token_ids, 1)
        if not stepped:
            return {}
        return dict(zip(stepped, self._runner.run(plan)[:, : self._target_vocab].argmax(1).tolist(), strict=True))


def _check(draft: Model, target: Model) -> None:
    if draft.decoder.recurrent_layers:
        raise UnsupportedError("a draft model cannot have recurrent layers; choose another, or NGramDecodingConfig")
    if target.tokenizer is not None:
        ours, theirs = draft.tokenizer.get_vocab(), target.tokenizer.get_vocab()
        if sum(theirs.get(token) == at for token, at in ours.items()) < 0.95 * min(len(ours), len(theirs)):
            raise ValueError("the draft model has another vocabulary than the model; choose one of the same family")
