"""A reply as a list of blocks, each of reasoning, text or one call, as Responses and Messages give it."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from tensorrt_llm.llmapi.chat.events import Arguments, CallEnd, CallStart, Event, Reasoning
from tensorrt_llm.serve.conversations import ConversationReply
from tensorrt_llm.serve.errors import to_json
from tensorrt_llm.serve.parts import Parts, events_part, json_part, named_event
from tensorrt_llm.serve.protocol import ChatRequest
from tensorrt_llm.serve.service import Generation, Progress, Service

Fields = dict[str, Any]


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: CallStart = field(default_factory=lambda: CallStart("", ""))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksReply(ConversationReply):
    """A protocol says which events begin and end the reply and each block."""

    def __init__(self, service: Service, request: ChatRequest, body_bytes: int) -> None:
        super().__init__(service, request, body_bytes)
        self.blocks: list[Block] = []
        self._open: Block | None = None

    def started(self, usage: Fields) -> Iterator[Fields]:
        raise NotImplementedError

    def opened(self, block: Block) -> Iterator[Fields]:
        raise NotImplementedError

    def grown(self, block: Block, text: str) -> Fields:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Fields]:
        raise NotImplementedError

    def whole(self, last: Progress, usage: Fields) -> Fields:
        """It is called once, at the end."""
        raise NotImplementedError

    def ended(self, whole: Fields) -> Iterator[Fields]:
        raise NotImplementedError

    def write(self, fields: Fields) -> str:
        return named_event(fields)

    def events(self, progress: Progress, generation: Generation) -> str:
        return "".join(map(self.write, self._follow(progress, generation)))

    async def ending(self, answers: list[Progress], generation: Generation) -> Parts:
        def text() -> str:
            for answer in answers:
                list(self._follow(answer, generation))
            whole = self.whole(self._last, self.usage(generation))
            return "".join(map(self.write, self.ended(whole))) if self.request.stream else to_json(whole)

        size = self.body_bytes + len((answers[0] if answers else self._last).answer.text)
        written = await self._service.workers.run_if_large(size, text)
        yield events_part(written, last=True) if self.request.stream else json_part(written, is_whole=True)

    def _follow(self, progress: Progress, generation: Generation) -> Iterator[Fields]:
        self._last = progress
        if progress.is_first:
            yield from self.started(self.usage(generation))
        for event in self.read(progress):
            yield from self._take(event)
        if progress.answer.finish_reason:
            yield from self._close(is_whole=progress.answer.finish_reason == "stop")

    def _take(self, event: Event) -> Iterator[Fields]:
        if isinstance(event, CallEnd):
            yield from self._close(event.is_whole)
        elif isinstance(event, CallStart):
            yield from self._begin(Block("call", len(self.blocks), event))
        else:
            kind: Literal["reasoning", "text"] = "reasoning" if isinstance(event, Reasoning) else "text"
            if not isinstance(event, Arguments) and not (self._open and self._open.kind == kind):
                yield from self._begin(Block(kind, len(self.blocks)))
            self.blocks[-1].pieces.append(event.text)
            yield self.grown(self.blocks[-1], event.text)

    def _begin(self, block: Block) -> Iterator[Fields]:
        yield from self._close()
        self.blocks.append(block)
        self._open = block
        yield from self.opened(block)

    def _close(self, is_whole: bool = True) -> Iterator[Fields]:
        if block := self._open:
            self._open, block.is_whole = None, is_whole
            yield from self.closed(block)
