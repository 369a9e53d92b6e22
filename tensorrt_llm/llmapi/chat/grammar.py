"""The Lark grammar that holds a reply to its functions' schemas and its response format, once its reasoning is over."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tensorrt_llm._torch.sampling.guided.protocol import JSON_STYLE
from tensorrt_llm.llmapi.chat.conventions import CallSyntax, Pairs
from tensorrt_llm.llmapi.chat.conversation import Function
from tensorrt_llm.llmapi.chat.parser import ReplyFormat
from tensorrt_llm.llmapi.chat.schemas import ANNOTATIONS, Parameters

_DEFINITIONS = "$defs", "definitions"
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *ANNOTATIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_PLAIN_KEY = re.compile(r"[\w.$@ -]+")
_MOST_COPIED_CHARACTERS = 2**18  # Each argument's schema gets a copy of its function's definitions.
_MOST_PAIRS = 256


def reply_grammar(
    reply: ReplyFormat, token_ids: Mapping[str, int], reasoning: str, must_call: bool, schema: dict[str, Any] | None
) -> str:
    """`reasoning` is "open", "may open" or "none". `schema` is the text's. `token_ids` has the special tokens."""
    return _Grammar(reply, token_ids).build(reasoning, must_call, schema)


class _Grammar:
    """Each method returns a Lark expression, and may add the rules that it needs."""

    def __init__(self, reply: ReplyFormat, token_ids: Mapping[str, int]) -> None:
        self._reply, self._token_ids = reply, token_ids
        self._rules = [r"TEXT: /(.|\n)*/", r"SPACE: /[ \n]{0,4}/"]

    def build(self, reasoning: str, must_call: bool, schema: dict[str, Any] | None) -> str:
        thinking, answer = self._reply.thinking, self._rule(self._answer(must_call, schema))
        start = answer
        if thinking and reasoning != "none":
            space = self._literal(thinking.after) if thinking.after else "SPACE"
            start = f"{self._through(thinking.closing)} {space} {answer}"
            if reasoning == "may open":
                is_free = not must_call and schema is None and not self._reply.is_harmony
                opening = self._through(thinking.opening, "SPACE") if is_free else self._literal(thinking.opening)
                start = f"{opening} {start} | {answer}"
        return "\n".join([f"start: {start}", *self._rules])

    def _answer(self, must_call: bool, schema: dict[str, Any] | None) -> str:
        reply, choices = self._reply, []
        if not must_call:
            header = reply.thinking.around_answer[0] if reply.thinking and reply.is_harmony else ""
            choices.append(f"{self._literal(header)} {'TEXT' if schema is None else self._json(schema)}")
        if reply.calling and reply.functions:
            is_free = not must_call and schema is None and not reply.is_harmony
            choices.append(self._calls(reply.calling.syntaxes, is_free, not must_call and reply.most_calls > 1))
        return " | ".join(choices)

    def _calls(self, syntaxes: tuple[CallSyntax, ...], among_text: bool, several: bool) -> str:
        """Every opening that the parser knows leads into a call."""
        syntax, openings = syntaxes[0], dict.fromkeys(each.opening for each in syntaxes)
        calls = [(syntax.head(each.name), self._rest(syntax, each)) for each in self._reply.functions.values()]
        call = self._rule(" | ".join(f"{self._literal(head)} {rest}" for head, rest in calls))
        more = f"({self._literal(syntax.separator)} {call})*" if several and syntax.separator is not None else ""
        closing = f"{more} {self._literal(']' * syntax.in_list + syntax.closing)}"
        run = self._rule(f"{self._literal('[' * syntax.in_list)} {call} {closing}")
        repeats = several and syntax.opening and not self._reply.is_harmony
        if not among_text:
            first = f"{self._literal(syntax.opening)} {run}"
            return f"{first} ({self._literal(chr(10))}? {first})*" if repeats else first
        starts = [f"{self._through(each)} {run}" for each in openings if each]
        if "" in openings:  # The first brace is the opening.
            headless = " | ".join(f"{self._literal(head[1:])} {rest}" for head, rest in calls)
            starts.append(f"{self._through('{', 'SPACE')} ({headless}) {closing}")
        return f"({' | '.join(starts)})+ TEXT" if repeats else " | ".join(starts)

    def _rest(self, syntax: CallSyntax, function: Function) -> str:
        """A call's arguments and its end. Where pairs cannot express the schema, the arguments are one JSON object."""
        is_strict, pairs = function.name in self._reply.enforced, syntax.pairs
        parameters = Parameters(function.parameters)
        if pairs is None or not _fits_pairs(parameters):
            arguments = self._json({"type": "object"} | (function.parameters if is_strict else {}))
        else:
            keys = sorted(parameters.properties, key=str.lower) if pairs.quote else list(parameters.properties)
            items = {key: self._rule(self._pair(pairs, parameters, key, is_strict)) for key in keys}
            arguments = self._in_order(items, function.parameters.get("required", []), pairs.separator)
            arguments = f'"{{" {arguments} "}}"' if pairs.quote else arguments
        return self._rule(f"{arguments} {self._literal(syntax.tail)}")

    def _pair(self, pairs: Pairs, parameters: Parameters, key: str, is_strict: bool) -> str:
        def around(ends: tuple[str, str], value: str) -> str:
            return f"{self._literal(pairs.before_key + key + ends[0])} {value} {self._literal(ends[1])}"

        opening, closing = pairs.around_text
        choices = parameters.text_choices(key) if is_strict else [str] if "string" in parameters.types(key) else None
        definitions = {name: parameters.schema[name] for name in _DEFINITIONS if name in parameters.schema}
        if choices is None or not is_strict:
            other = around(pairs.around_json, self._json(parameters.properties[key] | definitions if is_strict else {}))
            if choices is None:
                return other
        forms = [] if is_strict or pairs.around_json == pairs.around_text else [other]
        if str in choices:
            tag = closing.strip()
            ending = f"{self._through(tag)} {self._literal(closing.partition(tag)[2])}"
            forms.append(f"{self._literal(pairs.before_key + key + opening)} {ending}")
        else:
            forms += [
                self._literal(pairs.before_key + key + opening) + f" {_quoted(x)} {self._literal(closing)}"
                for x in choices
                if isinstance(x, str)
            ]
        if None in choices and not (str in choices and pairs.around_json == pairs.around_text):
            forms.append(around(pairs.around_json, '"null"'))
        return " | ".join(forms)

    def _in_order(self, items: dict[str, str], required: list[str], separator: str) -> str:
        first = rest = ""  # The items from some one on: at the very beginning, and after an earlier one.
        for key, item in reversed(items.items()):
            if key in required:
                first, rest = self._rule(f"{item} {rest}"), self._rule(f"{self._literal(separator)} {item} {rest}")
            else:
                first = self._rule(f"{item} {rest} | {first}" if first else f"{item}?")
                rest = self._rule(f"({self._literal(separator)} {item})? {rest}")
        return first

    def _json(self, schema: dict[str, Any]) -> str:
        """Each schema is a rule of its own, so its references keep their root."""
        return self._rule(f"%json {json.dumps({'x-guidance': JSON_STYLE} | schema, ensure_ascii=False)}")

    def _literal(self, text: str) -> str:
        codes = self._reply.tokens.codes
        pieces = self._reply.tokens.split(text)
        return " ".join(f"<[{self._token_ids[each]}]>" if each in codes else _quoted(each) for each in pieces)

    def _through(self, marker: str, before: str = "TEXT") -> str:
        """Free text, up to and with the marker's first appearance."""
        pieces = self._reply.tokens.split(marker)
        if special := [at for at, piece in enumerate(pieces) if piece in self._reply.tokens.codes]:
            lead = self._literal("".join(pieces[: special[0]]))
            before = self._terminal(f"{before} {lead}") if lead else before
            return f"{before} {self._literal(''.join(pieces[special[0] :]))}"
        return self._rule(f"{before} {_quoted(marker)}", "[lazy]")

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{attributes}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _terminal(self, body: str) -> str:
        self._rules.append(f"TERMINAL{len(self._rules)}: {body}")
        return f"TERMINAL{len(self._rules) - 1}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _fits_pairs(parameters: Parameters) -> bool:
    schema, properties = parameters.schema, parameters.properties
    required, definitions = schema.get("required", []), json.dumps([schema.get(name) for name in _DEFINITIONS])
    return (
        schema.keys() <= _PLAIN_OBJECT
        and len(properties) <= min(_MOST_PAIRS, _MOST_COPIED_CHARACTERS // len(definitions))
        and all(isinstance(each, dict) and _PLAIN_KEY.fullmatch(key) for key, each in properties.items())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and (bool(properties) or not schema.get("additionalProperties"))
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    )
