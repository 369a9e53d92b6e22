"""Runs an app on a port, until a signal drains it."""

import ipaddress
import logging
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from tensorrt_llm.logger import logger
from tensorrt_llm.serve.settings import ServerSettings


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


async def host_app(app: ASGIApp, listener: socket.socket, settings: ServerSettings) -> None:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level=logger.level,
        access_log=logger.isEnabledFor(logging.DEBUG),
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, which by default would end the process as killed.
    for stopping in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stopping, server.handle_exit)
    listener.listen(config.backlog)
    address, port = listener.getsockname()[:2]
    if settings.api_key is None and not ipaddress.ip_address(address).is_loopback:
        logger.warning("Whoever can reach %s may use this server; set TLLM_API_KEY to require a key", address)
    logger.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    await server.serve([listener])
