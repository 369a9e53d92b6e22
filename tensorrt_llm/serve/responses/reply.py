"""POST /v1/responses"""

import itertools
import json
import time
import uuid
from collections.abc import Iterator

from tensorrt_llm.serve.blocks import Block, BlocksReply, Fields
from tensorrt_llm.serve.errors import to_json
from tensorrt_llm.serve.parts import named_event
from tensorrt_llm.serve.responses.body import Call, Message, ResponsesRequest, Text, Thought, add_item
from tensorrt_llm.serve.responses.store import ResponseStore, Stored
from tensorrt_llm.serve.service import Progress, Service

# For each kind of block: how its item's id begins, and the name of its events.
_KINDS = {
    "text": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "call": ("fc", "function_call_arguments"),
}
_ECHOED = (
    *("instructions", "max_output_tokens", "previous_response_id", "store", "metadata", "truncation", "background"),
    *("tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"),
)


class ResponsesReply(BlocksReply):
    def __init__(self, service: Service, store: ResponseStore, request: ResponsesRequest, body_bytes: int) -> None:
        earlier: list[Fields] = []
        if (previous := request.previous_response_id) is not None:
            passed = {each.id: each.messages for each in request.earlier}
            stored = "" if previous in passed else store.get(previous).conversation
            earlier, body_bytes = json.loads(stored) if stored else passed[previous], body_bytes + len(stored)
        self._conversation = request.conversation(earlier)
        super().__init__(service, request.as_chat(self._conversation), body_bytes)
        self._store, self._numbers = store if request.store else None, itertools.count()
        sampling = {name: getattr(self.request, name) for name in ("temperature", "top_p")}
        sampling |= {
            name: x
            for name, x in service.sampling_defaults.items()
            if name in sampling.keys() - self.request.model_fields_set
        }
        self._head = request.model_dump(include=set(_ECHOED), by_alias=True, exclude_none=True) | sampling
        self._head |= {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        self._head |= {"model": self.model, "error": None, "incomplete_details": None, "usage": None}

    def write(self, fields: Fields) -> str:
        return named_event(fields | {"type": f"response.{fields['type']}", "sequence_number": next(self._numbers)})

    def started(self, usage: Fields) -> Iterator[Fields]:
        for name in ("created", "in_progress"):
            yield {"type": name, "response": self._head | {"status": "in_progress", "output": []}}

    def opened(self, block: Block) -> Iterator[Fields]:
        item: Fields = _item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        yield {"type": "output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield _about(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, text: str) -> Fields:
        return _about(block, f"{_KINDS[block.kind][1]}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Fields]:
        done = f"{_KINDS[block.kind][1]}.done"
        if block.kind == "call":
            yield _about(block, done, name=block.call.name, arguments=block.text)
        else:
            yield _about(block, done, text=block.text)
            yield _about(block, "content_part.done", part=_part(block))
        yield {"type": "output_item.done", "output_index": block.index, "item": _item(block)}

    def whole(self, last: Progress, usage: Fields) -> Fields:
        blocks = [block for block in self.blocks if block.is_whole or block.kind != "call"]
        response: Fields = self._head | {
            "status": "completed",
            "output": list(map(_item, blocks)),
            "usage": _usage(usage),
        }
        if last.answer.finish_reason != "stop":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if self._store:
            reply: list[Fields] = []
            for item in map(_as_input, blocks) if blocks else [Message(role="assistant", content="")]:
                add_item(reply, item)
            self._store.put(response["id"], Stored(to_json(response), to_json(self._conversation + reply)))
        return response

    def ended(self, whole: Fields) -> Iterator[Fields]:
        yield {"type": whole["status"], "response": whole}


def _id(block: Block) -> str:
    return f"{_KINDS[block.kind][0]}_{block.id}"


def _about(block: Block, event: str, **fields: object) -> Fields:
    place = {"item_id": _id(block), "output_index": block.index} | (
        {} if block.kind == "call" else {"content_index": 0}
    )
    return {"type": event, **place, **fields} | ({"logprobs": []} if event.startswith("output_text") else {})


def _part(block: Block) -> Fields:
    part: Fields = {"type": _KINDS[block.kind][1], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _item(block: Block) -> Fields:
    item = {"id": _id(block), "status": "completed" if block.is_whole else "incomplete"}
    if block.kind == "call":
        return item | {
            "type": "function_call",
            "call_id": block.call.id,
            "name": block.call.name,
            "arguments": block.text,
        }
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _as_input(block: Block) -> Message | Thought | Call:
    if block.kind == "call":
        return Call(call_id=block.call.id, name=block.call.name, arguments=block.text)
    if block.kind == "reasoning":
        return Thought(content=[Text(text=block.text)])
    return Message(role="assistant", content=block.text)


def _usage(usage: Fields) -> Fields:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
    }
