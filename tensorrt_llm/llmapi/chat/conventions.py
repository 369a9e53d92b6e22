"""How each family writes its reasoning and its tool calls. The parser and the grammars both follow these rows.

The texts are exact. When a reply is read, the white space in them is optional.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

CHATML_TOOLS = Path(__file__).with_name("chatml_tools.jinja")  # For a model whose own template has no tools.


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    after: str = ""  # What must follow the closing.
    around_answer: tuple[str, str] = ("", "")  # A model may put these around its answer.
    in_content: bool = False  # The template takes earlier reasoning as a part of `content`.


@dataclass(frozen=True)
class Pairs:
    """Arguments that are no JSON object. Each is `before_key`, its key, and then its value as text or as JSON."""

    before_key: str
    around_text: tuple[str, str]
    around_json: tuple[str, str]
    separator: str = ""
    quote: str = ""  # If set, they are in braces and nest as JSON does, with this around strings and bare keys.


@dataclass(frozen=True)
class CallSyntax:
    """`opening`, one or more calls with `separator` between them, and `closing`.

    A call is `before_name`, its name, `after_name`, its arguments and `ending`. With an `envelope`, it is instead one
    JSON object, which has the arguments under that key.
    """

    opening: str  # If it is empty, calls can only begin an answer.
    closing: str = ""
    separator: str | None = None  # None if each call has its own opening.
    envelope: str = ""
    before_name: str = ""
    after_name: str = ""
    pairs: Pairs | None = None
    ending: str = ""
    in_list: bool = False  # The calls stand in square brackets.
    before_id: str = ""  # The model may write this and an id after the name.

    def head(self, name: str) -> str:
        """All of a call up to its arguments."""
        if self.envelope:
            return f'{self.before_name}{{"name": {json.dumps(name)}, "{self.envelope}": '
        return self.before_name + name + self.after_name

    @property
    def tail(self) -> str:
        return "}" * bool(self.envelope) + self.ending

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        texts = [self.head(name) + self._arguments(arguments) + self.tail for name, arguments in calls]
        runs = texts if self.separator is None else [self.separator.join(texts)]
        return "\n".join(self.opening + (f"[{run}]" if self.in_list else run) + self.closing for run in runs)

    def _arguments(self, arguments: dict[str, Any]) -> str:
        if (pairs := self.pairs) is None:
            return json.dumps(arguments, ensure_ascii=False)
        values = (
            x.join(pairs.around_text) if isinstance(x, str) else json.dumps(x).join(pairs.around_json)
            for x in arguments.values()
        )
        text = pairs.separator.join(pairs.before_key + key + x for key, x in zip(arguments, values, strict=True))
        return f"{{{text}}}" if pairs.quote else text


@dataclass(frozen=True)
class Calling:
    """A model may write any of the `syntaxes`, and a grammar holds it to the first."""

    syntaxes: tuple[CallSyntax, ...]
    telltale: str = ""  # In a template that itself writes no calls.
    end_tokens: tuple[str, ...] = ()  # With these the model hands over to the tool.


THINK = Thinking("<think>", "</think>")
HARMONY = Thinking(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", ("<|channel|>final<|message|>", "")
)
# By the names of --reasoning_parser. The first whose opening or closing a template has is that template's.
THINKING = {
    "harmony": HARMONY,
    "gemma4": Thinking("<|channel>thought", "<channel|>"),
    "mistral": Thinking("[THINK]", "[/THINK]", in_content=True),
    "granite": replace(THINK, around_answer=("<response>", "</response>")),
    **dict.fromkeys(("qwen3", "qwen3_5", "hermes", "deepseek-r1", "deepseek_v4", "glm4", "nano-v3"), THINK),
}

_HERMES = CallSyntax("<tool_call>", "\n</tool_call>", envelope="arguments", before_name="\n")
_QWEN_VALUE = ">\n", "\n</parameter>\n"
_QWEN_XML = CallSyntax(
    "<tool_call>",
    "\n</tool_call>",
    before_name="\n<function=",
    after_name=">\n",
    pairs=Pairs("<parameter=", _QWEN_VALUE, _QWEN_VALUE),
    ending="</function>",
)
BARE = CallSyntax("", separator="; ", envelope="arguments")
_LLAMA = replace(BARE, envelope="parameters")
_MISTRAL = CallSyntax("[TOOL_CALLS]", after_name="[ARGS]", before_id="[CALL_ID]")
_MISTRAL_LIST = CallSyntax("[TOOL_CALLS]", separator=", ", envelope="arguments", in_list=True)
_DEEPSEEK = CallSyntax(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    separator="",
    before_name="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    ending="<｜tool▁call▁end｜>",
)
_DEEPSEEK_FENCED = replace(
    _DEEPSEEK,
    separator="\n",
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name="\n```json\n",
    ending="\n```<｜tool▁call▁end｜>",
)
_GEMMA_QUOTE = '<|"|>'
_GEMMA = CallSyntax(
    "<|tool_call>",
    "<tool_call|>",
    before_name="call:",
    pairs=Pairs("", (f":{_GEMMA_QUOTE}", _GEMMA_QUOTE), (":", ""), ",", _GEMMA_QUOTE),
)
HARMONY_CALLS = Calling(
    (CallSyntax("<|channel|>commentary to=functions.", after_name=" <|constrain|>json<|message|>"),),
    end_tokens=("<|call|>",),
)


def _glm(gap: str) -> Calling:
    value = f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}"
    syntax = CallSyntax("<tool_call>", after_name=gap, pairs=Pairs("<arg_key>", value, value), ending="</tool_call>")
    return Calling((syntax,), end_tokens=("<|observation|>",))


def _dsml(block: str) -> Calling:
    text, other = ((f'" string="{flag}">', "</｜DSML｜parameter>\n") for flag in ("true", "false"))
    syntax = CallSyntax(
        f"<｜DSML｜{block}>",
        f"\n</｜DSML｜{block}>",
        separator="",
        before_name='\n<｜DSML｜invoke name="',
        after_name='">\n',
        pairs=Pairs('<｜DSML｜parameter name="', text, other),
        ending="</｜DSML｜invoke>",
    )
    return Calling((syntax,))


# By the names of --tool_parser.
CALLING = {
    **dict.fromkeys(("hermes", "qwen3"), Calling((_HERMES, _QWEN_XML), "<tool_call>")),
    "qwen3_coder": Calling((_QWEN_XML, _HERMES)),
    "llama3": Calling((_LLAMA, replace(_LLAMA, opening="<|python_tag|>")), "ipython", ("<|eom_id|>",)),
    "mistral": Calling((_MISTRAL, _MISTRAL_LIST)),
    "mistral_list": Calling((_MISTRAL_LIST, _MISTRAL)),
    "granite": Calling((replace(_MISTRAL_LIST, opening="<|tool_call|>"),), "<|tool_call|>"),
    "glm4": _glm("\n"),
    "glm47": _glm(""),
    "deepseek_v3": Calling((_DEEPSEEK_FENCED,)),
    "deepseek_v31": Calling((_DEEPSEEK,)),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "gemma4": Calling((_GEMMA,), end_tokens=("<|tool_response>",)),
    "harmony": HARMONY_CALLS,
}


def thinking_of(template: str) -> Thinking | None:
    def is_used(row: Thinking) -> bool:
        has_marker = row.opening in template or (row is not HARMONY and row.closing in template)
        return has_marker and row.around_answer[0] in template

    return next(filter(is_used, THINKING.values()), None)


def texts_of(row: object) -> Iterator[str]:
    """All that a row, or a tuple of rows, holds."""
    if isinstance(row, str):
        yield row
    for part in row if isinstance(row, tuple) else getattr(row, "__dict__", {}).values():
        yield from texts_of(part)
