"""On one machine at default settings, each listening socket is on loopback, is private to its user, or needs a secret.

The servers run on a host of their own, which has an address beside loopback and no route out. `-s` prints the sockets.
"""

import ipaddress
import os
import socket
import stat
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import psutil
import pytest
import torch.distributed as dist

from benchmarks.hosts import LINK
from benchmarks.serving import worker_flags
from tensorrt_llm._torch.distributed.ranks import Group
from tests.support.server import children_of, command, front_server, process_server, wait_until

_ACCEPTS_CONNECTIONS = 0x10000  # A flag in /proc/net/unix.


def listening(process):
    """Its TCP listeners and bound UDP sockets as (host, port), and its Unix listeners as paths."""
    rows = [line.split() for line in Path(f"/proc/{process.pid}/net/unix").read_text().splitlines()[1:]]
    accepting = {f"socket:[{row[6]}]" for row in rows if int(row[3], 16) & _ACCEPTS_CONNECTIONS}
    for each in process.net_connections("all"):
        if each.family == socket.AF_UNIX:
            if each.laddr and os.path.realpath(f"/proc/{process.pid}/fd/{each.fd}").rpartition("/")[2] in accepting:
                yield each.laddr
        elif each.status == psutil.CONN_LISTEN or (each.type == socket.SOCK_DGRAM and not each.raddr):
            yield each.laddr.ip.removeprefix("::ffff:"), each.laddr.port


def is_private(path):
    """Connecting takes the right to write the socket, and to enter every folder above it."""
    if not path.is_absolute():  # An abstract socket has no permissions.
        return False
    closed = [not folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) for folder in path.parents]
    return any(closed) or not path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def wants_rays_token(port):
    import grpc

    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=20)
    return refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def guard_of(address):
    if isinstance(address, str):
        return "private" if is_private(Path(address)) else "open"
    if ipaddress.ip_address(address[0]).is_loopback:
        return "loopback"
    return "token" if wants_rays_token(address[1]) else "open"


def guards_of(*servers):
    """One for each socket of the servers and their descendants, after the first server has answered a request."""
    assert servers[0].complete("Hi", max_tokens=2, extra_body={"ignore_eos": True}).usage.completion_tokens == 2
    guards = []
    for server in servers:
        for process in [psutil.Process(server.process.pid), *children_of(server.process)()]:
            for address in listening(process):
                guards.append(guard_of(address))
                print(guards[-1], address, process.pid, process.name())
    return guards


@pytest.mark.post_merge
def test_tensor_parallelism(isolated, tiny_chat, tmp_path):
    with process_server(tmp_path / "log", tiny_chat, "--tp_size=2") as server:
        assert guards_of(server) == ["loopback"] * 3  # The server's, and gloo's on each rank.


@pytest.mark.post_merge
def test_ranks_that_torchrun_starts_on_one_machine(isolated, tiny_chat, tmp_path):
    """torchrun's own port is not ours. gloo would take the interface that it is told, or that of the host's name."""
    log, words = tmp_path / "log", ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--no-python"]
    words += [command("trtllm-serve"), tiny_chat, "--tp_size=2", "--port=0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK}
    with (
        log.open("w") as file,
        subprocess.Popen([command("torchrun"), *words], stderr=file, env=environment) as process,
    ):
        try:
            wait_until(lambda: "Serving on" in log.read_text() or process.poll() is not None, 300)
            hosts = [host for rank in children_of(process)() for host, _ in listening(rank)]
        finally:
            process.terminate()
    assert hosts == ["127.0.0.1"] * 3


@pytest.mark.post_merge
def test_disaggregation(isolated, tiny_chat, tmp_path):
    flags = worker_flags(tmp_path / "options.yaml")
    with ExitStack() as stack:
        context, generation = (stack.enter_context(process_server(tmp_path / x, tiny_chat, *flags)) for x in "cg")
        front = stack.enter_context(front_server(tmp_path, [context], [generation]))
        assert sorted(guards_of(front, context, generation)) == ["loopback"] * 3 + ["private"] * 2


@pytest.mark.post_merge
def test_replicas(isolated, tiny_chat, tmp_path):
    with process_server(tmp_path / "log", tiny_chat, "--num_replicas=2") as server:
        guards, alive = guards_of(server), children_of(server.process)
        server.process.terminate()
        wait_until(lambda: not alive())
    assert (guards.count("open"), guards.count("token")) == (0, 2)


@pytest.mark.parametrize(("given", "interface"), [(None, "lo"), ("ib0", "ib0")])
def test_a_stand_in_for_nccl_is_told_to_stay_on_loopback(monkeypatch, given, interface):
    nccl = Mock(side_effect=lambda *_: os.environ.get("NCCL_SOCKET_IFNAME"))
    monkeypatch.setattr(dist, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    with patch.dict(os.environ, {"NCCL_SOCKET_IFNAME": given} if given else {}):
        group = Group(dist.HashStore(), rank=0, size=1, on_this_machine=1, loopback=True)
        assert group._backend(SimpleNamespace(is_cpu=False)) == interface
