"""Large, deep, repetitive and invalid bodies against a real server process, under caps on memory and time."""

import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from benchmarks import tiny_model
from benchmarks.costly_bodies import random_cases, worst_cases
from benchmarks.worst_requests import SERVER_FLAGS, TARGETS, watching
from tests.support.server import process_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads the workers' proportional set size")


@contextmanager
def watched_server(folder):
    """Gives a function that sends a case, and returns its statuses. A neighbour streams all the while."""

    def send(case):
        harm = measure(case)
        assert max(harm.statuses) < 500, harm
        assert harm.megabytes < TARGETS["megabytes"], harm
        return harm.statuses

    with process_server(folder / "log", tiny_model.save(folder / "model"), *SERVER_FLAGS) as server:
        with watching(server.url, server.process) as measure:
            yield send
        assert server.process.poll() is None
    assert "Traceback" not in (folder / "log").read_text()


@pytest.fixture(scope="module")
def send(tmp_path_factory):
    with watched_server(tmp_path_factory.mktemp("costly")) as send:
        yield send


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("negative token ids", 400),
        ("wrong messages", 400),
        ("deep arrays", 400),
        ("4 MiB of words", 400),
        ("4 MiB of words in chat", 400),
        ("4 MiB of words, truncated", 200),
        ("4 MiB of words in chat, truncated", 200),
        ("128 long scored echoes", 400),
        ("a chain of $refs", 400),
    ],
)
def test_a_costly_body_harms_nobody(send, name, status):
    (case,) = worst_cases(0, lambda each: each == name)
    assert send(case) == {status: case.copies}


def test_random_bodies_harm_nobody(send):
    statuses = sum(map(send, random_cases(0, 60, size=100)), Counter())
    assert min(statuses[200], statuses[400]) >= 5


@pytest.mark.post_merge
def test_all_the_worst_bodies_harm_nobody(tmp_path):
    with watched_server(tmp_path) as send:
        assert sum(map(send, worst_cases(1)), Counter()).keys() == {200, 400, 429}


@pytest.mark.post_merge
def test_a_thousand_random_bodies_harm_nobody(send):
    statuses = sum(map(send, random_cases(1, 1000, size=200_000)), Counter())
    assert min(statuses[200], statuses[400]) >= 100
