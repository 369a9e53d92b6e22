"""Limits on a connection while no route reads from it. uvicorn only closes one that is idle after a reply."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorrt_llm.serve.errors import Json, error_body

_MAX_HEADER_BYTES = 64 * 2**10
# A turn of the event loop reads this much of every upload, while all else waits. asyncio's own size is 256 KiB.
_BYTES_PER_READ = 16 * 2**10


class Connection(HttpToolsProtocol, asyncio.BufferedProtocol):
    """Ends if a request's headers take over `timeout` seconds, or if the client takes none of a reply for as long."""

    timeout: float

    @classmethod
    def with_timeout(cls, seconds: float) -> type["Connection"]:
        return type(cls.__name__, (cls,), {"timeout": seconds})

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._buffer = memoryview(bytearray(_BYTES_PER_READ))
        self._header_bytes = 0  # Received since the last piece of a body. httptools would keep any number.
        self._unsent = 0  # Bytes in the write buffer when the timer started.
        self._timer = self.loop.call_later(self.timeout, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))

    def data_received(self, data: bytes) -> None:
        """uvloop calls this directly."""
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are over {_MAX_HEADER_BYTES:,} bytes; send less")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._header_bytes = 0
        self._restart_timer()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        """uvicorn's own is plain text."""
        response = Json(error_body(400, msg), 400, {"Connection": "close"})
        lines = [b"HTTP/1.1 400 Bad Request", *(b": ".join(header) for header in response.raw_headers)]
        self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.close()

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(self.timeout, self._check)
        self._unsent = self.transport.get_write_buffer_size()

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        has_request = self.cycle is not None and not self.cycle.response_complete
        if unsent == self._unsent > 0 or not (unsent or has_request):
            self.transport.abort()
        else:
            self._restart_timer()
