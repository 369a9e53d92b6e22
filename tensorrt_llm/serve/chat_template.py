"""From a conversation to a prompt's tokens. What users wrote stays text, even if it spells a special token."""

import inspect
import re
import uuid
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from tensorrt_llm._torch.engine import Engine
from tensorrt_llm._torch.loading.vision import Picture
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.images import expanded_text
from tensorrt_llm.serve.bodies import Limits, count_values, parse_counted
from tensorrt_llm.serve.chat_encoder import ChatEncoder
from tensorrt_llm.serve.cpu_limit import cpu_limit
from tensorrt_llm.serve.protocol import ChatRequest, Message, TextPart
from tensorrt_llm.serve.reply_parser import any_of

_RENDER_SECONDS = 3  # Some templates take time quadratic in the number of messages.
_MOST_SPELLED_TOKENS = 16_384
_MOST_REPEATED_CHARACTERS = 2**23
_TEMPLATE_ERRORS = TemplateError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


class ChatTemplate:
    def __init__(self, engine: Engine, override: str | None, limits: Limits) -> None:
        tokenizer, self._encoder = engine.tokenizer, ChatEncoder(engine)
        self._tokenizer, self._override, self._limits = tokenizer, override, limits
        added = tokenizer.added_tokens_decoder.values() if tokenizer is not None else ()
        self.special_tokens = frozenset(token.content for token in added if token.special)
        self._special = any_of(self.special_tokens)
        self._vision = engine.model.vision
        if not override and tokenizer is not None:
            self._override = self._vision.chat_template()
        own = getattr(tokenizer, "chat_template", None) or ""
        self.text: str = self._override or ("\n".join(own.values()) if isinstance(own, dict) else own)

    def render(self, request: ChatRequest, pictures: Sequence[Picture] = ()) -> tuple[str, Sequence[int]]:
        """The prompt's text and its tokens, or those that the request gives in their place."""
        self._check(request)
        stand_ins = _StandIns(self._special)
        given = {
            "conversation": [_as_dict(each, self._reads_only_parts) for each in request.messages],
            **request.chat_template_kwargs,
        }
        if request.tools:
            given["tools"] = [tool.model_dump(exclude={"function": {"strict"}}) for tool in request.tools]
        given = stand_ins.put_into(given)
        try:
            with cpu_limit(_RENDER_SECONDS):
                text: str = self._tokenizer.apply_chat_template(
                    **given,
                    chat_template=self._override,
                    add_generation_prompt=request.add_generation_prompt and not request.continue_final_message,
                    continue_final_message=request.continue_final_message,
                    tokenize=False,
                )
            text.encode()
        except TimeoutError as error:
            raise InvalidRequestError(
                f"the chat template takes over {_RENDER_SECONDS} s for this request; send fewer messages or tools"
            ) from error
        except _TEMPLATE_ERRORS as error:
            raise InvalidRequestError(f"the chat template cannot take these messages: {error}") from error
        if request.prompt_token_ids:
            return text, request.prompt_token_ids
        segments = stand_ins.segments(text)
        if pictures:
            own = ["" if is_spelled else piece for piece, is_spelled in segments]
            expanded = expanded_text(own, pictures, self._vision.processor.image_token)
            segments = [each if each[1] else (piece, False) for each, piece in zip(segments, expanded, strict=True)]
        return text, self._encoder.encode(segments, request.truncate_prompt_tokens)

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Some templates for images drop a message whose content is a string, or fail on it."""
        if self._vision.family is None:
            return False
        word, chat = uuid.uuid4().hex, partial(self._tokenizer.apply_chat_template, chat_template=self._override)
        try:
            return word not in chat([{"role": "user", "content": word}], tokenize=False)
        except _TEMPLATE_ERRORS:
            return True

    def _check(self, request: ChatRequest) -> None:
        if self._tokenizer is None or not self.text:
            raise InvalidRequestError("the model has no chat template; start the server with --chat_template FILE")
        if taken := sorted(self._reserved & request.chat_template_kwargs.keys()):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {taken[0]!r}, which is no variable of the template",
                param="chat_template_kwargs",
            )
        if request.tools and "tools" not in self.text:
            raise InvalidRequestError(
                "the chat template shows the model no tools; start with another --chat_template", param="tools"
            )
        calls = [call for message in request.messages for call in message.tool_calls]
        if calls:
            arguments = b",".join(_utf8(call.function.arguments) for call in calls)
            self._limits.check(count_values(arguments, self._limits, "the calls' JSON"), 0, "the calls' JSON")
        # A template may write a variable, such as eos_token, once for each of these.
        turns, size = len(request.messages) + len(calls) + len(request.tools), len(str(request.chat_template_kwargs))
        if turns * size > _MOST_REPEATED_CHARACTERS:
            raise InvalidRequestError(
                f"chat_template_kwargs has {size:,} characters but with {turns:,} messages, calls and tools the limit "
                f"is {_MOST_REPEATED_CHARACTERS // turns:,}; put long text in a message",
                param="chat_template_kwargs",
            )

    @cached_property
    def _reserved(self) -> set[str]:
        return {"messages", "self", *inspect.signature(self._tokenizer.apply_chat_template).parameters}


class _StandIns:
    """While the template runs, a random word stands for each special token that a user spelled."""

    def __init__(self, special: re.Pattern[str]) -> None:
        self._special, self._prefix = special, uuid.uuid4().hex[:16]
        self._spelled: dict[str, str] = {}  # By their stand-ins.

    def put_into(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(self._stand_in, value)
        if isinstance(value, dict):
            return {self.put_into(key): self.put_into(each) for key, each in value.items()}
        return [self.put_into(each) for each in value] if isinstance(value, list) else value

    def segments(self, text: str) -> list[tuple[str, bool]]:
        """Each piece of the text, and whether it is a user's spelling of a special token."""
        if not self._spelled:
            return [(text, False)]
        pieces = re.split(f"({self._prefix}[0-9]{{5}})", text)
        return [(self._spelled.get(piece, piece), piece in self._spelled) for piece in pieces if piece]

    def _stand_in(self, found: re.Match[str]) -> str:
        if len(self._spelled) == _MOST_SPELLED_TOKENS:
            raise InvalidRequestError(
                f"the request's text spells special tokens, such as {found[0]!r}, over {_MOST_SPELLED_TOKENS:,} times; "
                "remove them"
            )
        stand_in = f"{self._prefix}{len(self._spelled):05}"
        self._spelled[stand_in] = found[0]
        return stand_in


def text_of(message: Message) -> str:
    content = message.content
    return content if isinstance(content, str) else "\n".join(x.text for x in content if isinstance(x, TextPart))


def _utf8(text: str) -> bytes:
    """Half a surrogate pair is passed on, for the parser to refuse."""
    return text.encode(errors="surrogatepass")


def _as_dict(message: Message, in_parts: bool) -> dict[str, Any]:
    """As templates expect it, with a call's arguments parsed."""
    result = message.model_dump(exclude_none=True, exclude={"tool_calls"})
    result |= {"content": text_of(message), "role": "system" if message.role == "developer" else message.role}
    if not isinstance(message.content, str) and not all(isinstance(part, TextPart) for part in message.content):
        result["content"] = [x.model_dump() if isinstance(x, TextPart) else {"type": "image"} for x in message.content]
    elif in_parts:
        result["content"] = [{"type": "text", "text": result["content"]}]
    for call in message.tool_calls:
        text, what = _utf8(call.function.arguments or "{}"), f"the arguments field of tool call {call.id[:100]!r}"
        function = {"name": call.function.name, "arguments": parse_counted(text, what)}
        result.setdefault("tool_calls", []).append({"id": call.id, "type": call.type, "function": function})
    return result
