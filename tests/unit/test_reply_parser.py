"""Reading reasoning and tool calls out of a reply, however it is cut into pieces."""

import json
import random

import pytest

from tensorrt_llm.llmapi.chat.conventions import CALLING, HARMONY, THINK, THINKING, texts_of
from tensorrt_llm.llmapi.chat.conversation import Conversation, Function
from tensorrt_llm.llmapi.chat.events import Arguments, CallEnd, CallStart, Text, as_message
from tensorrt_llm.llmapi.chat.parser import HARMONY_MARKERS, ReplyFormat, ReplyParser
from tensorrt_llm.llmapi.chat.patterns import any_of
from tensorrt_llm.llmapi.chat.scanner import SpecialTokens
from tensorrt_llm.llmapi.chat.template import ChatTemplate
from tensorrt_llm.llmapi.chat.turn import plan_reply
from tests.support.chat_families import END, FAMILIES

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
    "level": {"enum": [1, 2]},
    "rows": {"type": "array"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"code": {"allOf": [{"type": "string"}]}}}
FUNCTIONS = {"f": Function(name="f", parameters=SCHEMA)}
CALL = '{"name": "f", "arguments": {"count": 1}}'
SPECIAL = ["<|eot|>", "[TOOL_CALLS]", *HARMONY_MARKERS]


def format_of(name, thinking=THINK, **fields):
    calling = CALLING.get(name)
    tokens = SpecialTokens(SPECIAL, texts_of((thinking, calling, HARMONY_MARKERS if thinking is HARMONY else ())))
    return ReplyFormat(tokens, thinking, calling, FUNCTIONS, **fields)


TAGGED, BARE, OSS = format_of("hermes"), format_of("llama3"), format_of("harmony", HARMONY)


def cut(text, special, draw=None):
    """Into special tokens and other pieces: whole, or of random lengths."""
    for piece in filter(None, any_of(special).split(text)):
        while piece:
            size = draw.randint(1, 4) if draw and piece not in special else len(piece)
            yield piece[:size], piece in special
            piece = piece[size:]


def events_of(reply, pieces):
    parser, pieces = ReplyParser(reply), list(pieces)
    events = [event for piece in pieces for event in parser.feed(*piece)] + parser.finish()
    text = "".join(piece for piece, _ in pieces)
    assert all("".join(text[at] for at in each.indices) == each.text for each in events if isinstance(each, Text))
    return events


def parse(reply, pieces):
    message = as_message(events_of(reply, pieces))
    calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message.get("reasoning_content", ""), message["content"], calls


def xml(**values):
    return (
        "<tool_call><function=f>"
        + "".join(f"<parameter={k}>\n{v}\n</parameter>" for k, v in values.items())
        + "</function>"
    )


@pytest.mark.parametrize(
    ("reply", "text", "expected"),
    [
        (TAGGED, " a < b <thin \n", ("", " a < b <thin \n", [])),
        (TAGGED, "Use <think> tags.<|eot|>", ("", "Use <think> tags.", [])),
        (TAGGED, f"<think>Or <tool_call>{CALL}</tool_call>?", (f"Or <tool_call>{CALL}</tool_call>?", "", [])),
        (TAGGED, f"<think>\n\n</think>\n\n<tool_call>\n{CALL}\n", ("", "", [{"count": 1}])),
        (TAGGED, "So <tool_call>{oops</tool_call> then", ("", "So <tool_call>{oops</tool_call> then", [])),
        (TAGGED, '<tool_call>{"name": "g"}</tool_call>', ("", '<tool_call>{"name": "g"}</tool_call>', [])),
        (TAGGED, '<tool_call>{"arguments": {"count": 2}, "name": "f"}', ("", "", [{"count": 2}])),
        (TAGGED, f"<tool_call>{CALL[:-3]}", ("", f"<tool_call>{CALL[:-3]}", [])),
        (
            TAGGED,
            xml(text=12, count=12, code=7, level=2),
            ("", "", [{"text": "12", "count": 12, "code": "7", "level": 2}]),
        ),
        (TAGGED, xml(maybe=None, other=True, rows="[1]"), ("", "", [{"maybe": None, "other": True, "rows": [1]}])),
        (TAGGED, xml(maybe="nullify", count="1e999"), ("", "", [{"maybe": "nullify", "count": "1e999"}])),
        (TAGGED, xml(text="a</parameter> b"), ("", "", [{"text": "a</parameter> b"}])),
        (BARE, f' {CALL}; {{"name": "f", "parameters": {{}}}}<|eot|>', ("", "", [{"count": 1}, {}])),
        (BARE, '{"answer": 42}', ("", '{"answer": 42}', [])),
        (BARE, f"Like {CALL}", ("", f"Like {CALL}", [])),
        (format_of("mistral"), '[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"count": 1}', ("", "", [{"count": 1}])),
        (format_of(None, THINKING["granite"]), "<think>a</think><response>b</response>", ("a", "b", [])),
        (OSS, ' to=functions.f<|channel|>commentary json<|message|>{"count":1}<|call|>', ("", "", [{"count": 1}])),
        (
            OSS,
            "<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant<|channel|>analysis to=functions.f<|message|>{}",
            ("", "Wait.", [{}]),
        ),
        (OSS, "No header.", ("", "No header.", [])),
        (format_of(None, None), f"<think>a</think><tool_call>{CALL}", ("", f"<think>a</think><tool_call>{CALL}", [])),
    ],
)
def test_examples(reply, text, expected):
    assert parse(reply, cut(text, SPECIAL)) == parse(reply, cut(text, SPECIAL, random.Random(0))) == expected


