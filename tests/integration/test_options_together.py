"""Every pair of the options that end or limit an answer keeps the meaning of both."""

from itertools import combinations

import pytest
import regex

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import GuidedDecodingParams
from tests.support.vocabularies import save_with_tokenizer, saying

# What the model tries to say. The stop under test comes twice, so that min_tokens can pass over the first.
SCRIPT = " b{0} red fox b{0} red</s>"
MARKS = {"plain": ".", "added": "<think>", "special": "<|im_start|>"}
PATTERN = r"( b| red| fox|\.|<think>)+"
MIN_TOKENS = 4
OPTIONS = ["grammar", "stop", "stop_token_ids", "end_id", "ignore_eos", "min_tokens", "bad", "logprobs", "include"]


@pytest.fixture(scope="module", params=["tiktoken", "sentencepiece"])
def llm(request, tmp_path_factory):
    with LLM(save_with_tokenizer(tmp_path_factory.mktemp(request.param), request.param)) as llm:
        yield llm


def fields(option, mark, mark_id):
    return {
        "grammar": {"guided_decoding": GuidedDecodingParams(regex=PATTERN)},
        "stop": {"stop": mark},
        "stop_token_ids": {"stop_token_ids": [mark_id]},
        "end_id": {"end_id": mark_id},
        "ignore_eos": {"ignore_eos": True},
        "min_tokens": {"min_tokens": MIN_TOKENS},
        "bad": {"bad": mark},
        "logprobs": {"logprobs": 2},
        "include": {"include_stop_str_in_output": True},
    }[option]


@pytest.mark.parametrize("kind", MARKS)
def test_every_pair(llm, kind):
    tokenizer, mark = llm.tokenizer, MARKS[kind]
    prompt, mark_id = tokenizer.encode("a"), tokenizer.convert_tokens_to_ids(mark)
    script = tokenizer.encode("a" + SCRIPT.format(mark))[len(prompt) :]
    first, second = (at for at, each in enumerate(script) if each == mark_id)
    for pair in map(set, combinations(OPTIONS, 2)):
        chosen, given = [], {key: value for each in pair for key, value in fields(each, mark, mark_id).items()}
        processors = [saying(script, len(prompt)), lambda _, __, history, *___, to=chosen: to.append(history)]
        processors.append(lambda _, logits, *__: logits[..., script[0]].add_(500))  # In place of a banned token.
        params = SamplingParams(max_tokens=len(script), logits_processor=processors, **given)
        (answer,), steps = llm.generate(prompt, params).outputs, len(chosen)
        stops = pair & {"stop", "stop_token_ids"} | (pair & {"end_id"} if "ignore_eos" not in pair else set())

        if "bad" in pair:
            assert mark_id not in answer.token_ids, pair
            assert answer.stop_reason is None, pair
        elif stops:
            assert (steps - 1, answer.finish_reason) == (second if "min_tokens" in pair else first, "stop"), pair
            reason = mark_id if "stop_token_ids" in pair else mark if "stop" in pair else None
            is_kept = "include" in pair or reason is None
            assert (answer.stop_reason, answer.length) == (reason, steps - (not is_kept)), pair
            assert answer.text.endswith(mark if is_kept and kind != "special" and "grammar" not in pair else " b"), pair
        else:
            assert (steps, answer.finish_reason) == (len(script), "length" if "ignore_eos" in pair else "stop"), pair
        if "grammar" in pair:
            assert regex.fullmatch(PATTERN, answer.text, partial=answer.finish_reason == "length"), pair
        if "min_tokens" in pair:
            assert steps > MIN_TOKENS, pair
        if "logprobs" in pair:
            assert [next(iter(each)) for each in answer.logprobs] == answer.token_ids, pair
            assert all(len(each) in (2, 3) for each in answer.logprobs), pair


def guided(llm, pattern, **params):
    return llm.generate("a", SamplingParams(guided_decoding=GuidedDecodingParams(regex=pattern), **params)).outputs[0]


def test_a_grammar_that_ends_before_min_tokens_is_an_error(llm):
    with pytest.raises(ValueError, match="allows nothing after token 1 but min_tokens is 5; lower min_tokens"):
        guided(llm, "a", min_tokens=5)
    assert guided(llm, "a", min_tokens=1).text == "a"
    answer = guided(llm, "a+", min_tokens=5, logits_processor=saying([llm.tokenizer.eos_token_id], 0))
    assert (answer.length, answer.finish_reason) == (6, "stop")


def test_a_grammar_that_needs_a_bad_word_is_the_callers_error(llm):
    with pytest.raises(ValueError, match="every token is ruled out"):
        guided(llm, "~", bad_token_ids=[i for name, i in llm.tokenizer.get_vocab().items() if name in ("~", "<0x7E>")])


def test_a_special_stop_token_waits_for_the_grammar_to_match(llm):
    stop = llm.tokenizer.convert_tokens_to_ids("<|im_start|>")
    answer = guided(llm, "~{3,}", stop_token_ids=[stop], logits_processor=saying([stop], 0))
    assert (answer.text, answer.stop_reason) == ("~~~", stop)


def test_a_grammars_first_space_is_kept_after_a_prompt_without_text(llm):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(regex=" red"))
    assert llm.generate([llm.tokenizer.bos_token_id], params).outputs[0].text == " red"
