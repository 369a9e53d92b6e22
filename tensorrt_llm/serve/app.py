"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from tensorrt_llm import __version__
from tensorrt_llm.config.sampling_params import SamplingParams
from tensorrt_llm.errors import EngineError, RequestError
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.serve.chat import ChatReply
from tensorrt_llm.serve.chat_template import ChatTemplate
from tensorrt_llm.serve.completions import CompletionReply
from tensorrt_llm.serve.errors import error_response
from tensorrt_llm.serve.guard import guarded_app
from tensorrt_llm.serve.protocol import ChatRequest, CompletionRequest
from tensorrt_llm.serve.service import Service
from tensorrt_llm.serve.settings import ServerSettings


def make_app(llm: LLM, settings: ServerSettings) -> FastAPI:
    service, template = Service(llm, settings), ChatTemplate(llm.tokenizer, settings.chat_template)
    executor, started = service.engine.executor, int(time.time())
    app = guarded_app(settings)

    @app.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        return CompletionReply(service, request)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest) -> Response:
        return ChatReply(service, template, request)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": service.model_name, "object": "model", "created": started, "owned_by": "tensorrt_llm"}
        return {"object": "list", "data": [model | {"max_model_len": llm.args.max_seq_len}]}

    @app.get("/health")
    async def health() -> Response:
        if executor.failure:
            raise EngineError("the engine has died; the server's log says why")
        return Response()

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

    return app
