"""Limits of containers, systemd and Slurm, in made-up trees of control groups."""

from pathlib import Path

import pytest
import torch

from tests.support.models import load_tiny

MIB = 2**20
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "40 36 0:36 {root} /sys/fs/cgroup/{controllers} rw,relatime - cgroup cgroup rw,{controllers}"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Takes this process's groups, the mounts, and the files under /sys/fs/cgroup, which pathlib then finds."""
    seen = []

    def redirect(method):
        def call(path, *args, **options):
            if str(path).startswith(("/sys/fs/cgroup", "/proc/self/cgroup", "/proc/self/mountinfo")):
                seen.append(path)
                path = tmp_path / path.relative_to("/")
            return method(path, *args, **options)

        return call

    def set_up(groups, mounts, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        for name in ("open", "stat"):
            monkeypatch.setattr(Path, name, redirect(getattr(Path, name)))

    yield set_up
    assert seen


def in_v2(folder, **limits):
    """With a limit of 9 MiB, 5 are left."""
    files = {"max": "max", "high": "max", "current": 5 * MIB, "stat": f"anon {4 * MIB}\ninactive_file {MIB}"} | limits
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


def in_v1(folder, limit):
    files = {"limit_in_bytes": limit, "usage_in_bytes": 5 * MIB, "stat": f"total_inactive_file {MIB}"}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


MEMORY = {
    "docker": ("0::/", V2, in_v2(".", max=9 * MIB)),
    "memory.high": ("0::/", V2, in_v2(".", max=99 * MIB, high=9 * MIB)),
    "systemd": ("0::/system.slice/llm.service", V2, in_v2("system.slice/llm.service", max=9 * MIB)),
    "slurm": (
        "0::/job/step/task",
        V2,
        in_v2("job", max=9 * MIB) | in_v2("job/step", max=99 * MIB) | in_v2("job/step/task"),
    ),
    "slurm, v1": (
        "4:memory:/job/step\n0::/",
        V1.format(root="/", controllers="memory"),
        in_v1(".", 2**63 - 4096) | in_v1("job", 9 * MIB) | in_v1("job/step", 2**63 - 4096),
    ),
    "docker, v1": ("4:memory:/docker/1f", V1.format(root="/docker/1f", controllers="memory"), in_v1(".", 9 * MIB)),
}


@pytest.mark.parametrize("case", MEMORY)
def test_a_memory_limit_bounds_the_pool(machine, tiny_llama, case):
    machine(*MEMORY[case])
    llm = load_tiny(tiny_llama, cache={"free_gpu_memory_fraction": 0.5}, device="cpu")
    assert llm._engine.pool.memory.nbytes == 2.5 * MIB


V1_CPU = "2:cpu,cpuacct:/docker/1f", V1.format(root="/docker/1f", controllers="cpu,cpuacct")
QUOTAS = {
    "docker --cpus 2": (("0::/", V2), {"cpu.max": "200000 100000"}, 2),
    "half a core, above": (("0::/a/b", V2), {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
    "v1": (V1_CPU, {"cpu,cpuacct/cpu.cfs_quota_us": 250000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 2),
    "v1, none": (V1_CPU, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 3),
    "more than the host has": (("0::/", V2), {"cpu.max": "800000 100000"}, 3),
    "OMP_NUM_THREADS": (("0::/", V2), {"cpu.max": "200000 100000"}, 3),
}


@pytest.mark.parametrize("case", QUOTAS)
def test_a_cpu_quota_bounds_the_threads(machine, tiny_llama, monkeypatch, request, case):
    (groups, mounts), files, expected = QUOTAS[case]
    machine(groups, mounts, files)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    if case != "OMP_NUM_THREADS":
        monkeypatch.delenv("OMP_NUM_THREADS")
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(3)  # As on a host with that many cores.
    load_tiny(tiny_llama, device="cpu")
    assert torch.get_num_threads() == expected