def test_a_special_token_that_is_only_spelled_is_text():
    text = "[TOOL_CALLS]f[ARGS]{}"
    assert parse(format_of("mistral"), [(text, False)]) == ("", text, [])
    assert parse(format_of("mistral"), cut(text, SPECIAL)) == ("", "", [{}])


@pytest.mark.parametrize(
    "text", ['<tool_call>{"name": "f", "arguments": {"text": "abc', xml(text="abc").partition("\n</")[0]]
)
def test_arguments_come_as_they_are_written_and_a_broken_call_ends_as_text(text):
    parser = ReplyParser(TAGGED)
    start, arguments = parser.feed(text)
    assert (type(start), start.name, arguments) == (CallStart, "f", Arguments('{"text": "abc'))
    end, rest = parser.finish()
    assert (end, rest.text, parser.calls) == (CallEnd(is_whole=False), text, 0)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_cutting_of_any_text_gives_the_same(name):
    draw, reply = random.Random(0), format_of(name, THINKING.get(name, THINK))
    call = reply.calling.syntaxes[0].write([("f", {"text": "a", "count": 1})])
    words = sorted({*texts_of((reply.thinking, reply.calling)), "<|eot|>", CALL, call, call[:-9], *' \n<af{"\\'})
    for _ in range(200):
        text = "".join(draw.choices(words, k=draw.randint(0, 8)))
        assert parse(reply, cut(text, SPECIAL, draw)) == parse(reply, cut(text, SPECIAL)), text


def random_turn(draw, family):
    def text():
        return "".join(
            draw.choices(["a", "é😀", " b", "\n\nc", '"', "\\", "<d", "12", "}"], k=draw.randint(1, 5))
        ).strip()

    def arguments():
        values = {"text": f"{text()} </tool_call> b", "count": draw.randint(-5, 5), "code": "007", "level": 2}
        values |= {"maybe": draw.choice([None, "1", ""]), "rows": [{"k": [True, None, text(), 1.5]}, []]}
        return {key: values[key] for key in draw.sample(sorted(values), draw.randint(0, 6))}

    calls = [arguments() for _ in range(draw.randint(0, 2 if family.mixes else 1))]
    content = text() if not calls or (family.mixes and draw.random() < 0.5) else ""
    return text() if family.reasons and draw.random() < 0.7 else "", content, calls


def conversation_of(turn=None, **fields):
    messages = [{"role": "user", "content": "Hi"}]
    if turn:
        calls = [{"id": f"call_{at}", "function": {"name": "f", "arguments": x}} for at, x in enumerate(turn[2])]
        messages.append({"role": "assistant", "reasoning_content": turn[0], "content": turn[1], "tool_calls": calls})
    tools = [{"function": FUNCTIONS["f"].model_dump()}]
    return Conversation.model_validate({"messages": messages, "tools": tools, **fields})


def reply_to(template, prompt, whole, draw):
    """Parses what the rendered conversation `whole` has beyond `prompt`."""
    segments, rest = template.render(prompt), []
    skipped = len(given := "".join(text for text, _ in segments))
    for text, is_spelled in (written := template.render(whole)):
        rest += cut(text[skipped:], () if is_spelled else template.special_tokens, draw)
        skipped = max(0, skipped - len(text))
    assert "".join(text for text, _ in written).startswith(given)
    return parse(plan_reply(template, prompt, segments, None, True)[0], rest)


@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_template_writes_parses_back(name):
    draw, template = random.Random(0), ChatTemplate(FAMILIES[name].tokenizer(), None)
    assert template.calling is CALLING[name]
    assert END in template.special_tokens
    for _ in range(40):
        turn = thought, content, _ = random_turn(draw, FAMILIES[name])
        whole = conversation_of(turn, add_generation_prompt=False)
        assert reply_to(template, conversation_of(), whole, draw) == turn
        if content:
            size = draw.randint(1, len(content))
            begun = conversation_of((thought, content[:size], []), continue_final_message=True)
            whole = conversation_of((thought, content, []), add_generation_prompt=False)
            assert reply_to(template, begun, whole, draw) == ("", content[size:], [])


@pytest.mark.parametrize(
    ("begun", "rest", "expected"),
    [
        (("", "<think>So", []), " far</think>Yes", (" far", "Yes", [])),
        (("So", "", []), " far</think>Yes", (" far", "Yes", [])),
        (("", "<think>a</think>No ", []), "<think>", ("", "<think>", [])),
        (("", f"<tool_call>{CALL[:20]}", []), CALL[20:], ("", "", [{"count": 1}])),
    ],
)
def test_a_continued_message_goes_on_where_it_stands(begun, rest, expected):
    template, prompt = (
        ChatTemplate(FAMILIES["hermes"].tokenizer(), None),
        conversation_of(begun, continue_final_message=True),
    )
    assert parse(plan_reply(template, prompt, template.render(prompt), None, True)[0], [(rest, False)]) == expected
