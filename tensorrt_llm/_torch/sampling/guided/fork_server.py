"""The engine's handle on the process that forks grammar workers. A fork takes milliseconds, and a start a second."""

import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

_PROGRAM = f"{__package__}.worker"


class ForkServer:
    """Any thread may use it. The process starts at first use, and again if it has been lost."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = threading.RLock()  # The garbage collector may call `close`.
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._closed = False

    def fork(self, connection: Connection) -> None:
        """Starts a worker that reads and writes `connection`."""
        with self._lock:
            if self._closed:
                raise RuntimeError("this LLM has been shut down; make a new one")
            if self._socket is None or self._process is None or self._process.poll() is not None:
                self._stop()
                self._socket = self._start()
            socket.send_fds(self._socket, [b"w"], [connection.fileno()])

    def close(self) -> None:
        """Also ends the workers."""
        with self._lock:
            self._closed = True
            self._stop()

    def forget(self) -> None:
        """In a forked child: the process is the parent's, and must still end when the parent does."""
        self._lock, self._process = threading.RLock(), None
        self._stop()

    def _start(self) -> socket.socket:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TOKENIZERS_PARALLELISM": "false",  # A process that forks can have no threads.
            "RUST_BACKTRACE": "0",
        }
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        theirs.setblocking(True)
        with theirs:
            # In a session of its own, it does not get the Ctrl-C that asks a server to drain.
            command = [sys.executable, "-P", "-m", _PROGRAM]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment, start_new_session=True)
        try:
            with Connection(os.dup(self._socket.fileno())) as connection:
                connection.send((self._tokenizer.backend_tokenizer.to_str(), self._vocab_size))
                connection.recv()
        except (EOFError, ConnectionError) as error:
            raise RuntimeError("the fork server ended as it started, and its standard error says why") from error
        except BaseException:  # Such as Ctrl-C, which leaves the exchange half done.
            self._stop()
            raise
        return self._socket

    def _stop(self) -> None:
        if self._socket and self._process:
            self._socket.shutdown(socket.SHUT_WR)
            self._process.wait()
        if self._socket:
            self._socket.close()
        self._socket = self._process = None
