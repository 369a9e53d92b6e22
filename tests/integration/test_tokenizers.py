"""Text and ids are the tokenizer's own, for every kind of tokenizer."""

import random

import pytest
import transformers

from tensorrt_llm import LLM, SamplingParams
from tests.support.models import save_tiny
from tests.support.vocabularies import KINDS, VOCAB, random_text, save_with_tokenizer, saying


@pytest.fixture(scope="module", params=KINDS)
def llm(request, tmp_path_factory):
    with LLM(save_with_tokenizer(tmp_path_factory.mktemp(request.param), request.param)) as llm:
        yield llm


def say(llm, prompt, token_ids, **params):
    """Returns the answer, and checks that streaming takes nothing back."""
    params = {"max_tokens": len(token_ids), "ignore_eos": True} | params
    stream = llm.generate_async(prompt, SamplingParams(logits_processor=saying(token_ids, len(prompt)), **params), True)
    pieces = [(each.outputs[0].text_diff, each.outputs[0].token_ids_diff) for each in stream]
    (answer,) = stream.outputs
    assert "".join(text for text, _ in pieces) == answer.text
    assert [each for _, some in pieces for each in some] == answer.token_ids
    return answer


def encode(llm, text):
    return llm.tokenizer.encode(text, add_special_tokens=False)


def test_a_completion_keeps_its_first_space(llm):
    prompt, spaced = llm.tokenizer.encode("a"), encode(llm, "a b")[-1]
    assert say(llm, prompt, [spaced] * 2).text == " b b"
    assert say(llm, prompt, [spaced] * 2, exclude_input_from_output=False).text == "a b b"
    assert say(llm, prompt, [spaced] * 2, stop=" b").token_ids == []


def test_prompt_and_answer_are_the_tokenizers_text_wherever_they_meet(llm):
    draw = random.Random(0)
    for _ in range(40):
        text, skip = "a" * draw.randint(0, 1) + random_text(draw).replace("\ufffd", "ñ") + " b.", draw.random() < 0.5
        token_ids = llm.tokenizer.encode(text)
        at = draw.randint(1, len(token_ids) - 1)
        whole = llm.tokenizer.decode(token_ids, skip_special_tokens=skip)
        answer = say(llm, token_ids[:at], token_ids[at:], skip_special_tokens=skip)
        # A character that is split between the two comes with the answer.
        prompts = (llm.tokenizer.decode(token_ids[:end], skip).rstrip("\ufffd") for end in range(at + 1))
        assert max(filter(whole.startswith, prompts), key=len) + answer.text == whole
        shown = say(llm, token_ids[:at], token_ids[at:], skip_special_tokens=skip, exclude_input_from_output=False)
        assert (shown.text, shown.token_ids) == (whole, token_ids)


def test_any_tokens_give_the_tokenizers_text(llm):
    """Among them are broken characters, and ids that only the model has."""
    draw, prompt, names = random.Random(1), llm.tokenizer.encode("a"), llm.tokenizer.get_vocab()
    # With byte fallback, a tokenizer spoils the whole characters beside a broken one too, which a stream cannot do.
    choices = sorted(set(range(VOCAB)) - {names.get(f"<0x{byte:02X}>") for byte in range(0xC0)})
    for _ in range(10):
        token_ids = draw.choices(choices, k=30)
        assert "a" + say(llm, prompt, token_ids).text == llm.tokenizer.decode(prompt + token_ids, True)
    unfinished = encode(llm, "a😀")[1:-1] or encode(llm, "b")
    assert "a" + say(llm, prompt, unfinished).text == llm.tokenizer.decode(prompt + unfinished, True)


def test_a_character_that_the_prompt_leaves_unfinished_is_not_the_answers(llm):
    assert say(llm, encode(llm, "a😀")[:-1], encode(llm, "a b")[-1:]).text == " b"


def test_a_tokenizer_in_python_that_drops_partial_characters(tmp_path):
    llm = LLM(save_tiny(tmp_path, "llama", vocab_size=384), tokenizer=transformers.ByT5Tokenizer())
    assert say(llm, encode(llm, "a"), encode(llm, "é 你好<pad>😀")).text == "é 你好😀"
    assert say(llm, [0], encode(llm, "你好")).text == "你好"


