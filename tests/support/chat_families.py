"""A small chat template for each convention. They share a frame, and differ in how the assistant's turn is written."""

from typing import NamedTuple

from tests.support.models import save_tiny
from tests.support.server import byte_tokenizer

END = "<|stop|>"
_FRAME = (
    "{% macro value(x) %}{{ x if x is string else x | tojson }}{% endmacro %}"
    "{% macro object(c, key) %}{{ {'name': c.function.name, key: c.function.arguments} | tojson }}{% endmacro %}"
    "{% macro nested(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, v in x | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ nested(v) }}{% endfor %}{{ '}' }}"
    "{% elif x is sequence %}[{% for v in x %}{{ ',' if not loop.first }}{{ nested(v) }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
    "{{ tools | tojson if tools }}{{ documents | tojson if documents }}{{ reasoning_effort }}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role != 'assistant' %}:{{ m.content }}{% else %}"
    "{% set calls = m.tool_calls or [] %}{% set thought = m.reasoning_content %}TURN{% endif %}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistantOPENING{% endif %}"
)
_THINK = "{% if thought %}<think>{{ '\n' ~ thought ~ '\n' }}</think>{{ '\n\n' }}{% endif %}{{ m.content }}"
_OPEN_THINK = "<think>{{ thought or '' }}</think>{{ m.content }}"
_DEEPSEEK = (
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)


class Family(NamedTuple):
    turn: str
    special: tuple[str, ...] = ()
    opening: str = ""
    reasons: bool = True
    mixes: bool = True  # A turn may have text and several calls.

    @property
    def template(self):
        return _FRAME.replace("TURN", self.turn).replace("OPENING", self.opening)

    def tokenizer(self):
        tokenizer = byte_tokenizer(special=(END, *self.special), template=self.template)
        tokenizer.eos_token = END
        return tokenizer

    def save(self, folder):
        (tokenizer := self.tokenizer()).save_pretrained(folder)
        settings = {"vocab_size": 272, "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 4096}
        return save_tiny(folder, "llama", head_dim=32, num_hidden_layers=1, **settings)


def _each(call, separator=""):
    return "{% for c in calls %}{{ " + repr(separator) + " if not loop.first }}" + call + "{% endfor %}"


def _run(opening, call, closing, separator=""):
    return "{% if calls %}" + opening + _each(call, separator) + closing + "{% endif %}"


def _pairs(pair):
    return "{% for k, v in c.function.arguments.items() %}" + pair + "{% endfor %}"


_NAME, _JSON, _LINE = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}", "{{ '\n' }}"
_OBJECT, _VALUE = "{{ object(c, 'arguments') }}", "{{ value(v) }}"
_SHORT_ID = "{{ raise_exception('nine characters, please') if c.id | length != 9 }}"
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '[THINK]' ~ p.thinking ~ '[/THINK]' }}{% endfor %}{% endif %}"
)


def _glm(gap):
    pair = "<arg_key>{{ k }}</arg_key>" + f"{gap}<arg_value>{_VALUE}</arg_value>{gap}"
    return _each(f"<tool_call>{_NAME}{gap}{_pairs(pair)}</tool_call>")


def _dsml(block):
    pair = (
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
        + f"{_VALUE}</｜DSML｜parameter>{_LINE}"
    )
    call = f'<｜DSML｜invoke name="{_NAME}">{_LINE}{_pairs(pair)}</｜DSML｜invoke>{_LINE}'
    return Family(
        _OPEN_THINK + _run(f"<｜DSML｜{block}>{_LINE}", call, f"</｜DSML｜{block}>"), ("｜DSML｜",), "<think>"
    )


def _deepseek(call, separator):
    first, begin, _, end, last = _DEEPSEEK
    return Family(_OPEN_THINK + _run(first, begin + call + end, last, separator), _DEEPSEEK, "<think>")


_QWEN_PAIR = "<parameter={{ k }}>" + f"{_LINE}{_VALUE}{_LINE}</parameter>{_LINE}"
FAMILIES = {
    "hermes": Family(_THINK + _each(f"{_LINE}<tool_call>{_LINE}{_OBJECT}{_LINE}</tool_call>")),
    "qwen3_coder": Family(
        _THINK
        + _each(f"{_LINE}<tool_call>{_LINE}<function={_NAME}>{_LINE}{_pairs(_QWEN_PAIR)}</function>{_LINE}</tool_call>")
    ),
    "llama3": Family("{{ m.content }}" + _each("{{ object(c, 'parameters') }}"), reasons=False, mixes=False),
    "mistral": Family(
        _PARTS + _each(f"{_SHORT_ID}[TOOL_CALLS]{_NAME}[ARGS]{_JSON}"),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "mistral_list": Family(
        "{{ m.content }}" + _run("[TOOL_CALLS][", _SHORT_ID + _OBJECT, "]", ", "), ("[TOOL_CALLS]",), reasons=False
    ),
    # Like Granite 3's, it asks for calls but writes none.
    "granite": Family("{# Call with <|tool_call|> #}{{ m.content }}", ("<|tool_call|>",), reasons=False),
    "glm4": Family(
        _THINK + _glm(_LINE), ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    ),
    "glm47": Family(_OPEN_THINK + _glm(""), opening="<think>"),
    "deepseek_v3": _deepseek(f"function<｜tool▁sep｜>{_NAME}{_LINE}```json{_LINE}{_JSON}{_LINE}```", "\n"),
    "deepseek_v31": _deepseek(f"{_NAME}<｜tool▁sep｜>{_JSON}", ""),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "gemma4": Family(
        "{% if thought %}<|channel>thought{{ '\n' ~ thought ~ '\n' }}<channel|>{% endif %}"
        + _each("<|tool_call>call:" + _NAME + "{{ nested(c.function.arguments) }}<tool_call|>")
        + "{{ m.content }}",
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "harmony": Family(
        "{% if thought %}<|channel|>analysis<|message|>{{ thought }}<|end|><|start|>assistant{% endif %}"
        + _each(f"<|channel|>commentary to=functions.{_NAME} <|constrain|>json<|message|>{_JSON}")
        + "{% if not calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        ("<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
        mixes=False,
    ),
}
