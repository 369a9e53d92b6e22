"""Starts the replicas, each with its share of the cluster, and ends them."""

import math
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from tensorrt_llm.config.options_file import overlaid
from tensorrt_llm.logger import logger
from tensorrt_llm.serve.replicas.replica import Replica
from tensorrt_llm.serve.settings import ServerSettings

_CPU_POOLS_FRACTION = 0.5  # Of a node's free memory, for all its replicas. By itself each would take a quarter.
_SIZE_LIMITS = ("free_gpu_memory_fraction", "max_gpu_total_bytes", "max_tokens")


@contextmanager
def deployed(
    llm_options: dict[str, Any], settings: ServerSettings, count: int, environment: dict[str, str]
) -> Iterator[list[DeploymentHandle[Any]]]:
    """Each replica is an application of its own, so that the front chooses among them, and not Ray."""
    logging = {"log_level": "WARNING", "enable_access_log": False}
    share = _share(llm_options, count)
    if "num_cpus" in share:
        llm_options = _sharing_memory(llm_options, math.ceil(count / len(_cores_by_node())))
    deployment: Any = serve.deployment(
        ray_actor_options=share | {"runtime_env": {"env_vars": environment}},
        max_ongoing_requests=2**20,  # A replica has a queue, and a limit, of its own.
        health_check_period_s=2,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=logging,
    )(Replica)
    prefix = f"trtllm-{secrets.token_hex(4)}"
    names = [f"{prefix}-{number}" for number in range(count)]
    serve.start(proxy_location="Disabled", logging_config=logging)
    logger.info("Starting %d replicas, as the Ray Serve applications %s-*", count, prefix)
    try:
        try:
            arguments = llm_options, replace(settings, api_key=None), logger.level
            handles = serve.run_many([serve.RunTarget(deployment.bind(*arguments), name, None) for name in names])
        except RuntimeError as error:
            statuses = [status for name, status in serve.status().applications.items() if name in names]
            parts = [each for status in statuses for each in status.deployments.values()]
            report = "\n".join(each.message for each in parts if each.status == "DEPLOY_FAILED")
            cause = (report or str(error)).strip().splitlines()[-1]  # A traceback's last line.
            raise ValueError(f"the replicas cannot start: {cause}") from error
        yield handles
    finally:
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(serve.delete, names))


def _share(llm_options: dict[str, Any], count: int) -> dict[str, Any]:
    """Ray gives a replica as many threads as it has CPUs."""
    free, device = ray.available_resources(), str(llm_options.get("device") or "")
    if device.startswith("cuda") or (not device and "GPU" in ray.cluster_resources()):
        ranks, gpus = llm_options.get("tensor_parallel_size", 1), free.get("GPU", 0)
        if gpus < count * ranks:
            raise ValueError(
                f"{count} replicas need {count * ranks} GPUs but the cluster has {gpus:g} free; lower --num_replicas"
            )
        return {"num_gpus": ranks}
    cores = _cores_by_node()
    if not free.get("CPU"):
        raise ValueError("the Ray cluster has no free CPU; add a node, or end what runs there")
    share = min(min(cores) / math.ceil(count / len(cores)), free["CPU"] / count)
    return {"num_cpus": int(share) or math.floor(share * 1000) / 1000}


def _cores_by_node() -> list[float]:
    return [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]


def _sharing_memory(llm_options: dict[str, Any], on_one_node: int) -> dict[str, Any]:
    """A CPU pool's memory counts as free until it is used, so replicas cannot see what the others will take."""
    cache = llm_options.get("kv_cache_config", {})
    if on_one_node <= 2 or any(cache.get(name) for name in _SIZE_LIMITS):
        return llm_options
    return overlaid(llm_options, {"kv_cache_config": {"free_gpu_memory_fraction": _CPU_POOLS_FRACTION / on_one_node}})
