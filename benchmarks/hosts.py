"""Two hosts on this machine: network namespaces joined by one link, with no route out. It needs root and iproute2."""

import ctypes
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

LINK = "link0"
_NETWORK_NAMESPACE = 0x40000000  # CLONE_NEWNET


def obstacle() -> str | None:
    if not (shutil.which("ip") and shutil.which("unshare")):
        return "two hosts need Linux and iproute2"
    tried = subprocess.run(["unshare", "--net", "true"], capture_output=True, text=True)
    return f"two hosts need the right to make network namespaces ({tried.stderr.strip()})" if tried.returncode else None


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _join(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _NETWORK_NAMESPACE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @contextmanager
    def inside(self) -> Iterator[None]:
        """The sockets, threads and processes that this thread makes meanwhile are this host's."""
        with open("/proc/thread-self/ns/net") as before, open(f"/run/netns/{self.name}") as namespace:
            _join(namespace.fileno())
            try:
                yield
            finally:
                _join(before.fileno())

    def limit_rate(self, megabits: int) -> None:
        """Of what it sends."""
        _run(f"tc -n {self.name} qdisc replace dev {LINK} root tbf rate {megabits}mbit burst 256kb latency 50ms")

    def bytes_sent(self) -> int:
        """As the link counts them, with all headers."""
        with self.inside(), open("/proc/thread-self/net/dev") as table:
            return next(int(line.partition(":")[2].split()[8]) for line in table if line.split(":")[0].strip() == LINK)


@contextmanager
def two_hosts() -> Iterator[list[Host]]:
    hosts = [Host(f"trtllm-{secrets.token_hex(4)}", f"10.77.0.{number}") for number in (1, 2)]
    with ExitStack() as cleanup:
        for host in hosts:
            _run(f"ip netns add {host.name}")
            cleanup.callback(_run, f"ip netns delete {host.name}")
        _run(f"ip -n {hosts[0].name} link add {LINK} type veth peer name {LINK} netns {hosts[1].name}")
        for host in hosts:
            for words in (f"address add {host.address}/24 dev {LINK}", f"link set {LINK} up", "link set lo up"):
                _run(f"ip -n {host.name} {words}")
        yield hosts
