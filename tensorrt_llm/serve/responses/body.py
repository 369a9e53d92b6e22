"""The body of POST /v1/responses, and the conversation that it stands for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.chat.body import Body, ByShape, Items, One, Several, at_most, by_type
from tensorrt_llm.llmapi.chat.conversation import CACHE_HINTS, Effort
from tensorrt_llm.serve.protocol import WITHOUT_EFFECT, ChatRequest, Positive, TranslatedRequest
from tensorrt_llm.serve.validation import checked

Fields = dict[str, Any]


class _Part(Body):
    ignored = ("type", *CACHE_HINTS, "annotations", "logprobs", "parsed", "detail")


class Text(_Part):
    text: str


class Image(_Part):
    image_url: str


if TYPE_CHECKING:
    Part = Text | Image
else:
    Part = by_type("a part", input_text=Text, output_text=Text, text=Text, input_image=Image)
Content = Annotated[One[str] | Several[Items[Part]], ByShape, at_most(1024)]


class _Item(Body):
    ignored = ("type", "id", "status", "phase", "parsed_arguments", "encrypted_content")


class Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Thought(_Item):
    content: Items[Text] = []
    summary: Items[Text] = []


class Call(_Item):
    call_id: str
    name: str
    arguments: str


class CallOutput(_Item):
    call_id: str
    output: Content
    name: str | None = None


if TYPE_CHECKING:
    Item = Message | Thought | Call | CallOutput
else:
    Item = by_type(
        "an item", "message", message=Message, reasoning=Thought, function_call=Call, function_call_output=CallOutput
    )


class Function(Body):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: Literal[False] = Field(False, exclude=True)


class NamedFunction(Body):
    type: Literal["function"]
    name: str


class Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None  # It is followed either way.


class TextConfig(Body):
    format: Format = Format(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningConfig(Body):
    ignored = ("summary", "generate_summary")  # The reply has the reasoning itself.
    effort: Effort | None = None


class Earlier(Body):
    """A stored response's conversation, which a front has fetched from the server that has it."""

    messages: Annotated[Items[Fields], at_most(8192)]
    id: str


def _no_logprobs(name: str) -> str:
    if name.endswith("logprobs"):
        raise ValueError("this route gives no logprobs; use /v1/chat/completions")
    return name


class ResponsesRequest(TranslatedRequest):
    ignored = (*(set(WITHOUT_EFFECT) - {"metadata"}), "stream_options", "max_tool_calls")
    input: Annotated[One[str] | Several[Items[Item]], ByShape, at_most(8192)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    previous_response_id: str | None = None
    earlier: Annotated[Items[Earlier], at_most(4)] = []
    store: bool = True
    metadata: dict[str, Any] = {}
    tools: Annotated[Items[Function], at_most(128)] = []
    tool_choice: Annotated[
        One[Literal["none", "auto", "required"]] | Annotated[NamedFunction, Tag("<object>")],
        Discriminator(lambda value: "<object>" if isinstance(value, dict) else "<one>"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Items[Annotated[str, AfterValidator(_no_logprobs)]] = []
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def conversation(self, earlier: list[Fields]) -> list[Fields]:
        """Without the instructions, which hold for one response only."""
        messages: list[Fields] = []
        for item in [Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            add_item(messages, item)
        return earlier + messages

    def as_chat(self, conversation: list[Fields]) -> ChatRequest:
        choice, form, messages = self.tool_choice, self.text.format, list(conversation)
        system = [self.instructions] if self.instructions else []
        # Many templates take only one system message.
        while (
            messages
            and messages[0].get("role") in ("system", "developer")
            and isinstance(messages[0].get("content"), str)
        ):
            system.append(messages.pop(0)["content"])
        schema = {"schema": form.schema_} if form.type == "json_schema" else None
        fields = {
            "messages": [{"role": "system", "content": "\n\n".join(system)}] * bool(system) + messages,
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": {"type": form.type, "json_schema": schema},
        }
        return checked(ChatRequest, self.shared_fields() | fields)


def add_item(messages: list[Fields], item: Item) -> None:
    """The assistant's reasoning, text and calls are items of their own, and together one message."""
    if isinstance(item, CallOutput):
        return messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
    if isinstance(item, Message) and item.role != "assistant":
        return messages.append({"role": item.role, "content": _content(item.content)})
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
    message = messages[-1]
    if isinstance(item, Call):
        function = {"name": item.name, "arguments": item.arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
        return None
    name, parts = (
        ("content", item.content) if isinstance(item, Message) else ("reasoning_content", item.content or item.summary)
    )
    if not isinstance(text := _content(parts), str):
        raise InvalidRequestError("an assistant's message has an image; put it in a user's", param="input")
    message[name] += "\n" * bool(message[name] and text) + text
    return None


def _content(parts: str | Sequence[Text | Image]) -> str | list[Fields]:
    if isinstance(parts, str):
        return parts
    if all(isinstance(each, Text) for each in parts):
        return "\n".join(each.text for each in parts if isinstance(each, Text))
    return [
        {"type": "text", "text": x.text} if isinstance(x, Text) else {"type": "image_url", "image_url": x.image_url}
        for x in parts
    ]
