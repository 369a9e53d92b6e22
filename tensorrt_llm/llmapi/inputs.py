"""Checks a prompt and its parameters, and turns them into a request. Nothing invalid reaches the engine."""

import operator
import reprlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

from tensorrt_llm._torch.disaggregated.transceiver import STATE_BYTES
from tensorrt_llm._torch.disaggregated.transfer import Transfer
from tensorrt_llm._torch.engine import Engine
from tensorrt_llm._torch.loading.vision import Picture
from tensorrt_llm._torch.modules.lora import Adapter
from tensorrt_llm._torch.pyexecutor.request import Request
from tensorrt_llm._torch.sampling.detokenizer import Detokenizer
from tensorrt_llm._torch.sampling.penalties import Penalties
from tensorrt_llm._torch.sampling.stop_strings import StopStrings
from tensorrt_llm.config.disaggregation import DisaggregatedParams, HeldParams
from tensorrt_llm.config.lora import LoRARequest
from tensorrt_llm.config.sampling_params import SamplingParams, as_list
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi import images
from tensorrt_llm.llmapi.tokenizing import check_prompt_length, encode_text

Prompt = str | Sequence[int] | Mapping[str, Any]
_LONGEST_SALT = 4096


def is_batch(inputs: object) -> bool:
    return isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], Integral))


def make_request(
    engine: Engine,
    request_id: int,
    prompt: Prompt,
    params: SamplingParams | None,
    streaming: bool,
    salt: str | None,
    phase: DisaggregatedParams | None,
    lora: LoRARequest | None,
) -> tuple[str | None, Request]:
    """Also returns the prompt's text, if it came as text."""
    if not isinstance(params, SamplingParams | None):
        raise InvalidRequestError(f"sampling_params is a {type(params).__name__} but must be a SamplingParams")
    try:  # The copy is checked again, and is safe from the caller's later edits.
        params = replace(params or SamplingParams())
    except ValueError as error:
        raise InvalidRequestError(str(error)) from error
    if streaming and params.best_of != params.n:
        raise InvalidRequestError("the best answers are known only at the end, so best_of above n cannot stream")
    if engine.tokenizer is None and (params.stop or params.bad):
        raise InvalidRequestError("stop and bad need a tokenizer; use stop_token_ids and bad_token_ids")

    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= _LONGEST_SALT):
        raise InvalidRequestError(
            f"cache_salt is {reprlib.repr(salt)} but must be a non-empty string of up to {_LONGEST_SALT:,} characters, "
            "or None"
        )

    adapter = _adapter(lora, engine)
    pictures = images.pictures_of(prompt, engine, salt) if isinstance(prompt, Mapping) else []
    text, token_ids = _read_prompt(prompt, params, engine, pictures)
    transfer = None if phase is None else _transfer(phase, request_id, params, engine)
    max_tokens = _output_limit(len(token_ids), 1 if transfer and transfer.sends else params.max_tokens, engine)
    end_ids = end_ids_of(params, engine)
    stop_ids = frozenset(_token_ids("stop_token_ids", params.stop_token_ids or (), engine))
    stop_strings, detokenizer = _stop_strings(params, engine), _detokenizer(token_ids, params, engine)
    grammar_ends = end_ids | _special_stops(stop_ids, params, engine) if params.guided_decoding else frozenset()
    penalties = Penalties(params, token_ids, _bad_words(params, engine), end_ids | stop_ids | grammar_ends)
    in_prompt = engine.model.vision.in_prompt(token_ids, pictures, engine.longest_chunk) if pictures else None
    guide = engine.guides.compile(params.guided_decoding, grammar_ends) if params.guided_decoding else None
    return text, Request(
        id=request_id,
        prompt=token_ids,
        params=params,
        max_tokens=max_tokens,
        end_ids=end_ids,
        stop_ids=stop_ids,
        stop_strings=stop_strings,
        penalties=penalties,
        detokenizer=detokenizer,
        streaming=streaming,
        cache_salt=salt,
        guide=guide,
        connector=transfer,
        adapter=adapter,
        images=in_prompt,
    )


