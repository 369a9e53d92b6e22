"""Retrieval of facts from far back, where the exactly read tokens cannot help."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor
from tqdm import tqdm

from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.evaluate.caches import Caches, ModelOrLlm, bytes_per_token, name_of
from tensorrt_llm.evaluate.haystack import MAX_QUESTIONS, Haystack, Question, make_haystack
from tensorrt_llm.evaluate.report import Report
from tensorrt_llm.evaluate.statistics import bootstrap_mean, divergence, paired_change, paired_test, percentage
from tensorrt_llm.llmapi.llm import LLM

_DEFAULT_LENGTHS = (1024, 2048, 4096, 7168)


class _Answer(NamedTuple):
    logprobs: Tensor  # [answer tokens, vocab], each after the right tokens before it.
    right: bool  # Whether greedy decoding gives the whole answer.


@dataclass(frozen=True, config={"extra": "forbid"})
class Needle:
    lengths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None = None  # Else those that fit, to 7,168.
    haystacks: PositiveInt = 5  # Of each length.
    questions: Annotated[int, Field(ge=1, le=MAX_QUESTIONS)] = 10  # About each haystack, one at each depth.
    random_seed: int = 0
    kind: Literal["code", "multivalue", "chain", "copy"] = "code"

    def evaluate(self, llm: LLM) -> float:
        """The percentage of facts recalled."""
        caches = Caches(llm, None, {})
        return percentage([each.right for each in _ask_all(llm, self._haystacks(caches))]).value

    def compare(self, model: ModelOrLlm, caches: Sequence[str] | None = None, **llm_options: Any) -> Report:
        """The first cache is the reference. By default that is a 16-bit one, beside the chosen one or FP8 and NVFP4."""
        loaded = Caches(model, caches, llm_options, precise=True)
        haystacks, lengths = self._haystacks(loaded), self._lengths(loaded)
        default = [loaded.sixteen_bit, *(["fp8/plain", "fp8", "nvfp4"] if loaded.config.dtype == "auto" else ["auto"])]
        rows: dict[str, dict[str, Any]] = {}
        reference: list[_Answer] = []
        for name in caches or default:
            with loaded.open(name) as llm:
                if name_of(llm) in rows:
                    continue
                if reference:  # Only the reference's logprobs are kept, since they are a vocabulary for each token.
                    right, comparison = _against(reference, _ask_all(llm, haystacks))
                else:
                    reference = list(_ask_all(llm, haystacks))
                    right, comparison = [each.right for each in reference], {}
                grid = 100 * torch.tensor(right).double().view(len(lengths), self.haystacks, -1).mean(1)
                row = {"bytes_per_token": bytes_per_token(llm), "recall": percentage(right), "grid": grid.tolist()}
                rows[name_of(llm)] = row | comparison
        depths = [(index + 0.5) / self.questions for index in range(self.questions)]
        settings = {"lengths": lengths, "depths": depths, "haystacks": self.haystacks, "random_seed": self.random_seed}
        return loaded.report("needle", settings | {"kind": self.kind}, rows)

    def _lengths(self, caches: Caches) -> list[int]:
        limit = caches.max_seq_len
        if self.lengths and max(self.lengths) > limit:
            raise ValueError(f"a length is {max(self.lengths):,} but max_seq_len is {limit:,}; ask for shorter ones")
        return list(self.lengths or [each for each in _DEFAULT_LENGTHS if each <= limit] or [limit])

    def _haystacks(self, caches: Caches) -> list[Haystack]:
        return [
            make_haystack(
                caches.tokenizer, length, self.questions, Random(f"{self.random_seed} {length} {index}"), self.kind
            )
            for length in self._lengths(caches)
            for index in range(self.haystacks)
        ]


def _against(reference: list[_Answer], answers: Iterator[_Answer]) -> tuple[list[bool], dict[str, Any]]:
    """Which answers are right, and the paired figures."""
    right, losses = [], []
    for theirs, ours in zip(reference, answers, strict=True):
        right.append(ours.right)
        losses.append(divergence(theirs.logprobs, ours.logprobs).sum(0, keepdim=True))
    before = [each.right for each in reference]
    estimates = {"recall_change": paired_change(before, right), "kl": bootstrap_mean(losses)}
    return right, paired_test(before, right) | estimates


def _ask_all(llm: LLM, haystacks: list[Haystack]) -> Iterator[_Answer]:
    for haystack in tqdm(haystacks, name_of(llm), unit="haystack", leave=False):
        if llm.args.kv_cache_config.enable_block_reuse:  # All questions then share its pages.
            llm.generate(haystack.token_ids, SamplingParams(max_tokens=1))
        yield from _ask(llm, haystack)


def _ask(llm: LLM, haystack: Haystack) -> list[_Answer]:
    """Decodes each right answer, whatever the model would say, so that all caches predict the same tokens."""
    seen: list[list[Tensor]] = [[] for _ in haystack.questions]

    def dictating(question: Question, rows: list[Tensor]) -> SamplingParams:
        def dictate(_: int, logits: Tensor, *__: object) -> None:
            token_id = question.answer[len(rows)]
            rows.append(logits.flatten().log_softmax(0).cpu())
            logits.fill_(-torch.inf)[..., token_id] = 0

        return SamplingParams(max_tokens=len(question.answer), ignore_eos=True, logits_processor=dictate)

    prompts = [haystack.token_ids + each.prompt for each in haystack.questions]
    llm.generate(prompts, list(map(dictating, haystack.questions, seen)), use_tqdm=False)
    return [
        _Answer(logprobs, logprobs.argmax(-1).tolist() == question.answer)
        for logprobs, question in zip(map(torch.stack, seen), haystack.questions, strict=True)
    ]
