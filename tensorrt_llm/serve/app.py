"""The routes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from tensorrt_llm import __version__
from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.errors import EngineError, InvalidRequestError, RequestError
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.serve.bodies import Limits
from tensorrt_llm.serve.chat import ChatReply
from tensorrt_llm.serve.chat_template import ChatTemplate
from tensorrt_llm.serve.completions import CompletionReply
from tensorrt_llm.serve.disaggregated.phases import as_phase, health_headers
from tensorrt_llm.serve.errors import error_response
from tensorrt_llm.serve.guard import guarded_app
from tensorrt_llm.serve.protocol import ChatRequest, CompletionRequest, GenerationRequest
from tensorrt_llm.serve.reply import Reply
from tensorrt_llm.serve.service import Service
from tensorrt_llm.serve.settings import ServerSettings
from tensorrt_llm.serve.validation import R, read_body, validate

_REFERENCE = "#/components/schemas/{model}"


def make_app(llm: LLM, settings: ServerSettings) -> FastAPI:
    service, limits = Service(llm, settings), Limits.of(settings.max_body_bytes)
    template = ChatTemplate(service.engine, settings.chat_template, limits)
    executor, started = service.engine.executor, int(time.time())
    app = guarded_app(settings)

    async def reply(http: Request, model: type[R], make: Callable[[R, int], Reply]) -> Response:
        """FastAPI would parse the body itself, on the event loop and without bounds."""
        try:
            body = await read_body(http)
            request = await service.workers.run_if_large(len(body), validate, model, body, limits)
            return as_phase(service, make(request, len(body)), http.headers)
        except (InvalidRequestError, HTTPException):
            service.metrics.requests.labels("refused").inc()
            raise

    @app.post("/v1/completions", openapi_extra=_body_schema(CompletionRequest))
    async def completions(http: Request) -> Response:
        return await reply(http, CompletionRequest, partial(CompletionReply, service))

    @app.post("/v1/chat/completions", openapi_extra=_body_schema(ChatRequest))
    async def chat_completions(http: Request) -> Response:
        return await reply(http, ChatRequest, partial(ChatReply, service, template))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": service.model_name, "object": "model", "created": started, "owned_by": "tensorrt_llm"}
        model |= {"max_model_len": llm.args.max_seq_len}
        adapters = [model | {"id": name, "parent": service.model_name} for name in service.adapters]
        return {"object": "list", "data": [model, *adapters]}

    @app.get("/health")
    async def health() -> Response:
        if executor.failure:
            raise EngineError("the engine has died; the server's log says why")
        return Response(headers=health_headers(service.engine))

    @app.get("/health_generate")
    async def health_generate() -> Response:
        try:
            with service.place_in_queue(1):
                await llm.generate_async([0], SamplingParams(max_tokens=1))
        except RequestError as error:
            return error_response(500, str(error))
        return Response()

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": __version__}

    @app.get("/metrics")
    async def metrics() -> list[dict[str, Any]]:
        return executor.take_stats(0)

    @app.get("/prometheus/metrics")
    async def prometheus_metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    bodies = [(model, "validation") for model in (CompletionRequest, ChatRequest)]
    app.openapi()["components"] = {"schemas": models_json_schema(bodies, ref_template=_REFERENCE)[1]["$defs"]}  # type: ignore[arg-type]
    return app


def _body_schema(model: type[GenerationRequest]) -> dict[str, Any]:
    schema = {"$ref": _REFERENCE.format(model=model.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
