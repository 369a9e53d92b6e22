"""A model server's side of the disaggregated front: it runs the phase of a request that the front's header names."""

import asyncio
import json
import re
from collections.abc import Mapping
from dataclasses import replace

from starlette.responses import Response

from tensorrt_llm._torch.disaggregated.transceiver import STATE_BYTES, numbered_state
from tensorrt_llm._torch.disaggregated.transfer import Transfer
from tensorrt_llm._torch.engine import Engine
from tensorrt_llm.config.disaggregation import DisaggregatedParams, HeldParams
from tensorrt_llm.errors import InvalidRequestError, RequestError
from tensorrt_llm.serve.disaggregated.protocol import (
    CONTEXT,
    IDENTITY_HEADER,
    PHASE_HEADER,
    SCORES_ITS_PROMPT,
    WHOLE,
    Ticket,
)
from tensorrt_llm.serve.errors import to_json
from tensorrt_llm.serve.parts import Parts, PartsResponse, event, events_part
from tensorrt_llm.serve.protocol import ChatRequest, DisaggregatedFields
from tensorrt_llm.serve.reply import Reply
from tensorrt_llm.serve.service import Generation, Prepared, Service


def health_headers(engine: Engine) -> dict[str, str]:
    """By these the front knows which servers can read each other's pages."""
    return {IDENTITY_HEADER: json.dumps(engine.transfers.transceiver.identity)} if engine.transfers else {}


def as_phase(service: Service, reply: Reply, headers: Mapping[str, str]) -> Response:
    if (header := headers.get(PHASE_HEADER)) is None:
        return reply
    if reply.fields.disaggregated_params is not None:
        raise InvalidRequestError(
            "this server sets disaggregated_params itself; leave it out", param="disaggregated_params"
        )
    if header == WHOLE:
        return reply
    if service.engine.transfers is None:
        raise InvalidRequestError(f"{PHASE_HEADER} needs a server whose cache_transceiver_config has a backend")
    if header == CONTEXT:
        return _ContextPhase(service, reply, service.engine.transfers.transceiver.new_state())
    if not re.fullmatch(f"[0-9a-f]{{{2 * STATE_BYTES}}}", header):
        raise InvalidRequestError(f"the header {PHASE_HEADER} is for the disaggregated front; leave it out")
    reply.fields.disaggregated_params = _fields_of("generation_only", bytes.fromhex(header), reply.prompts)
    return reply


class _HeldFields(DisaggregatedFields):
    def as_params(self) -> DisaggregatedParams:
        return HeldParams(request_type=self.request_type, opaque_state=super().as_params().opaque_state)


def _fields_of(kind: str, state: bytes, prompts: int) -> list[DisaggregatedFields]:
    states = (numbered_state(state, index) for index in range(prompts))
    return [_HeldFields.of(DisaggregatedParams(request_type=kind, opaque_state=each)) for each in states]


class _ContextPhase(PartsResponse):
    """Gives the ticket at once, and ends when all pages have been fetched. If the front leaves, they are dropped."""

    def __init__(self, service: Service, reply: Reply, state: bytes) -> None:
        super().__init__()
        self._service, self._reply, self._state = service, reply, state
        reply.fields.disaggregated_params = _fields_of("context_only", state, reply.prompts)

    def _prepare(self) -> tuple[Prepared, Ticket]:
        prompts, params = self._reply.prepare()
        if params.prompt_logprobs is not None:
            raise InvalidRequestError(SCORES_ITS_PROMPT)
        # The generation server draws every token, from the logits that travel with the pages.
        reading = replace(params, n=1, best_of=1, guided_decoding=None, logprobs=None)
        prepared = self._service.prepare(prompts, reading, self._reply.fields)
        is_chat = isinstance(self._reply.fields, ChatRequest)
        return prepared, Ticket(self._state.hex(), to_json(prepared.results[0].prompt_token_ids) if is_chat else "")

    async def parts(self) -> Parts:
        service = self._service
        with service.place_in_queue(self._reply.prompts), Generation(service) as generation:
            prepared, ticket = await self._reply.preparers.run(self._reply.body_bytes, self._prepare)
            generation.start(prepared)
            yield events_part(event(str(ticket)))
            try:
                await generation.finish()
            except RequestError:
                await _fetched(prepared)  # Logits that no token can be drawn from are the other server's to report.
                raise
            await _fetched(prepared)
        yield events_part(event("[DONE]"), last=True)


async def _fetched(prepared: Prepared) -> None:
    for result in prepared.results:
        transfer = result.request.connector
        assert isinstance(transfer, Transfer)
        await asyncio.shield(asyncio.wrap_future(transfer.closed))
