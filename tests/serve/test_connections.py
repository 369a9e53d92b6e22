"""Clients that send too slowly, read too slowly, or send what is not HTTP."""

import http.client
import json
import socket
import time
from contextlib import ExitStack

import pytest

from tensorrt_llm import LLM
from tests.support.server import held, process_server, thread_server, wait_until


@pytest.fixture(scope="module")
def impatient(tiny_chat):
    with thread_server(LLM(tiny_chat), client_timeout=1) as server:
        yield server


def connect(server, sent):
    client = socket.socket()
    client.settimeout(90)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    client.sendall(sent)
    return client


def head(length):
    return (
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        % length
    )


def request(**fields):
    body = json.dumps(fields).encode()
    return head(len(body)) + body


def answer(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, json.loads(response.read())


def check_all_are_closed(server, silent, half_sent):
    with ExitStack() as clients:
        starts = [b"", b"POST /v1/comp", b"GET /health HTTP/1.1\r\nHost: a\r\n"]
        quiet = [clients.enter_context(connect(server, starts[at % 3])) for at in range(silent)]
        slow = [clients.enter_context(connect(server, head(100) + b'{"prompt": ')) for _ in range(half_sent)]
        assert server.complete("a", max_tokens=1).choices
        for client in slow:
            status, body = answer(client)
            assert (status, "--client_timeout" in body["error"]["message"]) == (408, True)
        assert {client.recv(1) for client in quiet + slow} == {b""}


def test_silent_sockets_and_half_sent_bodies_are_closed(impatient):
    check_all_are_closed(impatient, 30, 10)


@pytest.mark.post_merge
def test_hundreds_of_them_are_closed_by_default(tiny_chat, tmp_path):
    with process_server(tmp_path / "log", tiny_chat) as server:
        check_all_are_closed(server, 500, 100)
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_refused_body_cannot_keep_its_connection_by_trickling_on(impatient):
    with connect(impatient, head(10**9)) as client:
        assert answer(client)[0] == 413

        def trickle():
            for _ in range(600):
                client.sendall(b" ")
                time.sleep(0.1)

        with pytest.raises(ConnectionError):
            trickle()


def test_a_steady_upload_and_a_slow_answer_outlast_the_deadline(impatient, monkeypatch):
    whole = request(prompt="a", max_tokens=1, user="a" * 600_000)
    with connect(impatient, whole[:500_000]) as client:
        with held(impatient.llm, monkeypatch):
            time.sleep(1.2)
            client.sendall(whole[500_000:])
            time.sleep(1.2)
        assert answer(client)[0] == 200


@pytest.mark.parametrize(
    "sent", [b"GET /health HTTP/1.1\r\nX: " + b"a" * 2**16, b"\0\r\n\r\n"], ids=["long", "not HTTP"]
)
def test_bad_headers_get_a_json_error(impatient, sent):
    with connect(impatient, sent) as client:
        status, body = answer(client)
        assert (status, body["error"]["code"], client.recv(1)) == (400, "400", b"")


def test_a_stream_that_nobody_reads_is_ended(impatient):
    before = impatient.metrics()["requests_total:disconnected"]
    with connect(impatient, request(prompt="a" * 250, n=128, echo=True, logprobs=20, max_tokens=1, stream=True)):
        wait_until(lambda: impatient.metrics()["requests_total:disconnected"] > before)
    assert impatient.complete("a", max_tokens=1).choices
