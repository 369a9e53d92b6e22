"""Seeded request bodies that are large, deep, repetitive or invalid. Most sit just inside or outside a limit."""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from benchmarks.tiny_model import CONTEXT, VOCAB, text

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_FULL = 4 * 2**20 - 1000  # Characters that nearly fill a body.
_USER = {"role": "user", "content": "a"}


class Case(NamedTuple):
    name: str
    path: str
    body: bytes
    copies: int = 1  # Sent at once.


def _case(name: str, fields: dict[str, Any], copies: int = 1) -> Case:
    """A chat if it has no prompt. A string "RAW:..." is written as it stands, for JSON that Python would not write."""
    fields = {"max_tokens": 8} | ({} if "prompt" in fields else {"messages": [_USER]}) | fields
    first, *others = json.dumps(fields, separators=(",", ":")).split('"RAW:')
    body = first + "".join(other.replace('"', "", 1).replace("'", '"') for other in others)
    return Case(name, COMPLETIONS if "prompt" in fields else CHAT, body.encode(), copies)


def _nested(depth: int, inner: Any, wrap: Callable[[Any], Any] = lambda value: [value]) -> Any:
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def _object(properties: dict[str, Any], required: bool = True) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


def _tools(count: int, schema: Any) -> list[Any]:
    return [{"function": {"name": f"f{index}", "parameters": schema}} for index in range(count)]


def _called(arguments: str) -> dict[str, Any]:
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}


def _format(schema: Any) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def _defs(count: int, link: Callable[[dict[str, str]], Any]) -> dict[str, Any]:
    defs = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": defs | {f"d{count}": {"type": "integer"}}}


def _pattern(regex: str) -> dict[str, Any]:
    return {"type": "string", "pattern": regex}


def _grammar(lark: str) -> dict[str, Any]:
    """No field takes a grammar, so this tries to break out of the one that a forced tool's schema is written into."""
    return {"const": f'"}}\nstart: {lark}\n', "x-guidance": {"whitespace_pattern": lark, "item_separator": lark}}


