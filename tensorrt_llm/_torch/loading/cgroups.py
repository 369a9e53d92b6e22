"""The limits that Linux's control groups put on this process, as Docker, Kubernetes, systemd and Slurm set them."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

from tensorrt_llm.logger import logger

# The files with a limit, the file with the usage, and the statistic of the file cache in it that can be dropped.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", "inactive_file"),  # cgroup v2
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),  # v1
)


def _read(path: Path) -> str:
    """Empty if this system or group does not have the file, or hides it."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except (FileNotFoundError, PermissionError):
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of all above it, since each one's limit binds."""
    own: dict[str, PurePosixPath] = {}  # By controller in v1, and under "" in v2.
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _read(Path("/proc/self/mountinfo")).splitlines():
        fields = line.split(" ")
        (root, mount_point), (kind, _, options) = fields[3:5], fields[-3:]
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            path_in_tree = own.get("" if kind == "cgroup2" else controller)
            # A container mounts only its own part of the tree.
            if path_in_tree is not None and path_in_tree.is_relative_to(root):
                below = path_in_tree.relative_to(root)
                yield from (Path(mount_point) / each for each in (below, *below.parents))


def memory_headroom() -> int | None:
    """The bytes that this process can still take before it is killed or throttled, if anything limits that."""
    headrooms = []
    for folder in _groups("memory"):
        for limit_files, usage_file, droppable in _MEMORY_FILES:
            if limits := [int(limit) for name in limit_files if (limit := _read(folder / name)).isdigit()]:
                statistics = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                headrooms.append(min(limits) - int(_read(folder / usage_file) or 0) + int(statistics.get(droppable, 0)))
    return min(headrooms, default=None)


def _cpu_quota() -> float | None:
    """In cores."""
    quotas = []
    for folder in _groups("cpu"):
        v1 = [_read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        quota, period = _read(folder / "cpu.max").split() or v1
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def limit_threads() -> None:
    """torch starts a thread for each of the host's cores. Under a quota they use it up, and then all of them wait."""
    if "OMP_NUM_THREADS" in os.environ or (quota := _cpu_quota()) is None:
        return
    if (threads := max(1, int(quota))) < torch.get_num_threads():
        logger.info("Using %d threads, since the CPU quota is %g cores; OMP_NUM_THREADS overrides that", threads, quota)
        torch.set_num_threads(threads)
