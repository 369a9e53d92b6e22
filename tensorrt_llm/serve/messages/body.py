"""The body of POST /v1/messages, and the conversation that it stands for."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from tensorrt_llm.llmapi.chat.body import Body, ByShape, Items, One, Several, at_most, by_type
from tensorrt_llm.llmapi.chat.conversation import Effort
from tensorrt_llm.llmapi.chat.template import THINKING_SWITCHES
from tensorrt_llm.serve.protocol import WITHOUT_EFFECT, ChatRequest, Positive, TranslatedRequest
from tensorrt_llm.serve.validation import checked


class _Block(Body):
    ignored = ("type", "cache_control", "citations", "caller", "signature", "parsed_output")


class Text(_Block):
    text: str

    def part(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


class Source(Body):
    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class Image(_Block):
    source: Source

    def part(self) -> dict[str, Any]:
        source = self.source
        url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
        return {"type": "image_url", "image_url": url}


class PlainText(Body):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class Document(Body):
    ignored = ("type", "cache_control")
    source: PlainText
    title: str = ""
    context: str = ""

    def part(self) -> dict[str, Any]:
        return {"type": "text", "text": "\n\n".join(filter(None, (self.title, self.context, self.source.data)))}


class Thought(_Block):
    thinking: str


class ToolUse(_Block):
    id: str
    name: str
    input: dict[str, Any]


if TYPE_CHECKING:
    Shown = Text | Image | Document
    SystemBlock = Text
else:
    Shown = by_type("a block", text=Text, image=Image, document=Document)
    SystemBlock = by_type("a block", text=Text)


class ToolResult(_Block):
    tool_use_id: str
    content: Annotated[One[str] | Several[Items[Shown]], ByShape, at_most(1024)] = ""
    is_error: bool = False

    def message(self) -> dict[str, Any]:
        parts = [Text(text=self.content)] if isinstance(self.content, str) else self.content
        content = _content([Text(text="Error:")] * self.is_error + list(parts))
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


if TYPE_CHECKING:
    Block = Shown | Thought | ToolUse | ToolResult
else:
    Block = by_type(
        "a block", text=Text, image=Image, document=Document, thinking=Thought, tool_use=ToolUse, tool_result=ToolResult
    )


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[One[str] | Several[Items[Block]], ByShape, at_most(1024)]


class Tool(Body):
    ignored = ("cache_control", "eager_input_streaming")
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    ignored = ("display",)
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Positive | None = None


class Format(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: Format | None = None


class KeepThinking(Body):
    """The one edit that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Body):
    edits: Items[KeepThinking] = []


class CountRequest(TranslatedRequest):
    ignored = (*WITHOUT_EFFECT, "inference_geo", "speed")
    messages: Annotated[Items[Turn], Field(min_length=1), at_most(8192)]
    system: Annotated[One[str] | Several[Items[SystemBlock]], ByShape, at_most(1024)] = ""
    max_tokens: Positive | None = None
    stop_sequences: Annotated[Items[str], at_most(16)] = []
    tools: Annotated[Items[Tool], at_most(128)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement | None = None

    def as_chat(self) -> ChatRequest:
        system = [Turn(role="system", content=self.system)] if self.system else []
        messages = list(_messages(system + self.messages))
        choice, thinking, output = self.tool_choice, self.thinking, self.output_config
        switches = dict.fromkeys(THINKING_SWITCHES, thinking.type != "disabled") if thinking else {}
        schema = output.format and {"type": "json", "schema": output.format.schema_}
        fields = {
            "messages": messages,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [
                {
                    "function": {
                        "name": x.name,
                        "description": x.description,
                        "parameters": x.input_schema,
                        "strict": x.strict,
                    }
                }
                for x in self.tools
            ],
            "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": output.effort,
            "thinking_token_budget": thinking and thinking.budget_tokens,
            "chat_template_kwargs": switches | (self.chat_template_kwargs or {}),
            "response_format": schema,
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
        }
        return checked(ChatRequest, self.shared_fields() | fields)


class MessagesRequest(CountRequest):
    max_tokens: Positive


def _messages(turns: list[Turn]) -> Iterator[dict[str, Any]]:
    """Neighbouring turns of one role are one turn. Each tool result is a message, ahead of the rest of its turn."""
    for role, run in groupby(turns, lambda turn: turn.role):
        blocks = [
            x for turn in run for x in ([Text(text=turn.content)] if isinstance(turn.content, str) else turn.content)
        ]
        results = [each.message() for each in blocks if isinstance(each, ToolResult)]
        yield from results
        if len(results) < len(blocks):
            yield {
                "role": role,
                "content": _content([each for each in blocks if isinstance(each, Text | Image | Document)]),
                "reasoning_content": "\n".join(each.thinking for each in blocks if isinstance(each, Thought)),
                "tool_calls": [
                    {"id": each.id, "function": {"name": each.name, "arguments": each.input}}
                    for each in blocks
                    if isinstance(each, ToolUse)
                ],
            }


def _content(blocks: Sequence[Text | Image | Document]) -> str | list[dict[str, Any]]:
    parts = [each.part() for each in blocks]
    return parts if any(isinstance(each, Image) for each in blocks) else "\n".join(each["text"] for each in parts)
