"""The routes."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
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
from tensorrt_llm.serve import paths, tokenizing
from tensorrt_llm.serve.chat import ChatReply
from tensorrt_llm.serve.completions import CompletionReply
from tensorrt_llm.serve.disaggregated.phases import as_phase, health_headers
from tensorrt_llm.serve.errors import Json, error_response
from tensorrt_llm.serve.guard import guarded_app
from tensorrt_llm.serve.messages.body import CountRequest, MessagesRequest
from tensorrt_llm.serve.messages.reply import MessagesReply
from tensorrt_llm.serve.protocol import ChatRequest, CompletionRequest, RequestBody
from tensorrt_llm.serve.reply import Reply
from tensorrt_llm.serve.responses.body import ResponsesRequest
from tensorrt_llm.serve.responses.reply import ResponsesReply
from tensorrt_llm.serve.responses.store import ResponseStore
from tensorrt_llm.serve.service import Service
from tensorrt_llm.serve.settings import ServerSettings
from tensorrt_llm.serve.validation import R, read_body, validate

_REFERENCE = "#/components/schemas/{model}"


def make_app(llm: LLM, settings: ServerSettings) -> FastAPI:
    app, service, store = guarded_app(settings), Service(llm, settings), ResponseStore(settings.max_stored_bytes)
    _add_store_routes(app, store)
    _add_model_routes(app, service)
    _add_reporting_routes(app, service)
    bodies: list[type[RequestBody]] = []

    def post(path: str, model: type[R], answer: Callable[[R, int, Request], Response], is_quick: bool = True) -> None:
        """FastAPI would parse the body itself, on the event loop and without bounds."""

        async def route(http: Request) -> Response:
            try:
                body = await read_body(http)
                run = service.workers.run_if_large if is_quick else service.tokenizing_threads.run
                return await run(len(body), lambda: answer(validate(model, body, service.limits), len(body), http))
            except (InvalidRequestError, HTTPException):
                service.metrics.requests.labels("refused").inc()
                raise

        bodies.append(model)
        schema = {"$ref": _REFERENCE.format(model=model.__name__)}
        content = {"required": True, "content": {"application/json": {"schema": schema}}}
        app.post(path, openapi_extra={"requestBody": content})(route)

    def generating(make: Callable[[R, int], Reply]) -> Callable[[R, int, Request], Response]:
        return lambda request, size, http: as_phase(service, make(request, size), http.headers)

    def counting(count: Callable[[Service, R], dict[str, Any]]) -> Callable[[R, int, Request], Response]:
        return lambda request, *_: Json(count(service, request))

    post(paths.COMPLETIONS, CompletionRequest, generating(partial(CompletionReply, service)))
    post(paths.CHAT, ChatRequest, generating(partial(ChatReply, service)))
    post(paths.MESSAGES, MessagesRequest, generating(lambda x, size: MessagesReply(service, x.as_chat(), size)))
    # A short body can name a long stored conversation.
    post(paths.RESPONSES, ResponsesRequest, generating(partial(ResponsesReply, service, store)), is_quick=False)
    post(paths.COUNT_TOKENS, CountRequest, counting(tokenizing.count_tokens), is_quick=False)
    post(paths.DETOKENIZE, tokenizing.DetokenizeRequest, counting(tokenizing.detokenize), is_quick=False)
    for path in (paths.TOKENIZE, paths.UPSTREAM_TOKENIZE):
        post(path, tokenizing.TokenizeRequest, counting(tokenizing.tokenize), is_quick=False)
    schemas = models_json_schema([(model, "validation") for model in bodies], ref_template=_REFERENCE)
    app.openapi()["components"]["schemas"] |= schemas[1]["$defs"]
    return app


def _add_store_routes(app: FastAPI, store: ResponseStore) -> None:
    @app.get(paths.RESPONSE)
    async def stored_response(response_id: str) -> Response:
        return Response(store.get(response_id).response, media_type=Json.media_type)

    @app.delete(paths.RESPONSE)
    async def delete_response(response_id: str) -> dict[str, Any]:
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @app.get(paths.CONVERSATION, include_in_schema=False)
    async def stored_conversation(response_id: str) -> Response:
        return Response(store.get(response_id).conversation, media_type=Json.media_type)


def _add_model_routes(app: FastAPI, service: Service) -> None:
    engine, started = service.engine, int(time.time())
    cache = {
        "dtype": engine.args.kv_cache_config.dtype,
        "bytes_per_token": engine.cache_bytes_per_token,
        "bf16_bytes_per_token": engine.bf16_bytes_per_token,
    }

    def described(name: str) -> dict[str, Any]:
        """With OpenAI's fields and Anthropic's."""
        model = {"id": name, "object": "model", "created": started, "owned_by": "tensorrt_llm"}
        model |= {"type": "model", "display_name": name, "created_at": datetime.fromtimestamp(started, UTC).isoformat()}
        model |= {"max_model_len": engine.args.max_seq_len, "kv_cache": cache, "lifecycle": "active"}
        return model | ({"parent": service.model_name} if name in service.adapters else {})

    @app.get(paths.MODELS)
    async def models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": list(map(described, (service.model_name, *service.adapters))),
            "has_more": False,
        }

    @app.get(paths.MODEL)
    async def model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return described(name if name in service.adapters else service.model_name)


def _add_reporting_routes(app: FastAPI, service: Service) -> None:
    llm, executor = service.llm, service.engine.executor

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
