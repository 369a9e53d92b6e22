"""From a client's schema, regular expression or grammar to an llguidance matcher."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

from tensorrt_llm._torch.sampling.guided.protocol import JSON_STYLE, Source
from tensorrt_llm._torch.sampling.guided.schema_numbers import with_exact_numbers
from tensorrt_llm._torch.sampling.guided.tokens import Tokens

# The defaults stop at about 500 optional properties. The worker's own limits bound what these higher ones cost.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
# Strings, comments and regular expressions are matched only so that nothing inside them is.
_LARK_PARTS = re.compile(r'"(?:\\.|[^"\\])*+"|(?:#|//).*|/(?:\\.|[^/\\])++/|(?P<token><[^<>\s]+>)|(?P<schema>%json\s*)')


def compile_grammar(source: Source, tokens: Tokens) -> LLMatcher:
    """Raises ValueError if llguidance cannot follow all of it."""
    grammar: dict[str, Any]
    if source.kind == "regex":
        text = LLMatcher.grammar_from_regex(source.text)
    else:
        if source.kind == "json":
            grammar = {"json_schema": _styled(with_exact_numbers(json.loads(source.text)))}
        else:
            grammar = {"lark_grammar": _rewritten(_as_lark(source.text), tokens.added)}
        text = json.dumps({"grammars": [grammar]}, allow_nan=False)
    matcher = LLMatcher(tokens.llguidance, text, log_level=0, limits=_LIMITS)
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise ValueError(problem)
    return matcher


def _styled(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict) or not isinstance(style := schema.get("x-guidance", {}), dict):
        raise ValueError("a JSON schema must be an object, and so must its x-guidance")
    return schema | {"x-guidance": JSON_STYLE | style}


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # The converter raises plain Exceptions.
        raise ValueError(f"it has no `start:` rule, as Lark does, and is no valid GBNF: {error!r}") from error


def _rewritten(lark: str, added: dict[str, int]) -> str:
    """Checks the numbers of embedded schemas, and names added tokens by id: llguidance names only special ones."""
    pieces, at = [], 0
    while part := _LARK_PARTS.search(lark, at):
        pieces.append(lark[at : part.start()])
        at = part.end()
        pieces.append(f"<[{added[part['token']]}]>" if part["token"] in added else part[0])
        if part["schema"]:
            schema, at = json.JSONDecoder().raw_decode(lark, at)
            pieces.append(json.dumps(with_exact_numbers(schema), allow_nan=False))
    return "".join([*pieces, lark[at:]])
