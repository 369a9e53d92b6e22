"""The routes of the front, which runs each request in two halves."""

import asyncio
import json
import socket
from collections import Counter
from contextlib import aclosing
from typing import Any

import httpx2
from fastapi import FastAPI, Request, Response

from tensorrt_llm.errors import EngineError, InvalidRequestError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.disaggregated.config import FrontConfig
from tensorrt_llm.serve.disaggregated.fleet import Fleet, Server
from tensorrt_llm.serve.guard import guarded_app
from tensorrt_llm.serve.hosting import bind, host_app
from tensorrt_llm.serve.relay import Call, Relay
from tensorrt_llm.serve.responses import Parts
from tensorrt_llm.serve.routing import json_object, prefix_names
from tensorrt_llm.serve.settings import ServerSettings

_PAGES_LOST = 502
_WORTH_ANOTHER_TRY = (429, _PAGES_LOST, 503)


class Front:
    def __init__(self, context: Fleet, generation: Fleet) -> None:
        self._context, self._generation = context, generation
        self._tries = len(context.servers) + len(generation.servers)

    async def answer(self, call: Call) -> Parts:
        """Until the client has got something, a failure leads to another try."""
        fields = json_object(call.body)
        if fields and fields.get("disaggregated_params") is not None:
            raise InvalidRequestError("this server sets disaggregated_params itself; leave it out")
        if fields and fields.get("echo") and "prompt" in fields and fields.get("logprobs") is not None:
            fields = None  # The prompt's own logprobs come only from reading it, so one server does it all.
        tried: Counter[Server] = Counter()
        second_half, begun = None if fields else call, False
        for tries_left in reversed(range(self._tries)):
            try:
                if fields and not second_half:
                    first_half = call.with_fields(_first_half(fields))
                    (read,) = [part async for part in self._context.exchange(first_half, tried, prefix_names(fields))]
                    if read.status in _WORTH_ANOTHER_TRY and tries_left:
                        continue
                    if read.status != 200:
                        yield read
                        return
                    second_half = call.with_fields(_second_half(fields, json.loads(read.body)))
                async with aclosing(self._generation.exchange(second_half or call, tried)) as parts:
                    async for part in parts:
                        if part.status in _WORTH_ANOTHER_TRY and tries_left:
                            second_half = None if part.status == _PAGES_LOST else second_half
                            break
                        begun = True
                        yield part
                if begun:
                    return
            except EngineError as error:
                if begun or not tries_left:
                    raise
                logger.warning("A request is tried again: %s", error)

    def check_health(self) -> None:
        for fleet in (self._context, self._generation):
            if len(fleet.problems()) == len(fleet.servers):
                raise EngineError(f"no {fleet.role} server is left; the log says why")


def _first_half(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"stream": False, "stream_options": None, "disaggregated_params": {"request_type": "context_only"}}


def _second_half(fields: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
    """A prompt's choices all carry the same. A chat template may tell the time, so its tokens are passed on."""
    halves = [choice.get("disaggregated_params") for choice in answer["choices"]]
    if not all(halves):
        raise EngineError("the context server has given up the request; try again")
    by_prompt = {half["encoded_opaque_state"]: half | {"request_type": "generation_only"} for half in halves}
    tokens = {"prompt_token_ids": answer["prompt_token_ids"]} if "messages" in fields else {}
    return fields | tokens | {"disaggregated_params": list(by_prompt.values())}


def make_app(front: Front, settings: ServerSettings) -> FastAPI:
    app = guarded_app(settings, openapi_url=None)

    @app.post("/v1/completions")
    @app.post("/v1/chat/completions")
    @app.get("/v1/models")
    @app.get("/version")
    async def relay(request: Request) -> Response:
        return Relay(front.answer(await Call.of(request, "authorization")))

    @app.get("/health")
    async def health() -> Response:
        front.check_health()
        return Response()

    return app


def serve_front(config: FrontConfig, settings: ServerSettings, start_seconds: float, silence_seconds: float) -> None:
    async def run(listener: socket.socket) -> None:
        # A kept connection could be closed by its server just as a request goes out on it.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx2.AsyncClient(timeout=None, limits=limits, trust_env=False) as client:
            roles = {"context": config.context_servers, "generation": config.generation_servers}
            fleets = [Fleet(role, servers.urls, client, silence_seconds) for role, servers in roles.items()]
            watching = [asyncio.create_task(fleet.watch(server)) for fleet in fleets for server in fleet.servers]
            try:
                await _wait_for_all(fleets, start_seconds)
                await host_app(make_app(Front(*fleets), settings), listener, settings)
            finally:
                for task in watching:
                    task.cancel()

    with bind(settings.host, settings.port) as listener:
        asyncio.run(run(listener))


async def _wait_for_all(fleets: list[Fleet], seconds: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while problems := [problem for fleet in fleets for problem in fleet.problems()]:
        if loop.time() > deadline:
            raise ValueError(f"after {seconds:g} s, {'; '.join(problems)}; start them, or raise --server_start_timeout")
        await asyncio.sleep(0.1)
