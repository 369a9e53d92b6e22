"""The front of the replicas: how it reaches one through Ray, and the routes that ask them all."""

import asyncio
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from tensorrt_llm.errors import EngineError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.fleet import Attempt, Fleet, Server, ServerLostError
from tensorrt_llm.serve.front import Front
from tensorrt_llm.serve.parts import Parts
from tensorrt_llm.serve.relay import Call
from tensorrt_llm.serve.settings import ServerSettings

PATIENCE_SECONDS = 30  # With a silent replica, and for Ray to start one when there is none.


class RayServer(Server):
    """A deployment of one replica, in which Ray starts another if that one is lost."""

    drains = False

    def __init__(self, number: int, handle: DeploymentHandle[Any]) -> None:
        super().__init__(f"replica {number}")
        self._handle, self.replica_id = handle, ""
        self._streaming: Any = handle.options(stream=True)

    async def send(self, call: Call) -> Parts:
        with _lost_on_error():
            parts, last = self._streaming.answer.remote(call), False
            try:
                while not last:
                    part = await anext(parts)
                    last = part.last
                    yield part
            finally:
                if not last:
                    parts.cancel()

    async def check(self) -> int:
        """A broadcast fails at once if there is no replica, where a call would wait for the next."""
        with _lost_on_error():
            self.replica_id, status = (await self._handle.broadcast("health").results_async())[0]
        return int(status)


@contextmanager
def _lost_on_error() -> Iterator[None]:
    try:
        yield
    except (RayError, RayServeException) as error:
        logger.debug("Ray says: %s", error)
        raise ServerLostError(f"has been lost ({type(error).__name__})") from error


class ReplicaFront(Front):
    def __init__(self, handles: Sequence[DeploymentHandle[Any]], routing: str) -> None:
        self._replicas = [RayServer(number, handle) for number, handle in enumerate(handles)]
        fleet = Fleet("replica", self._replicas, PATIENCE_SECONDS, in_turn=routing == "round_robin")
        super().__init__(fleet, wait_seconds=PATIENCE_SECONDS)

    def make_app(self, settings: ServerSettings) -> FastAPI:
        app = super().make_app(settings)

        @app.get("/metrics")
        async def metrics() -> list[dict[str, Any]]:
            bodies = await self._from_each("/metrics")
            return [step | {"replica": name} for name, body in bodies for step in json.loads(body)]

        @app.get("/prometheus/metrics")
        async def prometheus_metrics() -> Response:
            text = generate_latest(_Labelled(await self._from_each("/prometheus/metrics")))
            return Response(text, media_type=CONTENT_TYPE_LATEST)

        app.api_route("/{path:path}", methods=["GET", "POST"])(self.relay)
        return app

    async def _from_each(self, path: str) -> list[tuple[str, bytes]]:
        """Each well replica's id, and its answer to a GET."""

        async def read(replica: RayServer) -> tuple[str, bytes] | None:
            try:
                async with aclosing(Attempt().exchange(replica, Call("GET", path))) as parts:
                    return replica.replica_id, (await anext(parts)).body
            except EngineError as error:
                logger.warning("Its figures are left out: %s", error)
                return None

        return list(filter(None, await asyncio.gather(*(read(each) for each in self._replicas if not each.left_out))))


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