def _adapter(lora: LoRARequest | None, engine: Engine) -> Adapter | None:
    if lora is None:
        return engine.adapters.default if engine.adapters else None
    if not isinstance(lora, LoRARequest):
        raise InvalidRequestError(f"lora_request is a {type(lora).__name__} but must be a LoRARequest")
    if engine.adapters is None:
        raise InvalidRequestError(
            "a lora_request needs room for adapters; load the model with lora_config=LoraConfig()"
        )
    try:
        return engine.adapters.of(lora)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from error


def _transfer(phase: DisaggregatedParams, request_id: int, params: SamplingParams, engine: Engine) -> Transfer | None:
    if not isinstance(phase, DisaggregatedParams):
        raise InvalidRequestError(f"disaggregated_params is a {type(phase).__name__} but must be a DisaggregatedParams")
    try:
        phase = replace(phase)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from error
    if phase.draft_tokens:
        raise InvalidRequestError(
            "draft_tokens is not supported, since the generating engine drafts for itself; leave it out"
        )
    if phase.request_type in (None, "context_and_generation"):
        return None
    if engine.transfers is None:
        raise InvalidRequestError(
            f"a {phase.request_type} request needs an engine whose cache_transceiver_config has a backend, as DEFAULT"
        )
    if phase.request_type == "context_only":
        return Transfer(replace(phase, first_gen_tokens=None, ctx_request_id=phase.disagg_request_id or request_id))
    remedy = "pass on the disaggregated_params of the context_only answer"
    if not isinstance(phase.opaque_state, bytes) or len(phase.opaque_state) != STATE_BYTES:
        raise InvalidRequestError(f"the opaque state is missing or is not one of this engine's kind; {remedy}")
    first_tokens = _token_ids("first_gen_tokens", phase.first_gen_tokens or (), engine)
    if len(first_tokens) != (params.best_of or 1) and not isinstance(phase, HeldParams):
        raise InvalidRequestError(
            f"first_gen_tokens has {len(first_tokens)} tokens for {params.best_of or 1} answers; "
            f"{remedy}, and give both phases the same n and best_of"
        )
    if params.prompt_logprobs is not None or params.return_context_logits:
        raise InvalidRequestError(
            "a generation_only request does not read its prompt; "
            "ask the context_only one for prompt_logprobs and context logits"
        )
    return Transfer(replace(phase, first_gen_tokens=first_tokens))


def _token_ids(what: str, values: Iterable[Any], engine: Engine) -> list[int]:
    try:
        token_ids = [operator.index(value) for value in values]
    except TypeError as error:
        raise InvalidRequestError(f"{what} must be a list of integers: {error}") from error
    vocab_size = engine.vocab_size
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(
                f"{what} has token id {token_id} but the model's ids run from 0 to {vocab_size - 1}"
            )
    return token_ids


def _read_prompt(
    prompt: Prompt, params: SamplingParams, engine: Engine, pictures: list[Picture]
) -> tuple[str | None, list[int]]:
    text, token_ids = None, None
    if isinstance(prompt, Mapping):
        text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if prompt.keys() - {"prompt", "prompt_token_ids", *images.KEYS} or (
            token_ids is None and not isinstance(text, str)
        ):
            raise InvalidRequestError(
                f"a prompt dict takes 'prompt' (a string) or 'prompt_token_ids', and 'multi_modal_data' beside it, "
                f"but this one has {list(prompt)}"
            )
    elif isinstance(prompt, str):
        text = prompt
    elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes):
        token_ids = prompt
    else:
        raise InvalidRequestError(f"a prompt is a string, a list of token ids or a dict, not {type(prompt).__name__}")

    keep_last = params.truncate_prompt_tokens
    if pictures and keep_last:
        raise InvalidRequestError("truncate_prompt_tokens could cut an image in two; leave it out")
    if token_ids is None:
        whole = (
            images.expanded_text([text or ""], pictures, engine.model.vision.processor.image_token)[0]
            if pictures
            else text
        )
        token_ids = encode_text(engine, whole, params.add_special_tokens, keep_last) if whole else []
    checked = _token_ids("the prompt", _kept_ids(token_ids, keep_last, engine), engine)
    if pictures:
        checked = images.expanded_ids(checked, pictures, engine)
        check_prompt_length(len(checked), engine)
    if not checked:
        raise InvalidRequestError("the prompt is empty; give at least one token")
    return text, checked


