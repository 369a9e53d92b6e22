"""The connector of a request that is run in two phases: it sends its prompt's state, or starts on another engine's."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from tensorrt_llm._torch.pyexecutor.connector import KvConnector, SavedPrompt
from tensorrt_llm._torch.pyexecutor.request import Update
from tensorrt_llm.config.disaggregation import DisaggregatedParams, HeldParams


class Transfer(KvConnector):
    def __init__(self, params: DisaggregatedParams) -> None:
        self.params = params
        self.sends, self.held = params.request_type == "context_only", isinstance(params, HeldParams)
        self.first_tokens = None if self.sends else params.first_gen_tokens
        self.outgoing: SavedPrompt | None = None
        # Done once the executor has saved the prompt or has loaded it, or the request has ended without that.
        self.passed: Future[None] = Future()
        # Done once nothing more will travel: the prompt's state has arrived, or has been given up.
        self.closed: Future[None] = Future()

    def prefilled(self, save: Callable[[], SavedPrompt]) -> None:
        if self.sends:
            self.outgoing = save()

    def sampled_first(self, token_ids: list[int] | None, update: Update) -> None:
        if self.sends and token_ids:
            update.disaggregated_params = replace(self.params, first_gen_tokens=token_ids)
        elif not (self.sends and self.held):  # There the other engine samples, and reports any failure in that.
            self.drop()
        self.ended()

    def ended(self) -> None:
        if not self.passed.done():
            self.passed.set_result(None)

    def drop(self) -> None:
        self.saved = self.outgoing = None
