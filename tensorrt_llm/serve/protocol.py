"""The bodies of requests. A field that is not here is refused, and null stands for a field's default."""

import base64
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetPydanticSchema,
    Tag,
    model_validator,
)
from pydantic_core import PydanticCustomError

from tensorrt_llm.config.disaggregation import DisaggregatedParams
from tensorrt_llm.errors import unknown_name

T = TypeVar("T")
_MOST_LOGPROBS = 20
_MOST_NAMED_FIELDS = 5  # In the error about unknown ones.


def _at_most(limit: int) -> BeforeValidator:
    """pydantic's max_length may validate every item before it looks at their number."""

    def check(value: object) -> object:
        if isinstance(value, list | dict) and len(value) > limit:
            raise ValueError(f"it has {len(value):,} items but the limit is {limit:,}; send fewer")
        return value

    return BeforeValidator(check)


def _packed(token_ids: list[int]) -> Sequence[int]:
    return array("i", token_ids)


def _shape(value: object) -> str:
    return "<list>" if isinstance(value, list) else "<one>"


def _prompt_shape(value: object) -> str:
    if not isinstance(value, list):
        return "<one>"
    return "<texts>" if isinstance(value[0], str) else "<lists>" if isinstance(value[0], list) else "<list>"


def _has_a_prompt(value: object) -> object:
    if value == []:
        raise ValueError("the prompt is empty; give at least one token")
    return value


def _no_path(path: str) -> str:
    if path:
        raise ValueError("a client cannot name a path; the server offers the adapters of its --lora_modules")
    return path


def _text_or_image(part: object) -> object:
    if isinstance(part, dict) and any(word in str(part.get("type"))[:100] for word in ("audio", "video")):
        raise ValueError(f"a part is of type {str(part['type'])[:100]!r}, but audio and video are not supported")
    return part


def _none_if_false(value: object) -> object:
    """pydantic would read false as 0, which asks for the chosen tokens' logprobs."""
    return None if value is False else value


# A union without a discriminator would validate a value once for each member, and report the errors of all.
# A tag is in angle brackets, so that it can be told from a field's name in an error's location.
One = Annotated[T, Tag("<one>")]
Several = Annotated[T, Tag("<list>")]
ByShape = Discriminator(_shape)
Items = Annotated[list[T], Field(fail_fast=True)]  # Without this, each bad item gets an error of its own.
TokenIds = Items[Annotated[int, Field(ge=0, lt=2**31, strict=True)]]
# A list of ints takes ten times the memory, and a request holds its prompt for as long as it lives.
PromptIds = Annotated[Sequence[int], GetPydanticSchema(lambda _, schema: schema(TokenIds)), AfterValidator(_packed)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Prompts = Annotated[
    One[str] | Several[PromptIds] | Annotated[Items[str], Tag("<texts>")] | Annotated[Items[PromptIds], Tag("<lists>")],
    Discriminator(_prompt_shape),
    BeforeValidator(_has_a_prompt),
]


@cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_and_set(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        known = _field_names(cls)
        given = {name: value for name, value in values.items() if value is not None}
        if unknown := [name for name in given if name not in known]:
            problem = "; ".join(unknown_name("the field", name, known) for name in unknown[:_MOST_NAMED_FIELDS])
            raise PydanticCustomError("unknown_field", "{problem}", {"problem": problem, "name": unknown[0]})
        return given


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # It is followed either way.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give json_schema if the type is 'json_schema', and only then")
        return self


class DisaggregatedFields(Body):
    """`DisaggregatedParams` as JSON."""

    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    first_gen_tokens: TokenIds | None = None
    ctx_request_id: int | None = None
    encoded_opaque_state: Annotated[str, Field(pattern=r"^([A-Za-z0-9+/]{4})*$", max_length=256)] = ""
    draft_tokens: TokenIds | None = None
    disagg_request_id: int | None = None

    @classmethod
    def of(cls, params: DisaggregatedParams) -> "DisaggregatedFields":
        fields = asdict(params)
        return cls(encoded_opaque_state=base64.b64encode(fields.pop("opaque_state")).decode(), **fields)

    def as_params(self) -> DisaggregatedParams:
        fields = self.model_dump()
        return DisaggregatedParams(opaque_state=base64.b64decode(fields.pop("encoded_opaque_state")), **fields)


class LoraFields(Body):
    """Upstream's way to ask for an adapter. Here only its name counts."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: Annotated[str, AfterValidator(_no_path)] = ""


class GenerationRequest(Body):
    """What completions and chat share."""

    model: str | None = None
    max_tokens: Count | None = None
    n: Positive = 1
    temperature: Annotated[float, Field(ge=0)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: int | None = None
    stop: Annotated[One[Stop] | Several[Items[Stop]], ByShape, _at_most(16)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[Count, Annotated[float, Field(ge=-100, le=100)]], _at_most(1024)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None  # A label for the caller's own use.

    top_k: Count = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    min_tokens: Count = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    prompt_ignore_length: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[TokenIds, _at_most(256)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Positive | None = None
    cache_salt: str | None = None
    lora_request: LoraFields | None = None
    use_beam_search: Literal[False] = False
    disaggregated_params: Annotated[One[DisaggregatedFields] | Several[Items[DisaggregatedFields]], ByShape] | None = (
        None  # Or one for each prompt.
    )

    @model_validator(mode="after")
    def _streams_if_it_has_options(self) -> "GenerationRequest":
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream=true")
        return self

    def count_token_ids(self) -> int:
        """Of the prompts that are given as ids."""
        raise NotImplementedError


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    best_of: Positive | None = None
    logprobs: Annotated[Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] | None, BeforeValidator(_none_if_false)] = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        return self.prompt if isinstance(self.prompt, list) else [self.prompt]

    def count_token_ids(self) -> int:
        return sum(len(prompt) for prompt in self.prompts if not isinstance(prompt, str))


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"  # The model's processor chooses the size.


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda x: {"url": x} if isinstance(x, str) else x)]


ContentPart = Annotated[
    Annotated[TextPart, Tag("<text>")] | Annotated[ImagePart, Tag("<image>")],
    Discriminator(lambda x: "<image>" if isinstance(x, dict) and x.get("type") == "image_url" else "<text>"),
    BeforeValidator(_text_or_image),
]


class FunctionCall(Body):
    name: str
    arguments: str


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0  # Where it stood in a stream.


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[One[str] | Several[Items[ContentPart]], ByShape, _at_most(1024)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[Items[ToolCall], _at_most(1024)] = []
    tool_call_id: str | None = None


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatRequest(GenerationRequest):
    messages: Annotated[Items[Message], Field(min_length=1), _at_most(8192)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] = 0
    tools: Annotated[Items[Tool], _at_most(128)] = []
    tool_choice: Annotated[
        One[Literal["none", "auto", "required"]] | Annotated[NamedTool, Tag("<object>")],
        Discriminator(lambda value: "<object>" if isinstance(value, dict) else "<one>"),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    prompt_token_ids: PromptIds = []  # In place of those that the messages come to.

    @model_validator(mode="after")
    def _is_consistent(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise ValueError("max_tokens and max_completion_tokens differ; give only one")
        return self

    @property
    def image_urls(self) -> list[str]:
        parts = (part for each in self.messages if not isinstance(each.content, str) for part in each.content)
        return [part.image_url.url for part in parts if isinstance(part, ImagePart)]

    def count_token_ids(self) -> int:
        return len(self.prompt_token_ids)