def _kept_ids(token_ids: Any, keep_last: int | None, engine: Engine) -> list[Any]:
    """Too many are refused before any is looked at."""
    most = engine.max_seq_len
    try:
        if keep_last is not None and keep_last < most:
            kept = list(deque(token_ids, keep_last))
        else:
            if isinstance(token_ids, Sized):
                check_prompt_length(min(len(token_ids), keep_last or len(token_ids)), engine)
            kept = list(islice(token_ids, most))
    except TypeError as error:
        raise InvalidRequestError(f"the prompt must be a list of integers: {error}") from error
    check_prompt_length(len(kept), engine, exact=len(kept) < most)
    return kept


def _output_limit(prompt_tokens: int, max_tokens: int | None, engine: Engine) -> int:
    """The model's length cuts an answer short. A pool that is too small refuses it, as it can be made larger."""
    capacity, room = engine.longest_cached_sequence, engine.max_seq_len - prompt_tokens
    fits = capacity + 1 - prompt_tokens  # The last token is never cached.
    wanted = min(room, max(fits, 1) if max_tokens is None else max_tokens)
    if wanted > fits:
        raise InvalidRequestError(
            f"prompt has {prompt_tokens:,} tokens and may grow by {wanted:,}, but the KV cache holds {capacity:,}; "
            "raise the limits in kv_cache_config, or shorten the prompt or max_tokens"
        )
    return wanted


def end_ids_of(params: SamplingParams, engine: Engine) -> frozenset[int]:
    if params.ignore_eos or params.end_id == -1:
        return frozenset()
    if params.end_id is not None:
        return frozenset(_token_ids("end_id", [params.end_id], engine))
    end_ids: list[int] = as_list(engine.generation_config.eos_token_id)
    end_ids += as_list(getattr(engine.tokenizer, "eos_token_id", None))
    return frozenset(each for each in end_ids if 0 <= each < engine.vocab_size)


def _bad_words(params: SamplingParams, engine: Engine) -> list[list[int]]:
    words = [[token_id] for token_id in _token_ids("bad_token_ids", params.bad_token_ids or (), engine)]
    # Most tokenizers join a word to the space before it, and SentencePiece puts a space before every text. So a word
    # is also tokenized after a line break, where it gets none.
    line_break = encode_text(engine, "\n") if params.bad else []
    for word in as_list(params.bad):
        words += [encode_text(engine, form) for form in {word, " " + word.lstrip(" ")}]
        if (on_new_line := encode_text(engine, "\n" + word))[: len(line_break)] == line_break:
            words.append(on_new_line[len(line_break) :])
    return [_token_ids("bad", word, engine) for word in words if word]


def _stop_strings(params: SamplingParams, engine: Engine) -> StopStrings:
    stops, is_special = sorted(set(as_list(params.stop))), engine.vocabulary.is_special
    special = tuple(each for each in stops if any(map(is_special, encode_text(engine, each))))
    return StopStrings(tuple(stops), special, params._answer_finder)


def _special_stops(stop_ids: frozenset[int], params: SamplingParams, engine: Engine) -> set[int]:
    """A grammar describes only text, so it treats a special token that stops the answer as it does an end token."""
    if engine.tokenizer is None:
        return set()
    spelled = {token_ids[0] for each in as_list(params.stop) if len(token_ids := encode_text(engine, each)) == 1}
    vocabulary = engine.vocabulary
    spelled = {each for each in spelled if vocabulary.bytes_of(each).decode(errors="replace") in as_list(params.stop)}
    return set(filter(vocabulary.is_special, stop_ids | spelled))


def _detokenizer(prompt: list[int], params: SamplingParams, engine: Engine) -> Detokenizer | None:
    if engine.tokenizer is None or not (params.detokenize or params.stop):
        return None
    detokenizer = Detokenizer(engine.vocabulary, params.skip_special_tokens)
    if not params.exclude_input_from_output:
        for token_id in prompt:
            detokenizer.push(token_id)
    elif not params._starts_text:
        detokenizer.follow(prompt)
    if params.guided_decoding:  # The grammar sees every byte, so none may be dropped.
        detokenizer.at_start = False
    return detokenizer
