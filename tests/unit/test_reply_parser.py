"""Reading reasoning and tool calls out of an answer, however it is cut into pieces."""

import json
import random

import pytest

from tensorrt_llm.serve.protocol import Function
from tensorrt_llm.serve.reply_parser import Conventions, ReplyParser

FUNCTIONS = {
    "f": Function(name="f", parameters={"properties": {"text": {"type": "string"}, "count": {"type": "integer"}}})
}
TAGGED, BARE = (Conventions("may open", tools, FUNCTIONS, frozenset({"<|eot|>"})) for tools in ("tagged", "bare"))
CALL = '{"name": "f", "arguments": {"count": 1}}'


def parse(conventions, pieces):
    parser = ReplyParser(conventions)
    parts = [parser.feed(piece, final=False) for piece in pieces] + [parser.feed("", final=True)]
    text = "".join(pieces)
    assert all("".join(text[at] for at in part.content_indices) == part.content for part in parts)
    calls = [json.loads(call.arguments) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize(
    ("conventions", "text", "expected"),
    [
        (TAGGED, " a < b <thin \n", ("", " a < b <thin \n", [])),
        (TAGGED, "Use <think> tags.<|eot|>", ("", "Use <think> tags.", [])),
        (TAGGED, f"<think>Or <tool_call>{CALL}</tool_call>?", (f"Or <tool_call>{CALL}</tool_call>?", "", [])),
        (TAGGED, f"<think>\n\n</think>\n\n<tool_call>\n{CALL}\n", ("", "", [{"count": 1}])),
        (TAGGED, "So <tool_call>{oops</tool_call> then", ("", "So <tool_call>{oops</tool_call> then", [])),
        (TAGGED, '<tool_call>{"name": "g"}</tool_call>', ("", '<tool_call>{"name": "g"}</tool_call>', [])),
        (
            TAGGED,
            "<tool_call><function=f><parameter=text>\n12\n</parameter><parameter=count>12</parameter></function>",
            ("", "", [{"text": "12", "count": 12}]),
        ),
        (BARE, f' {CALL}; {{"name": "f", "parameters": {{}}}}<|eot|>', ("", "", [{"count": 1}, {}])),
        (BARE, '{"answer": 42}', ("", '{"answer": 42}', [])),
        (BARE, f"Like {CALL}", ("", f"Like {CALL}", [])),
        (Conventions(), f"<think>a</think><tool_call>{CALL}", ("", f"<think>a</think><tool_call>{CALL}", [])),
    ],
)
def test_examples(conventions, text, expected):
    assert parse(conventions, [text]) == parse(conventions, text) == expected


@pytest.mark.parametrize("conventions", [TAGGED, BARE, Conventions("open", "bare", FUNCTIONS)])
def test_any_cutting_gives_the_same(conventions):
    draw = random.Random(0)
    words = [*conventions.markers, "<|eot|>", CALL, " ", "\n", "<", "a", "{"]
    for _ in range(2000):
        text = "".join(draw.choices(sorted(words), k=draw.randint(0, 8)))
        cuts = sorted(draw.choices(range(len(text) + 1), k=4))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(conventions, pieces) == parse(conventions, text) == parse(conventions, [text]), text
