"""How models write tool calls: reading them, and the grammar that forces one."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorrt_llm._torch.sampling.guided.protocol import JSON_STYLE
from tensorrt_llm.serve.protocol import Function

# By the names of --tool_parser. "tagged" calls stand in <tool_call>; "bare" ones are the whole reply.
CONVENTIONS = {"hermes": "tagged", "qwen3": "tagged", "qwen3_coder": "tagged", "llama3": "bare"}
_XML_CALL = re.compile(r"<function=([^>]+)>(.*)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: str  # A JSON object.


def convention_of(template: str) -> str | None:
    """The one that a chat template teaches."""
    return "tagged" if "<tool_call>" in template else "bare" if "ipython" in template else None


def read_calls(text: str, functions: Mapping[str, Function]) -> list[Call]:
    """The calls that make up all of the text, or none if it is anything else."""
    text = text.strip()
    try:
        found = [_read_xml(match, functions)] if (match := _XML_CALL.fullmatch(text)) else _read_json(text)
        if not all(name in functions and isinstance(arguments, dict) for name, arguments in found):
            return []
        return [Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)) for name, arguments in found]
    except (ValueError, RecursionError):  # The caller passes the text on as it is.
        return []


def _read_json(text: str) -> list[tuple[str, Any]]:
    found = []
    while text:
        call, end = json.JSONDecoder().raw_decode(text)
        if not isinstance(call, dict):
            raise ValueError("a call is an object")
        found.append((str(call.get("name")), call.get("arguments", call.get("parameters", {}))))
        text = text[end:].lstrip("; \t\r\n")
    return found


def _read_xml(call: re.Match[str], functions: Mapping[str, Function]) -> tuple[str, Any]:
    """Qwen's newer form quotes no strings, so only the schema tells "1" from 1."""
    name, body = call.groups()
    parameters, at = [], 0
    while parameter := _XML_PARAMETER.match(body, at):  # A search would take quadratic time on unclosed tags.
        parameters.append(parameter.groups())
        at = parameter.end()
    if name not in functions or body[at:].strip():
        raise ValueError("it is no call of a known function")
    properties = functions[name].parameters.get("properties")

    def value(key: str, text: str) -> Any:
        schema = properties.get(key) if isinstance(properties, dict) else None
        kind = schema.get("type") if isinstance(schema, dict) else None
        if kind == "string" or (isinstance(kind, list) and "string" in kind):
            return text
        try:
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            return text

    return name, {key: value(key, text) for key, text in parameters}


def forcing_grammar(functions: Sequence[Function]) -> str:
    """In Lark: one bare call of any of them. Each schema is a rule of its own, so its references keep their root."""
    choices, rules = [], []
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function.name)}, "arguments": '
        choices.append(f'{json.dumps(opening)} arguments{index} "}}"')
        schema = {"x-guidance": JSON_STYLE, "type": "object"} | function.parameters
        rules.append(f"arguments{index}: %json {json.dumps(schema, ensure_ascii=False)}")
    return "\n".join([f"start: {' | '.join(choices)}", *rules])
