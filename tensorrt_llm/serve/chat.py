"""POST /v1/chat/completions"""

from collections import Counter, defaultdict
from typing import Any

from tensorrt_llm.llmapi.chat.events import Arguments, CallStart, Event, Reasoning, Text, as_message
from tensorrt_llm.serve.choices import ChoicesReply, in_slices
from tensorrt_llm.serve.conversations import ConversationReply
from tensorrt_llm.serve.logprobs import ContentTokens, chat_logprobs
from tensorrt_llm.serve.protocol import ChatRequest
from tensorrt_llm.serve.service import Progress, Service


class ChatReply(ConversationReply, ChoicesReply):
    id_prefix = "chatcmpl"
    object_names = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest, body_bytes: int) -> None:
        super().__init__(service, request, body_bytes)
        self._calls: Counter[int] = Counter()
        self._content_tokens: dict[int, ContentTokens] = defaultdict(lambda: ContentTokens(service.engine.vocabulary))

    def piece(self, progress: Progress) -> dict[str, Any] | None:
        request, answer, events = self.request, progress.answer, self.read(progress)
        if progress.is_first and request.echo and request.messages[-1].role == "assistant":
            events.insert(0, Text(request.messages[-1].text))
        logprobs, tokens, vocabulary = None, [], self._service.engine.vocabulary
        if request.logprobs:
            indices = [at for event in events if isinstance(event, Text) for at in event.indices]
            tokens = self._content_tokens[progress.index].take(answer, indices)
            logprobs = (chat_logprobs(vocabulary, some, request.top_logprobs) for (some,) in in_slices(tokens))
        said = self._delta(events, progress) if request.stream else as_message(events)
        if not (said or tokens or answer.finish_reason):
            return None
        if "tool_calls" in said and said.get("content") == "":
            said["content"] = None
        return {
            "index": progress.index,
            "delta" if request.stream else "message": said,
            "logprobs": logprobs,
            "finish_reason": self.finish_reason(progress),
            "stop_reason": answer.stop_reason,
        }

    def _delta(self, events: list[Event], progress: Progress) -> dict[str, Any]:
        calls: dict[int, dict[str, Any]] = {}
        for event in events:
            self._calls[progress.index] += isinstance(event, CallStart)
            at = self._calls[progress.index] - 1
            if isinstance(event, CallStart):
                function = {"name": event.name, "arguments": ""}
                calls[at] = {"index": at, "id": event.id, "type": "function", "function": function}
            elif isinstance(event, Arguments):
                calls.setdefault(at, {"index": at, "function": {"arguments": ""}})["function"]["arguments"] += (
                    event.text
                )
        parts = {
            "role": "assistant" if progress.is_first else None,
            "reasoning_content": "".join(event.text for event in events if isinstance(event, Reasoning)),
            "content": "".join(event.text for event in events if isinstance(event, Text)),
            "tool_calls": list(calls.values()),
        }
        return {name: part for name, part in parts.items() if part}
