"""A conversation, in the shape of Chat Completions. The other protocols are translated to it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from tensorrt_llm.llmapi.chat.body import Body, ByShape, Items, One, Several, at_most

CACHE_HINTS = "cache_control", "prompt_cache_breakpoint"  # Every prefix is cached anyway.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _text_or_image(part: object) -> object:
    if isinstance(part, dict) and any(word in str(part.get("type"))[:100] for word in ("audio", "video")):
        raise ValueError(f"a part is of type {str(part['type'])[:100]!r}, but audio and video are not supported")
    return part


class TextPart(Body):
    ignored = CACHE_HINTS
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"  # The model's processor chooses the size.


class ImagePart(Body):
    ignored = CACHE_HINTS
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda x: {"url": x} if isinstance(x, str) else x)]


ContentPart = Annotated[
    Annotated[TextPart, Tag("<text>")] | Annotated[ImagePart, Tag("<image>")],
    Discriminator(lambda x: "<image>" if isinstance(x, dict) and x.get("type") == "image_url" else "<text>"),
    BeforeValidator(_text_or_image),
]


class FunctionCall(Body):
    ignored = ("parsed_arguments",)
    name: str
    arguments: str | dict[str, Any]  # A JSON object, as text or parsed.


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0  # Where it stood in a stream.


class Message(Body):
    ignored = (*CACHE_HINTS, "annotations", "parsed")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[One[str] | Several[Items[ContentPart]], ByShape, at_most(1024)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it.
    tool_calls: Annotated[Items[ToolCall], at_most(1024)] = []
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "\n".join(x.text for x in content if isinstance(x, TextPart))

    @property
    def thought(self) -> str:
        return self.reasoning_content or self.reasoning or ""


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Body):
    ignored = CACHE_HINTS
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class Conversation(Body):
    messages: Annotated[Items[Message], Field(min_length=1), at_most(8192)]
    tools: Annotated[Items[Tool], at_most(128)] = []
    tool_choice: Annotated[
        One[Literal["none", "auto", "required"]] | Annotated[NamedTool, Tag("<object>")],
        Discriminator(lambda value: "<object>" if isinstance(value, dict) else "<one>"),
    ] = "auto"
    parallel_tool_calls: bool = True
    documents: Annotated[Items[dict[str, Any]], at_most(1024)] = []
    reasoning_effort: Effort | None = None
    thinking_token_budget: Annotated[int, Field(ge=0)] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def image_urls(self) -> list[str]:
        parts = (part for each in self.messages if not isinstance(each.content, str) for part in each.content)
        return [part.image_url.url for part in parts if isinstance(part, ImagePart)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable_functions(self) -> dict[str, Function]:
        choice = self.tool_choice
        functions = {} if choice == "none" else {tool.function.name: tool.function for tool in self.tools}
        return {name: x for name, x in functions.items() if isinstance(choice, str) or name == choice.function.name}
