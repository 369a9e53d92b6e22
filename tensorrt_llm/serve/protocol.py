"""The bodies of Completions and Chat Completions."""

import base64
from array import array
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, GetPydanticSchema, Tag, model_validator

from tensorrt_llm.config.disaggregation import DisaggregatedParams
from tensorrt_llm.llmapi.chat.body import Body, ByShape, Items, One, Several, at_most
from tensorrt_llm.llmapi.chat.conversation import Conversation

_MOST_LOGPROBS = 20
# Labels, and hints about storing, billing and speed.
WITHOUT_EFFECT = (
    *("user", "metadata", "safety_identifier", "service_tier"),
    *("cache_control", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)


def _packed(token_ids: list[int]) -> Sequence[int]:
    return array("i", token_ids)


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


def _none_if_false(value: object) -> object:
    """pydantic would read false as 0, which asks for the chosen tokens' logprobs."""
    return None if value is False else value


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


class RequestBody(Body):
    def count_token_ids(self) -> int:
        """Of the prompts that are given as ids."""
        return 0


class StreamOptions(Body):
    ignored = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # It is followed either way.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # Upstream's, with the type "json".

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give json_schema if the type is 'json_schema', and only then")
        if (self.type == "json") != (self.schema_ is not None):
            raise ValueError("give schema if the type is 'json', and only then")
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


class GenerationRequest(RequestBody):
    """What completions and chat share."""

    ignored = (*WITHOUT_EFFECT, "store", "prediction")
    model: str | None = None
    max_tokens: Count | None = None
    n: Positive = 1
    temperature: Annotated[float, Field(ge=0)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: int | None = None
    stop: Annotated[One[Stop] | Several[Items[Stop]], ByShape, at_most(16)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[Count, Annotated[float, Field(ge=-100, le=100)]], at_most(1024)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None

    top_k: Count = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    min_tokens: Count = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    prompt_ignore_length: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[TokenIds, at_most(256)] = []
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


class ChatRequest(GenerationRequest, Conversation):
    modalities: Annotated[Items[Literal["text"]], at_most(1)] = ["text"]
    verbosity: Literal["medium"] = "medium"
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)] = 0
    prompt_token_ids: PromptIds = []  # In place of those that the messages come to.

    @model_validator(mode="after")
    def _is_consistent(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise ValueError("max_tokens and max_completion_tokens differ; give only one")
        return self

    def count_token_ids(self) -> int:
        return len(self.prompt_token_ids)


class TranslatedRequest(RequestBody):
    """What Responses and Messages have in common with Chat Completions."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt_token_ids: TokenIds = []

    def count_token_ids(self) -> int:
        return len(self.prompt_token_ids)

    def shared_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TranslatedRequest.model_fields}
