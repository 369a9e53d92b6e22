"""`trtllm-serve --num_replicas`: copies of a model on Ray Serve, behind one port."""

import asyncio
from importlib.util import find_spec
from typing import Any

from tensorrt_llm.serve.hosting import bind
from tensorrt_llm.serve.settings import ServerSettings


def serve_replicas(
    llm_options: dict[str, Any], settings: ServerSettings, count: int, address: str | None, routing: str
) -> None:
    if find_spec("ray") is None:
        raise ValueError("--num_replicas needs Ray Serve; install this package with its [ray] extra")
    from tensorrt_llm.serve.replicas.cluster import connected

    with bind(settings.host, settings.port) as listener, connected(address) as environment:
        from tensorrt_llm.serve.replicas.deployment import deployed
        from tensorrt_llm.serve.replicas.front import PATIENCE_SECONDS, ReplicaFront

        with deployed(llm_options, settings, count, environment) as handles:
            asyncio.run(ReplicaFront(handles, routing).serve(listener, settings, PATIENCE_SECONDS))