# Each takes a size. The number is the size at which it is worst, as far as is known.
_SCHEMAS: dict[str, tuple[Callable[[int], Any], int]] = {
    "a chain of $refs": (lambda n: _defs(n, lambda ref: ref), 3000),
    "a chain of arrays": (lambda n: _defs(n, lambda ref: {"type": "array", "items": ref}), 20_000),
    "allOf that doubles": (lambda n: _defs(n, lambda ref: {"allOf": [ref, {"anyOf": [ref, ref]}]}), 40),
    "a cycle of $refs": (lambda n: _defs(n, lambda ref: {"anyOf": [ref, {"$ref": "#"}]}), 100),
    "optional properties": (lambda n: _object({f"p{i}": {"type": "integer"} for i in range(n)}, False), 600),
    "required properties": (lambda n: _object({f"p{i}": {"type": "string"} for i in range(n)}), 40_000),
    "nested objects": (lambda n: _nested(n, {}, lambda inner: _object({"a": inner})), 28),
    "a long enum": (lambda n: {"enum": [f"value {i * 7919}" for i in range(n)]}, 200_000),
    "a long const": (lambda n: {"const": "ab" * n}, _FULL // 2),
    "alike alternatives": (lambda n: {"anyOf": [_object({"a": {"maxLength": i}}) for i in range(n)]}, 5000),
    "huge counts": (lambda n: {"type": "array", "minItems": n, "items": {"type": "string", "minLength": n}}, 10**9),
    "awkward multiples": (lambda n: {"type": "number", "multipleOf": 1 / n, "minimum": -n * 1e290}, 10**9 + 7),
    "a regex of nested repeats": (lambda n: _pattern("(" * 4 + "a" + f"{{{n}}})" * 4), 1000),
    "a regex with many states": (lambda n: _pattern(f"^(.*a.{{{n}}})+$"), 200),
    "a regex of nested groups": (lambda n: _pattern("(" * n + "a" + ")*" * n), 100_000),
    "a regex of wide classes": (lambda n: _pattern(r"[\p{L}\p{N}]?" * n), 100_000),
    "intersected regexes": (lambda n: {"allOf": [_pattern(f"a.{{{i}}}b") for i in range(n)]}, 300),
    "an ambiguous grammar": (lambda n: _grammar("(a*)*|" * n + "a"), 10_000),
}


def _fields(draw: random.Random) -> Iterator[tuple[str, dict[str, Any]] | tuple[str, dict[str, Any], int]]:
    prose, echo = text(draw, _FULL // 4)[:_FULL], {"echo": True, "logprobs": 20}
    yield "negative token ids", {"prompt": [-1] * 1_390_000}
    yield "a million negative token ids", {"prompt": [-1] * 10**6}
    yield "a million token ids", {"prompt": [300] * 10**6}, 6
    yield "a million floats", {"prompt": "RAW:[" + "1e9," * 10**6 + "1]"}
    yield "empty lists", {"prompt": [[]] * 1_390_000}
    yield "many prompts", {"prompt": ["a"] * 250_000}
    yield "wrong messages", {"messages": [{"a": 1}] * 520_000}
    yield "unknown fields", {f"temperature{index}": 1 for index in range(130_000)}
    yield "a long field name", {prose: 1}
    yield "wrong biases", {"logit_bias": {f"x{index}": "y" for index in range(130_000)}}
    yield "long numbers", {"prompt": [10**399] * 10_000}
    yield "one huge number", {"seed": "RAW:" + "9" * _FULL}
    yield "deep arrays", {"prompt": "RAW:" + "[" * 100_000 + "]" * 100_000}
    yield "deep objects", {"chat_template_kwargs": "RAW:" + "{'a':" * 50_000 + "1" + "}" * 50_000}
    yield "escapes", {"prompt": '\\"\n' * (_FULL // 6)}
    for kind, content in {"words": prose, "one word": "a" * _FULL, "emoji": "😀" * (_FULL // 12)}.items():
        yield f"4 MiB of {kind}", {"prompt": content}, 6
        yield f"4 MiB of {kind}, truncated", {"prompt": content, "truncate_prompt_tokens": 100}, 6
        messages = [{"role": "user", "content": content}]
        yield f"4 MiB of {kind} in chat", {"messages": messages}, 6
        yield f"4 MiB of {kind} in chat, truncated", {"messages": messages, "truncate_prompt_tokens": 100}, 6
    yield "a crowd of large bodies", {"prompt": prose, "truncate_prompt_tokens": 100}, 100
    yield "a crowd of small wrong bodies", {"messages": [_USER] * 130 + [{"a": 1}]}, 100
    yield "the longest prompt", {"prompt": text(draw, CONTEXT - 1000)}
    yield "the longest prompt, 128 answers", {"prompt": draw.choices(range(VOCAB), k=CONTEXT - 10), "n": 128}
    yield "128 long prompts", {"prompt": [prose[:32_000]] * 128}
    yield "a long salt", {"prompt": "a", "cache_salt": prose, "n": 128}
    yield "the most messages", {"messages": [_USER] * 8192}
    yield "the most parts", {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 1024}] * 50}
    yield "the most calls", {"messages": [_called("{}")] * 8192}
    yield "large arguments", {"messages": [_called(json.dumps([[]] * 100_000))] * 10}
    yield "deep arguments", {"messages": [_called("[" * 100_000)]}
    yield "spelled special tokens", {"messages": [{"role": "user", "content": "<|end|>" * (_FULL // 7)}]}
    yield "the most spelled special tokens", {"messages": [{"role": "user", "content": "<|end|>" * 16_000}]}
    yield "nearly special tokens", {"messages": [{"role": "user", "content": "<|" * (_FULL // 2)}]}
    yield "a variable in every turn", {"messages": [_USER] * 8192, "chat_template_kwargs": {"eos_token": "a" * 10**6}}
    yield "indented tools", {"tools": _tools(1, {"a": _nested(58, [1] * 260_000)})}
    wide = _object({f"p{index}": {"type": "string", "description": prose[:40]} for index in range(20)})
    yield "128 forced tools", {"tools": _tools(128, wide), "tool_choice": "required"}
    stops = {"stop": [f"{'a' * 250}{index}" for index in range(16)], "stop_token_ids": list(range(256))}
    bias = {"logit_bias": dict.fromkeys(range(1024), -1), "repetition_penalty": 2, "top_p": 0.9}
    yield "every sampling option", {"prompt": "a", "n": 128, "max_tokens": 32, "stream": True, **stops, **bias}
    yield "the longest prompt, every option", {"prompt": text(draw, CONTEXT - 1000), "n": 128, **stops, **bias}
    yield "128 scored echoes", {"prompt": text(draw, 250), "n": 128, **echo}
    yield "128 scored echoes, streamed", {"prompt": text(draw, 250), "n": 128, "stream": True, **echo}, 4
    yield "128 long scored echoes", {"prompt": text(draw, 7700), "n": 128, **echo}
    yield "the longest scored echo", {"prompt": draw.choices(range(VOCAB), k=47_000), **echo}
    yield "the most chat logprobs", {"n": 128, "max_tokens": 370, "logprobs": True, "top_logprobs": 20}
    for name, (schema, size) in _SCHEMAS.items():
        yield name, _format(schema(size))
        yield f"{name}, forced", {"tools": _tools(1, _object({"a": {}}) | schema(size)), "tool_choice": "required"}
    yield "a crowd of costly schemas", _format(_pattern("^(.*a.{200})+$")), 16
    yield "a crowd of schemas that fill their workers", _format(_pattern("^(a{1000}){1000}$")), 16
    yield "one schema for 128 prompts", {"prompt": ["a"] * 128, **_format(wide)}


def worst_cases(seed: int, wanted: Callable[[str], bool] = bool) -> Iterator[Case]:
    """Each is as costly as its kind can be made. `wanted` chooses among their names."""
    return (_case(*row) for row in _fields(random.Random(seed)) if wanted(row[0]))


def _value(draw: random.Random, size: int) -> Any:
    count = int(size ** draw.random())
    numbers = [0, 1, -1, 2, 0.5, 1e-320, 1e308, 2**31 - 1, 2**63, -(10**399), "RAW:NaN", "RAW:1e999", True]
    texts = ["", "a", "\0", "\ud83d", "<|end|>", "{{ 7 * 7 }}", "😀", " ", "{}", "user"]
    scalar = draw.choice([None, *numbers, *texts])
    return draw.choice(
        [
            lambda: scalar,
            lambda: scalar,
            lambda: draw.choice(texts) * count,
            lambda: [scalar] * count,
            lambda: dict.fromkeys(map(str, range(count)), scalar),
            lambda: _nested(min(count, 200), scalar),
            lambda: _nested(min(count, 200), scalar, lambda inner: {"type": inner}),
        ]
    )()


def _sound(draw: random.Random, size: int) -> dict[str, Any]:
    """A request that would be answered, but for a costly schema, with a share of the optional fields."""
    schema, worst = draw.choice(list(_SCHEMAS.values()))
    schema = schema(int(min(worst, size) ** draw.random()))
    optional = {"n": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "min_tokens": 1}
    optional |= {"stop": ["a"], "stop_token_ids": [5], "logit_bias": {"7": 1}, "presence_penalty": 1, "echo": True}
    optional |= {"repetition_penalty": 2, "truncate_prompt_tokens": 9, "cache_salt": "a", "user": "a", "stream": True}
    optional |= {"ignore_eos": True, "skip_special_tokens": False, **_format(schema)}
    if draw.random() < 0.5:
        needed = {"prompt": draw.choice(["a b", [5, 6], ["a", "b"], [[5], [6]]])}
        optional |= {"logprobs": 2, "best_of": 2, "add_special_tokens": False}
    else:
        parts = {"role": "user", "name": "a", "content": [{"type": "text", "text": "a"}]}
        needed = {"messages": [parts, _called("{}"), {"role": "tool", "tool_call_id": "a", "content": "a"}]}
        optional |= {"logprobs": True, "chat_template_kwargs": {"eos_token": "a"}, "continue_final_message": True}
        if draw.random() < 0.4:
            needed |= {"tools": _tools(2, schema), "tool_choice": draw.choice(["auto", "required"])}
    return needed | dict(draw.sample(list(optional.items()), 5))


def random_cases(seed: int, count: int, size: int) -> Iterator[Case]:
    """Sound requests in which one value, at any depth, is swapped for an odd one of up to `size` items."""
    draw = random.Random(seed)
    for number in range(count):
        fields = parent = json.loads(json.dumps(_sound(draw, size)))
        path = [draw.choice(list(fields))]
        while isinstance(inner := parent[path[-1]], dict | list) and inner and draw.random() < 0.8:
            parent = inner
            path.append(draw.choice(list(inner) if isinstance(inner, dict) else range(len(inner))))
        parent[path[-1]] = _value(draw, size)
        case = _case(f"random {number} of seed {seed}, at {'.'.join(map(str, path))[:60]}", fields)
        if draw.random() < 0.05:
            cut = draw.randrange(len(case.body))
            case = case._replace(body=case.body[:cut] + draw.choice([b"", b"\xff", b'"', b"\\", b"]"]))
        yield case
