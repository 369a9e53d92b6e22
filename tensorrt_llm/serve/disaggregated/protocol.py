"""What the front and its servers say to each other, beside the client's own body. docs/scaling.md describes it."""

from typing import NamedTuple

PHASE_HEADER = "trtllm-half"  # On a request: CONTEXT, WHOLE, or the state of a `Ticket`.
CONTEXT, WHOLE = "context", "whole"
IDENTITY_HEADER = "trtllm-pages"  # On /health's response: the engine's `Identity`, as JSON.
SCORES_ITS_PROMPT = "a prompt's own logprobs come only from reading it, so the request cannot be run in phases"


class Ticket(NamedTuple):
    """A context server's first event. Its response then stays open until the pages have been fetched."""

    state: str  # In hex.
    prompt_token_ids: str = ""  # Of a chat, as JSON.

    def __str__(self) -> str:
        return f"{self.state} {self.prompt_token_ids}"

    @classmethod
    def of(cls, events: bytes) -> "Ticket":
        return cls(*events.partition(b"\n")[0].decode().removeprefix("data: ").split(" ", 1))
