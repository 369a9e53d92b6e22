"""From a conversation to a prompt's tokens. What users wrote stays text, even if it spells a special token."""

import inspect
import json
import uuid
from copy import deepcopy
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.serve.protocol import ChatRequest, Message
from tensorrt_llm.serve.reply_parser import any_of


class ChatTemplate:
    def __init__(self, tokenizer: Any, override: str | None) -> None:
        self._tokenizer, self._override = tokenizer, override
        added = tokenizer.added_tokens_decoder.values() if tokenizer is not None else ()
        self.special_tokens = frozenset(token.content for token in added if token.special)
        self._special = any_of(self.special_tokens)
        own = getattr(tokenizer, "chat_template", None) or ""
        self.text: str = override or ("\n".join(own.values()) if isinstance(own, dict) else own)

    def render(self, request: ChatRequest) -> tuple[str, list[int]]:
        """The prompt's text and its tokens."""
        if self._tokenizer is None or not self.text:
            raise InvalidRequestError("the model has no chat template; start the server with --chat_template FILE")
        reserved = {"messages", "self", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        if taken := sorted(reserved & request.chat_template_kwargs.keys()):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {taken[0]!r}, which is no variable of the template"
            )
        if request.tools and "tools" not in self.text:
            raise InvalidRequestError("the chat template shows the model no tools; start with another --chat_template")
        stand_ins: dict[str, str] = {}
        try:
            given = {"conversation": [_as_dict(each) for each in request.messages], **request.chat_template_kwargs}
            if request.tools:
                given["tools"] = [tool.model_dump(exclude={"function": {"strict"}}) for tool in request.tools]
            text: str = self._tokenizer.apply_chat_template(
                **self._disguised(given, stand_ins),
                chat_template=self._override,
                add_generation_prompt=request.add_generation_prompt and not request.continue_final_message,
                continue_final_message=request.continue_final_message,
                tokenize=False,
            )
            text.encode()
        except (TemplateError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise InvalidRequestError(f"the chat template cannot take these messages: {error}") from error
        if not stand_ins:
            return text, self._tokenizer.encode(text, add_special_tokens=False)
        token_ids = []
        for index, part in enumerate(self._special.split(text)):
            for token, stand_in in stand_ins.items():
                part = part.replace(stand_in, token)
            token_ids += (self._tokenizer if index % 2 else self._literal_tokenizer).encode(
                part, add_special_tokens=False
            )
        return text, token_ids

    def _disguised(self, value: Any, stand_ins: dict[str, str]) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda found: stand_ins.setdefault(found[0], uuid.uuid4().hex), value)
        if isinstance(value, dict):
            return {self._disguised(key, stand_ins): self._disguised(each, stand_ins) for key, each in value.items()}
        return [self._disguised(each, stand_ins) for each in value] if isinstance(value, list) else value

    @cached_property
    def _literal_tokenizer(self) -> Any:
        """A copy, since the setting is a state of the tokenizer, which other threads use."""
        tokenizer = deepcopy(self._tokenizer)
        tokenizer.split_special_tokens = True
        return tokenizer


def text_of(message: Message) -> str:
    return message.content if isinstance(message.content, str) else "\n".join(part.text for part in message.content)


def _as_dict(message: Message) -> dict[str, Any]:
    """As templates expect it, with a call's arguments parsed."""
    result = message.model_dump(exclude_none=True, exclude={"tool_calls"})
    result |= {"content": text_of(message), "role": "system" if message.role == "developer" else message.role}
    for call in message.tool_calls:
        try:
            function = {"name": call.function.name, "arguments": json.loads(call.function.arguments or "{}")}
        except ValueError as error:
            raise ValueError(f"the arguments of tool call {call.id!r} are not JSON ({error})") from error
        result.setdefault("tool_calls", []).append({"id": call.id, "type": call.type, "function": function})
    return result