def test_stop_strings_end_the_text_where_a_search_of_it_would(llm):
    draw, prompt = random.Random(2), llm.tokenizer.encode("a")
    for _ in range(40):
        token_ids, include = encode(llm, "a b" + random_text(draw))[1:], draw.random() < 0.5
        whole = llm.tokenizer.decode(prompt + token_ids, skip_special_tokens=True)[1:]
        stops = [whole[(at := draw.randrange(len(whole))) : at + draw.randint(1, 5)] for _ in range(3)]
        stops = [each + "?" * (draw.random() < 0.3) for each in stops] + ["im_", "s>"]  # Those are never shown.
        found = [(whole.find(each) + len(each), whole.find(each), each) for each in stops if each in whole]
        end, start, stop = min(found, default=(len(whole), len(whole), None))
        answer = say(llm, prompt, token_ids, stop=stops, include_stop_str_in_output=include)
        assert (answer.text, answer.stop_reason) == (whole[: end if include else start], stop)


@pytest.mark.parametrize("stop", ["<|im_start|>", " red<|im_start|>", "d<|im_start|><think>", "<think>"])
@pytest.mark.parametrize("skip", [True, False])
def test_a_special_token_in_a_stop_string_stops(llm, stop, skip):
    text = " b red<|im_start|><think>fox"
    answer = say(llm, llm.tokenizer.encode("a"), encode(llm, "a" + text)[1:], stop=stop, skip_special_tokens=skip)
    before = text.partition(stop)[0]
    assert (answer.text, answer.stop_reason) == (before.replace("<|im_start|>", "") if skip else before, stop)


def test_a_bad_word_is_banned_with_and_without_a_space(llm):
    prompt = llm.tokenizer.encode("a")
    for text in ("a red", "a\nred", "a<think>", "a<|im_start|>"):
        token_ids, word = encode(llm, text)[1:], text[1:].strip()
        assert word in say(llm, prompt, token_ids, skip_special_tokens=False).text
        assert word not in say(llm, prompt, token_ids, skip_special_tokens=False, bad=word).text


@pytest.fixture
def tokenized(llm, monkeypatch):
    """The length of each text that the tokenizer is given."""
    lengths, real = [], llm.tokenizer.encode
    monkeypatch.setattr(
        llm.tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or real(text, **options)
    )
    return lengths


def kept(llm, text, count):
    return llm.generate(text, SamplingParams(max_tokens=1, truncate_prompt_tokens=count)).prompt_token_ids


def test_a_huge_prompt_is_refused_before_it_is_tokenized(llm, tokenized):
    text = "a b red fox " * (2**22 // 12)
    for params in (SamplingParams(), SamplingParams(truncate_prompt_tokens=10**9)):
        with pytest.raises(ValueError, match="tokens but max_seq_len is 512"):
            llm.generate(text, params)
    assert 0 < sum(tokenized) < 100_000


@pytest.mark.parametrize("unit", ["a b red fox ", "a", "123", " ", "你好"])
def test_truncating_a_huge_prompt_costs_what_is_kept(llm, tokenized, unit):
    repeats = 2**22 // len(unit.encode())
    token_ids = kept(llm, "The " + unit * repeats, 100)
    assert 0 < sum(tokenized) < 400_000
    assert len(token_ids) == 100


def test_a_truncated_prompt_has_the_tokenizers_own_ids(llm, prose):
    draw = random.Random(3)
    runs = [unit * (draw.randint(19_000, 30_000) // len(unit)) for unit in ("a", "aa b", "7", " ", "\n", "é", "你好")]
    digits = "".join(draw.choices("0123456789", k=25_000))
    for body in [*runs, digits, prose * (25_000 // len(prose) + 1), random_text(draw, 20_000) * 2]:
        text, count = random_text(draw) + body + random_text(draw) * draw.randint(0, 1), draw.randint(20, 500)
        assert kept(llm, text, count) == llm.tokenizer.encode(text)[-count:]
