"""Runs an app on a port, until a signal drains it."""

import asyncio
import ipaddress
import logging
import signal
import socket

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorrt_llm.errors import EngineError
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.connection import Connection
from tensorrt_llm.serve.errors import ErrorResponse, body_of
from tensorrt_llm.serve.parts import error_event
from tensorrt_llm.serve.settings import ServerSettings

_SECONDS_TO_SEND_ERRORS = 2


def bind(host: str, port: int) -> socket.socket:
    """Call it first, so that a taken port shows before a long load. Connections are refused until `host_app`."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot serve on {host}:{port} ({error}); choose another --host or --port") from error
    return listener


class _Draining:
    """uvicorn cancels the requests that outlast the drain. This ends each with an error that its client can read."""

    def __init__(self, app: ASGIApp, seconds: int) -> None:
        self._app = app
        self._error = EngineError(
            f"the server is shutting down, and the request has not finished within --drain_seconds ({seconds}); "
            "send it again"
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Message | None = None
        events = 0

        async def noting(message: Message) -> None:
            nonlocal last, events
            await send(message)
            last, events = message, events + message.get("body", b"").count(b"\n\n")

        try:
            await self._app(scope, receive, noting)
        except asyncio.CancelledError:
            if last is None:
                await ErrorResponse(body_of(self._error))(scope, receive, send)
            elif last.get("more_body"):
                await send({"type": "http.response.body", "body": error_event(self._error, scope["path"], events)})


def make_server(app: ASGIApp, settings: ServerSettings) -> uvicorn.Server:
    config = uvicorn.Config(
        _Draining(app, settings.drain_seconds),
        http=Connection.with_timeout(settings.client_timeout),
        lifespan="off",
        ws="none",
        log_level=logger.level,
        access_log=logger.isEnabledFor(logging.DEBUG),
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    return uvicorn.Server(config)


async def host_app(app: ASGIApp, listener: socket.socket, settings: ServerSettings) -> None:
    server = make_server(app, settings)
    # uvicorn raises the signal again once it has drained, which by default would end the process as killed.
    for stopping in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stopping, server.handle_exit)
    listener.listen(server.config.backlog)
    address, port = listener.getsockname()[:2]
    if settings.api_key is None and not ipaddress.ip_address(address).is_loopback:
        logger.warning("Whoever can reach %s may use this server; set TLLM_API_KEY to require a key", address)
    logger.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    await server.serve([listener])
    if cancelled := server.server_state.tasks:
        await asyncio.wait(cancelled, timeout=_SECONDS_TO_SEND_ERRORS)
