"""What a reply consists of. Every protocol is a translation of these."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Reasoning:
    text: str


@dataclass
class Text:
    text: str
    indices: Sequence[int] = ()  # Of its characters, in all that the model has written.


@dataclass
class CallStart:
    name: str
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")


@dataclass
class Arguments:
    text: str  # The next piece of a JSON object.


@dataclass
class CallEnd:
    is_whole: bool = True  # If not, the call is malformed or cut off, and all of it follows as Text.


Event = Reasoning | Text | CallStart | Arguments | CallEnd


def without_broken_calls(events: Iterable[Event]) -> list[Event]:
    """For a reply that is not streamed."""
    kept: list[Event] = []
    start = 0
    for event in events:
        start = len(kept) if isinstance(event, CallStart) else start
        if event == CallEnd(is_whole=False):
            del kept[start:]
        else:
            kept.append(event)
    return kept


def as_message(events: Iterable[Event]) -> dict[str, Any]:
    """A whole reply, in the shape that Chat Completions and chat templates share."""
    message: dict[str, Any] = {"role": "assistant", "content": ""}
    for event in without_broken_calls(events):
        match event:
            case Text(text):
                message["content"] += text
            case Reasoning(text):
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            case CallStart(name, call_id):
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
                message.setdefault("tool_calls", []).append(call)
            case Arguments(text):
                message["tool_calls"][-1]["function"]["arguments"] += text
    return message
