"""Guided decoding: holds an answer to a JSON schema, a regular expression or a grammar, through llguidance."""

import json
import math
import threading
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.config.sampling_params import GuidedDecodingParams
from tensorrt_llm.errors import InvalidRequestError

if TYPE_CHECKING:
    import llguidance

# With free white space, a weak model can fill its whole answer with it.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Guide:
    """How far one answer has come in its grammar."""

    def __init__(self, matcher: "llguidance.LLMatcher", own_end: int, end_ids: frozenset[int]) -> None:
        """llguidance ends an answer with `own_end`, but the request says which tokens do."""
        self._matcher, self._own_end, self._end_ids = matcher, own_end, end_ids

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._own_end, self._end_ids)

    def masked(self, logits: Tensor) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) != 0
        self._check()
        allowed[self._own_end] = False
        allowed[list(self._end_ids)] = self._matcher.is_accepting()
        return logits.where(runtime.upload(allowed[: len(logits)], logits.device), -math.inf)

    def ends_with(self, token_id: int) -> bool:
        """Takes the next token, and says whether nothing may follow it."""
        self._matcher.consume_token(token_id)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"guided decoding cannot go on: {self._matcher.get_error()}")


class Guides:
    """Any thread may use it. It reads the vocabulary at first use, which takes about a second."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None

    def vocabulary(self) -> "llguidance.LLTokenizer":
        if find_spec("llguidance") is None:
            raise InvalidRequestError("guided decoding needs llguidance, which is missing; pip install llguidance")
        import llguidance.hf

        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise InvalidRequestError("this request needs the bytes of each token, so the model needs a tokenizer.json")
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = llguidance.hf.from_tokenizer(
                    self._tokenizer, max(self._vocab_size, len(self._tokenizer))
                )
            return self._vocabulary

    def compile(self, params: GuidedDecodingParams, end_ids: frozenset[int]) -> Guide:
        vocabulary = self.vocabulary()
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        try:
            matcher = llguidance.LLMatcher(vocabulary, _grammar(params), log_level=0, limits=limits)
            if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
                raise ValueError(problem)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequestError(f"guided decoding cannot follow this schema or grammar: {error}") from error
        return Guide(matcher, vocabulary.eos_token, end_ids)


def embedded_schema(schema: dict[str, Any]) -> str:
    """The right side of a Lark rule that matches this JSON schema."""
    return f"%json {json.dumps({'x-guidance': _JSON_STYLE} | schema)}"


def _grammar(params: GuidedDecodingParams) -> str:
    import llguidance

    if params.regex is not None:
        return llguidance.grammar_from("regex", params.regex)
    if params.grammar is not None:
        return llguidance.grammar_from("grammar", params.grammar)
    schema = {"type": "object"} if params.json_object else params.json
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    return llguidance.LLMatcher.grammar_from_json_schema(schema, _JSON_STYLE)
