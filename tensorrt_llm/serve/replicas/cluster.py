"""Joins a Ray cluster, or starts one that stays on this machine. Ray reads its variables as it is imported."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def connected(address: str | None) -> Iterator[dict[str, str]]:
    """Yields the environment variables that a replica needs."""
    with ExitStack() as cleanup:
        if address is None:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trtllm-ray-")))
            _configure_local(folder)
        import ray

        cleanup.callback(ray.shutdown)
        if address is not None:
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise ValueError(f"cannot join the Ray cluster {address!r} ({error}); check --ray_address") from error
            yield {}
            return
        home, os.environ["HOME"] = str(Path.home()), str(folder)
        try:
            ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
        finally:
            os.environ["HOME"] = home
        yield {"HOME": home}


def _configure_local(folder: Path) -> None:
    """`folder` becomes the home of Ray's own processes."""
    # Without this file, Ray asks the clouds' metadata services where it runs, even with its usage reports off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / "token").write_text(secrets.token_hex(32))
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this puts its own services on loopback.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN_PATH=str(folder / "token"),
        RAY_worker_niceness="0",
    )
