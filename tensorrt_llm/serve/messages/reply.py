"""POST /v1/messages"""

import json
import uuid
from collections.abc import Iterator
from functools import cached_property

from tensorrt_llm.serve.blocks import Block, BlocksReply, Fields
from tensorrt_llm.serve.service import Progress

# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}


class MessagesReply(BlocksReply):
    def started(self, usage: Fields) -> Iterator[Fields]:
        yield {"type": "message_start", "message": self._head | {"content": [], "usage": _usage(usage)}}

    def opened(self, block: Block) -> Iterator[Fields]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grown(self, block: Block, text: str) -> Fields:
        kind, name = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def closed(self, block: Block) -> Iterator[Fields]:
        yield {"type": "content_block_stop", "index": block.index}

    def whole(self, last: Progress, usage: Fields) -> Fields:
        reason = _STOP_REASONS.get(self.finish_reason(last) or "", "max_tokens")
        stop = last.answer.stop_reason if reason == "end_turn" and isinstance(last.answer.stop_reason, str) else None
        return self._head | {
            "content": [] if self.request.stream else list(map(_content, self.blocks)),
            "stop_reason": "stop_sequence" if stop else reason,
            "stop_sequence": stop,
            "usage": _usage(usage),
        }

    def ended(self, whole: Fields) -> Iterator[Fields]:
        delta = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": whole["usage"]}
        yield {"type": "message_stop"}

    @cached_property
    def _head(self) -> Fields:
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"stop_reason": None, "stop_sequence": None}


def _content(block: Block) -> Fields:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": json.loads(block.text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.id}  # Clients drop an unsigned one.
    return {"type": "text", "text": block.text}


def _usage(usage: Fields) -> Fields:
    """Here `input_tokens` leaves out the cached ones."""
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"thinking_tokens": usage["completion_tokens_details"]["reasoning_tokens"]},
    }
