"""Text, logprobs and usage over HTTP agree with each other and with the tokenizer, for every kind of tokenizer."""

import random

import pytest

from tensorrt_llm import LLM
from tensorrt_llm.serve import completions, conversations
from tests.support.server import thread_server
from tests.support.vocabularies import KINDS, random_text, save_with_tokenizer, saying


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    with thread_server(LLM(save_with_tokenizer(tmp_path_factory.mktemp(request.param), request.param))) as server:
        yield server


@pytest.fixture
def script(server, monkeypatch):
    """Makes the model say the tokens that this text has after "a". Returns those, and the prompts that it gets."""
    real = conversations.sampling_params

    def say(text):
        token_ids, prompts = server.llm.tokenizer.encode(f"a{text}</s>", add_special_tokens=False)[1:], {}

        def dictate(request_id, logits, history, *rest):
            saying(token_ids, len(prompts.setdefault(request_id, history[0])))(request_id, logits, history, *rest)

        for route in (conversations, completions):
            monkeypatch.setattr(route, "sampling_params", lambda *a, **own: real(*a, **own, logits_processor=dictate))
        return token_ids, prompts

    return say


def test_a_completion_continues_its_prompt(server, script):
    script(" b b")
    assert server.complete("a", echo=True).choices[0].text == "a b b"
    assert (
        server.complete(server.llm.tokenizer.encode("a", add_special_tokens=False), echo=True).choices[0].text
        == "a b b"
    )


def test_a_chat_message_is_a_text_of_its_own_unless_it_is_continued(server, script):
    token_ids, _ = script(" b b")
    assert server.chat("Hi").choices[0].message.content == server.llm.tokenizer.decode(token_ids[:-1])
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "a"}]
    assert server.chat(begun, extra_body={"continue_final_message": True}).choices[0].message.content == " b b"


def test_text_offsets_point_into_the_text(server, script):
    script(" b red<|im_start|>")
    added = [0] * len(server.llm.tokenizer.encode(""))  # BOS.
    (choice,) = server.complete("a fox", echo=True, logprobs=1).choices
    assert choice.text == "a fox b red"
    assert choice.logprobs.text_offset == [*added, 0, 1, 5, 7, 11, 11]
    assert choice.logprobs.tokens[-5:] == [" fox", " b", " red", "<|im_start|>", "</s>"]
    chunks = server.complete("a fox", echo=True, logprobs=1, stream=True)
    assert [at for each in chunks for at in each.choices[0].logprobs.text_offset] == choice.logprobs.text_offset

    prompt = "~ é<|im_start|>a red"
    for given in (prompt, server.llm.tokenizer.encode(prompt)):
        (choice,) = server.complete(given, echo=True, logprobs=0, max_tokens=0).choices
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            assert token == "<s>" or choice.text[offset:].lstrip().startswith(token.lstrip()), choice


def joined(entries):
    return bytes(byte for entry in entries for byte in entry.bytes).decode()


def test_chat_logprobs_spell_the_content(server, script):
    draw = random.Random(0)
    cases = [(" b red", None), (" b red fox", "ed"), ("<think> b</think>\n\n red 😀 ", None), (" b<|im_start|>é", "é")]
    cases += [(" b" + random_text(draw), draw.choice([None, "o", "好"])) for _ in range(12)]
    for text, stop in cases:
        script(text)
        (choice,) = server.chat("Hi", logprobs=True, top_logprobs=1, stop=stop).choices
        assert joined(choice.logprobs.content) == choice.message.content, text
        assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in choice.logprobs.content)
        chunks = server.chat("Hi", logprobs=True, top_logprobs=1, stop=stop, stream=True)
        assert [entry for each in chunks for entry in each.choices[0].logprobs.content] == choice.logprobs.content


def test_usage_counts_the_tokens_that_a_stop_string_cuts_off(server, script):
    script(" b red fox")
    result = server.complete("a", stop=" b red")
    assert (result.choices[0].text, result.usage.completion_tokens) == ("", 2)
    *_, last = server.chat("Hi", stop="b red", stream=True, stream_options={"include_usage": True})
    assert last.usage.completion_tokens == 2


def test_usage_counts_all_of_best_of(server):
    result = server.complete("a", best_of=3, max_tokens=3, extra_body={"ignore_eos": True})
    assert (len(result.choices), result.usage.completion_tokens) == (1, 9)


def test_a_special_token_is_a_stop_string(server, script):
    script(" b<|im_start|> red")
    (choice,) = server.complete("a", stop=["<|im_start|>"]).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" b", "stop", "<|im_start|>")


def test_a_chats_tokens_are_the_tokenizers_own_around_special_tokens(server, script):
    """A user's spelling of one is tokenized as other text is: here, as by a tokenizer that lacks that token."""
    tokenizer, draw = server.llm.tokenizer, random.Random(1)
    lacking = tokenizer.backend_tokenizer.from_str(tokenizer.backend_tokenizer.to_str().replace('"</s>"', '"<gone>"'))
    for spelled in ["", "</s>"] * 4:
        words = [draw.choice([" red", "fox ", "\n", " ", "é"]) for _ in range(4)]
        messages = [{"role": "user", "content": spelled.join(words[:2])}, {"role": "user", "content": "".join(words)}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        expected = lacking.encode(text, add_special_tokens=False).ids
        _, prompts = script("")
        server.chat(messages)
        server.chat(messages, extra_body={"truncate_prompt_tokens": 9})
        assert list(prompts.values()) == [expected, expected[-9:]]


@pytest.mark.parametrize("spelled", ["", "</s>"])
def test_a_long_chat_is_truncated_or_refused(server, script, spelled):
    _, prompts = script("")
    for repeats in (100, 20_000):
        server.chat("a red fox " * repeats + spelled, extra_body={"truncate_prompt_tokens": 50})
    short, long = prompts.values()
    assert short == long
    assert server.chat("a b " * 20_000, extra_body={"prompt_token_ids": short}).usage.prompt_tokens == 50
    response = server.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": "a b " * 10**5 + spelled}]}
    )
    assert (response.status_code, "has at least" in response.json()["message"]) == (400, True)
