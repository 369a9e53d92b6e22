"""What a chat template can take, and how it writes a tool call. It is found out by rendering short conversations."""

import json
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateError

from tensorrt_llm.llmapi.chat.conventions import CALLING, Calling
from tensorrt_llm.llmapi.chat.conversation import Function
from tensorrt_llm.llmapi.chat.events import as_message
from tensorrt_llm.llmapi.chat.parser import ReplyFormat, ReplyParser
from tensorrt_llm.llmapi.chat.scanner import SpecialTokens

TEMPLATE_ERRORS = TemplateError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError
SHORT_ID_LENGTH = 9
_QUESTION, _FIRST, _SECOND, _NAME = "Zq0", "Zq1", "Zq2", "zq3"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": ""}}}
_FUNCTION = {"name": _NAME, "description": "", "parameters": _PARAMETERS}
_ARGUMENTS = {"key": _FIRST}


class Probes:
    """Any thread may use it."""

    def __init__(self, template: str, render: Callable[..., str]) -> None:
        self._template, self._render = template, render
        self.takes_parts, self.takes_text = cache(self._takes_parts), cache(self._takes_text)

    def _takes_parts(self, role: str) -> bool:
        """Some templates would write a list as Python does."""
        text = self._with_content(role, [{"type": "text", "text": word} for word in (_FIRST, _SECOND)])
        return _FIRST in text and _SECOND in text and not any(f"{mark}{_FIRST}{mark}}}" in text for mark in "'\"")

    def _takes_text(self, role: str) -> bool:
        """Some templates for images drop a message whose content is a string, or fail on it."""
        return _FIRST in self._with_content(role, _FIRST) or not self.takes_parts(role)

    @cached_property
    def wants_short_ids(self) -> bool:
        return not self._call("i" * 30) and bool(self._call())

    @cached_property
    def writes_calls(self) -> bool:
        return _FIRST in (text := self._call()) or not text

    @cached_property
    def names_calls(self) -> bool:
        return _NAME in self._call()

    @cached_property
    def calling(self) -> Calling | None:
        """The convention by which the template's own call reads back. If it writes none, its instructions tell."""
        if not self.names_calls:
            return next((row for row in CALLING.values() if row.telltale and row.telltale in self._template), None)
        text = self._call()
        fitting = [row for row in CALLING.values() if self._reads_back(row, text)]
        fitting = [row for row in fitting if self._reads_back(Calling(row.syntaxes[:1]), text)] or fitting
        exact = (row for row in fitting if row.syntaxes[0].write([(_NAME, _ARGUMENTS)]) in text)
        return next(exact, fitting[0] if fitting else None)

    def _reads_back(self, calling: Calling, text: str) -> bool:
        if not calling.syntaxes[0].opening:  # Such a call begins the turn.
            header = self._rendered([{"role": "user", "content": _QUESTION}], add_generation_prompt=True)
            text = text.removeprefix(header.rpartition(_QUESTION)[2])
        functions = {_NAME: Function.model_validate(_FUNCTION)}
        parser = ReplyParser(ReplyFormat(SpecialTokens((), ()), None, calling, functions))
        calls = as_message(parser.feed(text) + parser.finish()).get("tool_calls", ())
        return [json.loads(call["function"]["arguments"]) for call in calls] == [_ARGUMENTS]

    def _call(self, call_id: str = "i" * SHORT_ID_LENGTH) -> str:
        """What follows the question."""
        return self._rendered(_up_to_a_call(call_id), tools=[{"type": "function", "function": _FUNCTION}]).rpartition(
            _QUESTION
        )[2]

    def _with_content(self, role: str, content: Any) -> str:
        question, message = {"role": "user", "content": _QUESTION}, {"role": role, "content": content}
        if role == "tool":
            return self._rendered([*_up_to_a_call(), message | {"tool_call_id": "i" * SHORT_ID_LENGTH}])
        if role != "user" and not self.takes_text("user"):
            question["content"] = [{"type": "text", "text": _QUESTION}]  # type: ignore[assignment]
        return self._rendered({"system": [message, question], "user": [message]}.get(role, [question, message]))

    def _rendered(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Empty if the template refuses them."""
        try:
            return self._render(messages, **variables)
        except TEMPLATE_ERRORS:
            return ""


def _up_to_a_call(call_id: str = "i" * SHORT_ID_LENGTH) -> list[dict[str, Any]]:
    call = {"id": call_id, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    return [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": "", "tool_calls": [call]}]
