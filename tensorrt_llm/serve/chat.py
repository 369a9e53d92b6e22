"""POST /v1/chat/completions"""

import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from tensorrt_llm.config.sampling_params import GuidedDecodingParams, SamplingParams
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.serve.chat_template import ChatTemplate, text_of
from tensorrt_llm.serve.logprobs import ContentTokens, chat_logprobs
from tensorrt_llm.serve.media import load_image
from tensorrt_llm.serve.protocol import ChatRequest, Function, NamedTool
from tensorrt_llm.serve.reply import Reply, in_slices
from tensorrt_llm.serve.reply_parser import END_THINK, THINK, Conventions, ReplyParser
from tensorrt_llm.serve.sampling import sampling_params
from tensorrt_llm.serve.service import Progress, Service
from tensorrt_llm.serve.tool_calls import CONVENTIONS, Call, convention_of, forcing_grammar


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    object_names = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, template: ChatTemplate, request: ChatRequest, body_bytes: int) -> None:
        super().__init__(service, request, body_bytes, 1, request.n)
        if images := len(request.image_urls):
            if images > (limit := service.settings.max_images):
                raise InvalidRequestError(
                    f"the request has {images:,} images but the limit is {limit}; "
                    "send fewer, or raise the server's --max_images"
                )
            self.preparers = service.image_threads
        elif request.tool_choice not in ("none", "auto"):
            self.preparers = service.grammar_threads
        self.top_logprobs = request.top_logprobs if request.logprobs else None
        self._template, self.request = template, request
        self._conventions = Conventions()
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(self._conventions))
        self._calls: Counter[int] = Counter()
        self._vocabulary = service.engine.vocabulary
        self._content_tokens: dict[int, ContentTokens] = defaultdict(lambda: ContentTokens(self._vocabulary))

    def prepare(self) -> tuple[Sequence[Any], SamplingParams]:
        request, engine = self.request, self._service.engine
        vision, settings = engine.model.vision, self._service.settings
        if request.image_urls:
            _ = vision.processor  # A model that takes no images says so before any is fetched.
        pictures = [vision.picture(load_image(url, settings), {}, request.cache_salt) for url in request.image_urls]
        text, token_ids = self._template.render(request, pictures)
        own: dict[str, Any] = {"max_tokens": request.max_completion_tokens or request.max_tokens}
        functions, forced = _callable_functions(request)
        if forced:
            own["guided_decoding"] = GuidedDecodingParams(grammar=forcing_grammar(functions))
        self._conventions = Conventions(
            "off" if forced or request.response_format.type != "text" else self._reasoning(text),
            "bare" if forced else self._tool_convention() if functions else None,
            {function.name: function for function in functions},
        )
        special = self._template.special_tokens
        if request.skip_special_tokens and special & self._conventions.markers:  # Then the parser must do the skipping.
            self._conventions = replace(self._conventions, hidden=special)
            own["skip_special_tokens"] = False
        own |= {"logprobs": self.top_logprobs, "_starts_text": not request.continue_final_message}
        params = sampling_params(request, engine.vocab_size, **own)
        return [{"prompt_token_ids": token_ids, "multi_modal_data": {"image": pictures}}], params

    def _reasoning(self, prompt: str) -> Literal["off", "may open", "open"]:
        parser = self._service.settings.reasoning_parser
        if parser == "none" or (parser == "auto" and not any(tag in self._template.text for tag in (THINK, END_THINK))):
            return "off"
        return "open" if prompt.rstrip().endswith(THINK) else "may open"

    def _tool_convention(self) -> str:
        convention = CONVENTIONS.get(self._service.settings.tool_parser) or convention_of(self._template.text)
        if convention is None:
            raise InvalidRequestError(
                "the chat template does not show how this model writes a tool call; "
                "set tool_choice to 'required' or a function, or start the server with --tool_parser"
            )
        return convention

    def piece(self, progress: Progress) -> dict[str, Any] | None:
        request, answer, index = self.request, progress.answer, progress.index
        parsed = self._parsers[index].feed(progress.text, final=answer.finish_reason is not None)
        if progress.is_first and request.echo and request.messages[-1].role == "assistant":
            parsed.content = text_of(request.messages[-1]) + parsed.content
        calls = parsed.calls if request.parallel_tool_calls else parsed.calls[: 1 - self._calls[index]]
        parts = {
            "role": "assistant" if progress.is_first else None,
            "reasoning_content": parsed.reasoning,
            "content": parsed.content,
            "tool_calls": [_tool_call(call, at) for at, call in enumerate(calls, self._calls[index])],
        }
        self._calls[index] += len(calls)
        delta, logprobs, tokens = {name: part for name, part in parts.items() if part}, None, []
        if request.logprobs:
            tokens = self._content_tokens[index].take(answer, parsed.content_indices)
            logprobs = (chat_logprobs(self._vocabulary, some, request.top_logprobs) for (some,) in in_slices(tokens))
        if not (delta or tokens or answer.finish_reason):
            return None
        reason = "tool_calls" if answer.finish_reason == "stop" and self._calls[index] else answer.finish_reason
        return {
            "index": index,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": reason,
            "stop_reason": answer.stop_reason,
        }

    def whole(self, piece: dict[str, Any]) -> dict[str, Any]:
        message = piece.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        message.setdefault("content", None if "tool_calls" in message else "")
        return piece | {"message": message}


def _callable_functions(request: ChatRequest) -> tuple[list[Function], bool]:
    """Those that the answer may call, and whether it must call one."""
    choice = request.tool_choice
    functions = [] if choice == "none" else [tool.function for tool in request.tools]
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    forced = choice not in ("none", "auto")
    if forced and not functions:
        raise InvalidRequestError("tool_choice asks for a function that is not in tools")
    if functions and request.response_format.type != "text":
        raise InvalidRequestError("an answer in a response_format cannot call a tool; set tool_choice to 'none'")
    if not forced and any(function.strict for function in functions):
        raise InvalidRequestError(
            "a strict function's schema is enforced only if tool_choice is 'required' or names one"
        )
    return functions, forced


def _tool_call(call: Call, index: int) -> dict[str, Any]:
    return {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
