"""The routes in front of the replicas."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from tensorrt_llm.errors import EngineError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.guard import guarded_app
from tensorrt_llm.serve.relay import Call, Relay
from tensorrt_llm.serve.responses import Parts
from tensorrt_llm.serve.settings import ServerSettings

_SECONDS_TO_FIND_A_REPLICA = 30
_TRIES = 3


def make_app(handle: DeploymentHandle[Any], settings: ServerSettings) -> FastAPI:
    app, streaming = guarded_app(settings, openapi_url=None), handle.options(stream=True)

    async def from_each(path: str) -> list[tuple[str, bytes]]:
        async with _from_replica(_SECONDS_TO_FIND_A_REPLICA):
            return await handle.broadcast("read", path).results_async()

    @app.get("/metrics")
    async def metrics() -> list[dict[str, Any]]:
        return [step | {"replica": name} for name, body in await from_each("/metrics") for step in json.loads(body)]

    @app.get("/prometheus/metrics")
    async def prometheus_metrics() -> Response:
        return Response(
            generate_latest(_Labelled(await from_each("/prometheus/metrics"))), media_type=CONTENT_TYPE_LATEST
        )

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def relay(request: Request) -> Response:
        return Relay(_answer(streaming, await Call.of(request)))

    return app


async def _answer(handle: Any, call: Call) -> Parts:
    """Until the client has got something, a lost replica leads to another try."""
    begun = False
    for tries_left in reversed(range(_TRIES)):
        try:
            async with aclosing(_exchange(handle, call)) as parts:
                async for part in parts:
                    begun = True
                    yield part
            return
        except EngineError as error:
            if begun or not tries_left or isinstance(error.__cause__, TimeoutError):
                raise
            logger.warning("A request is tried again: %s", error)


async def _exchange(handle: Any, call: Call) -> Parts:
    parts, part = handle.answer.remote(call), None
    try:
        async with _from_replica(_SECONDS_TO_FIND_A_REPLICA):
            await anext(parts)
        while not (part and part.last):
            async with _from_replica(None):
                part = await anext(parts)
            yield part
    finally:
        if not (part and part.last):
            parts.cancel()


@asynccontextmanager
async def _from_replica(seconds: float | None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError as error:
        raise EngineError(f"no replica has answered in {seconds} s; try again once Ray has started one") from error
    except RayError as error:
        logger.warning("A replica has failed: %s", error)
        raise EngineError(f"the replica has been lost ({type(error).__name__}); try again") from error


class _Labelled:
    """The replicas' metrics as one collector."""

    def __init__(self, texts: list[tuple[str, bytes]]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, text in self._texts:
            for family in text_string_to_metric_families(text.decode()):
                metric = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                metric.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
        return merged.values()
