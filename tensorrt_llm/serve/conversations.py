"""What the three chat protocols share: from a conversation to the engine, and from its answers to events."""

from collections.abc import Sequence
from typing import Any

from tensorrt_llm._torch.loading.vision import Picture
from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.errors import InvalidRequestError
from tensorrt_llm.llmapi.chat.conversation import Conversation
from tensorrt_llm.llmapi.chat.events import Event, without_broken_calls
from tensorrt_llm.llmapi.chat.reading import ReplyReader
from tensorrt_llm.serve.bodies import count_values, parse_counted
from tensorrt_llm.serve.media import load_image
from tensorrt_llm.serve.protocol import ChatRequest
from tensorrt_llm.serve.reply import Reply
from tensorrt_llm.serve.sampling import sampling_params
from tensorrt_llm.serve.service import Generation, Progress, Service


class ConversationReply(Reply):
    def __init__(self, service: Service, request: ChatRequest, body_bytes: int) -> None:
        super().__init__(service, request, body_bytes, 1, request.n)
        if request.image_urls:
            self.preparers = service.image_threads
        elif request.must_call or any(tool.function.strict for tool in request.tools):
            self.preparers = service.grammar_threads
        self.request, self.top_logprobs = request, request.top_logprobs if request.logprobs else None
        self._readers: dict[int, ReplyReader] = {}

    def prepare(self) -> tuple[Sequence[Any], SamplingParams]:
        request, service = self.request, self._service
        pictures = pictures_of(request, service, request.cache_salt)
        most = request.max_completion_tokens or request.max_tokens
        params = sampling_params(request, service, max_tokens=most, logprobs=self.top_logprobs)
        prompt, params, self._format = service.prompter.prepare(
            with_parsed_calls(request, service), params, pictures, request.prompt_token_ids
        )
        return [prompt], params

    def read(self, progress: Progress) -> list[Event]:
        if progress.is_first:
            self._readers[progress.index] = ReplyReader(self._format, self._service.engine.vocabulary, progress.answer)
        events = self._readers[progress.index].read()
        return events if self.request.stream else without_broken_calls(events)

    def finish_reason(self, progress: Progress) -> str | None:
        reason = progress.answer.finish_reason
        return "tool_calls" if reason == "stop" and self._readers[progress.index].parser.calls else reason

    def usage(self, generation: Generation) -> dict[str, Any]:
        reasoning = sum(reader.reasoning_tokens for reader in self._readers.values())
        return generation.usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning}}


def pictures_of(conversation: Conversation, service: Service, salt: str | None) -> list[Picture]:
    urls, vision, settings = conversation.image_urls, service.engine.model.vision, service.settings
    if len(urls) > settings.max_images:
        raise InvalidRequestError(
            f"the request has {len(urls):,} images but the limit is {settings.max_images}; "
            "send fewer, or raise the server's --max_images"
        )
    if urls:
        _ = vision.processor  # A model that takes no images says so before any is fetched.
    return [vision.picture(load_image(url, settings), {}, salt) for url in urls]


def with_parsed_calls(conversation: Conversation, service: Service) -> Conversation:
    """Parses the calls' arguments in place, within the limits of a body."""
    calls = [call for each in conversation.messages for call in each.tool_calls]
    # Half a surrogate pair is passed on, for the parser to refuse.
    texts = [
        (call, (call.function.arguments or "{}").encode(errors="surrogatepass"))
        for call in calls
        if isinstance(call.function.arguments, str)
    ]
    if texts:
        values = count_values(b",".join(text for _, text in texts), service.limits, "the calls' JSON")
        service.limits.check(values, 0, "the calls' JSON")
    for call, text in texts:
        what = f"the arguments field of tool call {call.id[:100]!r}"
        if not isinstance(parsed := parse_counted(text, what), dict):
            raise InvalidRequestError(f"{what} is no JSON object")
        call.function.arguments = parsed
    return conversation
