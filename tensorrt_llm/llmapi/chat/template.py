"""From a conversation to a prompt's text. What users wrote stays text, even if it spells a special token."""

import hashlib
import inspect
import json
import re
import uuid
from functools import cached_property
from typing import Any

from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.chat.conventions import CALLING, HARMONY, THINKING, Calling, thinking_of
from tensorrt_llm.llmapi.chat.conversation import Conversation, Message, TextPart, ToolCall
from tensorrt_llm.llmapi.chat.cpu_limit import cpu_limit
from tensorrt_llm.llmapi.chat.patterns import any_of
from tensorrt_llm.llmapi.chat.probes import SHORT_ID_LENGTH, TEMPLATE_ERRORS, Probes

Segments = list[tuple[str, bool]]  # A text's pieces, each with whether it is a user's spelling of a special token.
_RENDER_SECONDS = 3  # Some templates take time quadratic in the number of messages.
_MOST_SPELLED_TOKENS = 16_384
_MOST_REPEATED_CHARACTERS = 2**23
THINKING_SWITCHES = "enable_thinking", "thinking"


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, override: str | None, tool_parser: str = "auto", reasoning_parser: str = "auto"
    ) -> None:
        self._tokenizer, self._tool_parser = tokenizer, tool_parser
        added = tokenizer.added_tokens_decoder.items() if tokenizer is not None else ()
        self.special_tokens: dict[str, int] = {token.content: at for at, token in added if token.special}
        self._special = any_of(self.special_tokens)
        own = getattr(tokenizer, "chat_template", None) or ""
        self.text: str = override or ("\n".join(own.values()) if isinstance(own, dict) else own)
        self.thinking = thinking_of(self.text) if reasoning_parser == "auto" else THINKING.get(reasoning_parser)
        self._override, self._probes = override, Probes(self.text, self._render)

    def _render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages, chat_template=self._override, tokenize=False, **variables
        )
        return text

    @property
    def calling(self) -> Calling | None:
        return CALLING.get(self._tool_parser) or self._probes.calling

    def render(self, conversation: Conversation) -> Segments:
        self._check(conversation)
        stand_ins, last = _StandIns(self._special), conversation.messages[-1]
        continued: bool | str = conversation.continue_final_message
        if continued and last.thought and not last.text and "reasoning_content" in self.text:
            continued = "reasoning_content"
        try:
            with cpu_limit(_RENDER_SECONDS):
                messages = [self._as_dict(each, stand_ins) for each in conversation.messages]
                variables = stand_ins.put_into(self._variables(conversation))
                if conversation.tools and "tools" not in self.text:
                    messages = self._with_tools(messages, variables.pop("tools"))
                text = self._render(
                    messages,
                    **variables,
                    add_generation_prompt=conversation.add_generation_prompt and not continued,
                    continue_final_message=continued,
                )
            text.encode()
        except TimeoutError as error:
            raise InvalidRequestError(
                f"the chat template takes over {_RENDER_SECONDS} s for this request; send fewer messages or tools"
            ) from error
        except InvalidRequestError:
            raise
        except TEMPLATE_ERRORS as error:
            raise InvalidRequestError(f"the chat template cannot take these messages: {error}") from error
        return stand_ins.segments(text)

    def _with_tools(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """DeepSeek's templates write calls, but leave it to the system message to list the tools."""
        assert self.calling
        has_system = messages[0]["role"] == "system" and isinstance(messages[0]["content"], str)
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.calling.syntaxes[0].write([("FUNCTION", {"KEY": "VALUE"})])
        lead = f"{messages[0]['content']}\n\n" if has_system else ""
        text = f"{lead}You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
        return [{"role": "system", "content": text}, *messages[has_system:]]

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if effort := conversation.reasoning_effort:
            variables = {"reasoning_effort": effort} | dict.fromkeys(THINKING_SWITCHES, effort != "none")
        if conversation.tools:
            variables["tools"] = [tool.model_dump(exclude={"function": {"strict"}}) for tool in conversation.tools]
        if conversation.documents:
            variables["documents"] = conversation.documents
        return variables | conversation.chat_template_kwargs

    def _as_dict(self, message: Message, stand_ins: "_StandIns") -> dict[str, Any]:
        """As templates expect it."""
        role, thought = "system" if message.role == "developer" else message.role, message.thought
        result: dict[str, Any] = {"role": role, "content": self._content(message, role)}
        result |= {"name": message.name} if message.name else {}
        result |= {"tool_call_id": self._call_id(message.tool_call_id)} if message.tool_call_id else {}
        if thought and self.thinking and self.thinking.in_content and self._probes.takes_parts(role):
            result["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message.text}]
        elif thought and message.tool_calls and self.thinking is HARMONY:  # Beside a call, it takes only one of them.
            result |= {"reasoning_content": f"{thought}\n\n{message.text}".strip(), "content": ""}
        elif thought:
            result["reasoning_content"] = thought
        if message.tool_calls:
            result["tool_calls"] = list(map(self._call, message.tool_calls))
        result = dict(stand_ins.put_into(result))
        if message.tool_calls and not self._probes.writes_calls and self.calling:  # The model must see what it called.
            calls = [(each["function"]["name"], each["function"]["arguments"]) for each in result["tool_calls"]]
            written = self.calling.syntaxes[0].write(calls)
            result["content"] = "\n".join(filter(None, (stand_ins.put_into(message.text), written)))
        return result

    def _content(self, message: Message, role: str) -> Any:
        parts = message.content
        if isinstance(parts, str):
            return parts if self._probes.takes_text(role) else [{"type": "text", "text": parts}]
        if not (parts and self._probes.takes_parts(role)) and all(isinstance(part, TextPart) for part in parts):
            return message.text if self._probes.takes_text(role) else [{"type": "text", "text": message.text}]
        return [part.model_dump() if isinstance(part, TextPart) else {"type": "image"} for part in parts]

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.function.arguments
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        return {
            "id": self._call_id(call.id),
            "type": call.type,
            "function": {"name": call.function.name, "arguments": parsed},
        }

    def _call_id(self, given: str) -> str:
        if not self._probes.wants_short_ids or (len(given) == SHORT_ID_LENGTH and given.isalnum()):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:SHORT_ID_LENGTH]

    def _check(self, conversation: Conversation) -> None:
        if self._tokenizer is None or not self.text:
            raise InvalidRequestError("the model has no chat template; start the server with --chat_template FILE")
        variables = conversation.chat_template_kwargs
        if taken := sorted(self._reserved & variables.keys()):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {taken[0]!r}, which is no variable of the template",
                param="chat_template_kwargs",
            )
        if conversation.tools and "tools" not in self.text and not (self._probes.names_calls and self.calling):
            raise InvalidRequestError(
                "the chat template shows the model no tools; for a model that marks turns with <|im_start|>, start "
                "with --chat_template chatml_tools, and for another write a template after that one",
                param="tools",
            )
        if conversation.documents and "documents" not in self.text:
            raise InvalidRequestError("the chat template shows no documents; put them in a message", param="documents")
        # A template may write a variable, such as eos_token, once for each of these.
        calls = sum(len(message.tool_calls) for message in conversation.messages)
        turns, size = len(conversation.messages) + calls + len(conversation.tools), len(str(variables))
        if turns * size > _MOST_REPEATED_CHARACTERS:
            raise InvalidRequestError(
                f"chat_template_kwargs has {size:,} characters but with {turns:,} messages, calls and tools the limit "
                f"is {_MOST_REPEATED_CHARACTERS // turns:,}; put long text in a message",
                param="chat_template_kwargs",
            )

    @cached_property
    def _reserved(self) -> set[str]:
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {"messages", "self", *parameters} - {"documents"}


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
