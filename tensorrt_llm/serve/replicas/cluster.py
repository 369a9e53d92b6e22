"""Joins a Ray cluster, or starts one that stays on this machine. Ray reads its variables as it is imported."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def connected(address: str | None) -> Iterator[dict[str, str]]:
    """Yields the environment variables that a replica needs."""
    if address is None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # On any system this makes Ray listen on loopback alone. Whoever reaches its ports can run code.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    with ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        if address is None:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trtllm-ray-"))
            with _home_with_cluster_file(Path(folder)):
                ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
            yield {"HOME": str(Path.home())}
        else:
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise ValueError(f"cannot join the Ray cluster {address!r} ({error}); check --ray_address") from error
            yield {}


@contextmanager
def _home_with_cluster_file(folder: Path) -> Iterator[None]:
    """Without this file, Ray asks the clouds' metadata services where it runs, even with its usage reports off."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    os.environ.update(HOME=str(folder), PYTHONUSERBASE=site.getuserbase())
    try:
        yield
    finally:
        os.environ["HOME"] = home
