"""Where the ranks come from: processes that the leader starts on this machine, or those that torchrun has started."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import cache

import torch
import torch.distributed as dist

from tensorrt_llm._torch.distributed.commands import Followers
from tensorrt_llm._torch.distributed.ranks import Group, rank_timeout
from tensorrt_llm.errors import RankError

_PREFIX = "tensorrt_llm"


def torchrun_rank(size: int) -> int | None:
    """This process's rank, if it is one of several that torchrun has started for a model of `size` ranks."""
    started = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if size == 1 or started == 1:
        return None
    if started != size:
        raise ValueError(
            f"tensor_parallel_size is {size} but torchrun has started {started} processes; make them equal"
        )
    return int(os.environ["RANK"])


def ranks_on_this_machine(size: int) -> int:
    return size if torchrun_rank(size) is None else int(os.environ["LOCAL_WORLD_SIZE"])


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"])


def join_torchrun() -> Group:
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"{_PREFIX}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    store.set(f"ready {rank}", "")
    store.wait([f"ready {each}" for each in range(size)])
    here = ranks_on_this_machine(size)
    return Group(store, rank, size, here, loopback=here == size)


@cache
def torchrun_followers() -> Followers:
    """It serves every model of this process, and ends with it."""

    def stop(followers: Followers) -> None:
        if not followers.failure:
            followers.send("quit", 0)

    return Followers(join_torchrun(), stop)


def start_followers(size: int, module: str, on_cpu: bool) -> Followers:
    """Runs `module` once for each follower. It is to call `join_leader`."""
    rank_timeout()
    with ExitStack() as cleanup:
        path = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trtllm-ranks-")), "store")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if on_cpu and "OMP_NUM_THREADS" not in os.environ:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, torch.get_num_threads() // size))
            environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        processes = {}
        for rank in range(1, size):
            command = [sys.executable, "-P", "-m", module, path, str(rank), str(size)]
            # In a session of its own, it does not get the Ctrl-C that asks a server to drain.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
            processes[rank] = cleanup.enter_context(process)
            cleanup.callback(process.kill)
        store = dist.FileStore(path, -1)
        while not store.check([f"ready {rank}" for rank in processes]):
            for rank, process in processes.items():
                if process.poll() is not None:
                    raise RankError(f"rank {rank} ended with status {process.returncode} as it started")
            time.sleep(0.05)
        store.set("ready 0", "")
        ranks, stopping = Group(store, 0, size, size, loopback=True), cleanup.pop_all()
    return Followers(ranks, lambda _: stopping.close())


def ignore_stop_signals() -> None:
    """For a follower. systemd and torchrun signal every rank, and the leader needs the others while it drains."""
    for stopping in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stopping, signal.SIG_IGN)


def join_leader() -> Group:
    def end_with_leader() -> None:
        os.read(sys.stdin.fileno(), 1)  # Nothing is written to it. It closes however the leader ends.
        os._exit(1)

    ignore_stop_signals()
    threading.Thread(target=end_with_leader, daemon=True).start()
    path, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    store = dist.FileStore(path, -1)
    store.set(f"ready {rank}", "")
    store.wait(["ready 0"])
    return Group(store, rank, size, size, loopback=True)
