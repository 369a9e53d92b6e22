"""The package's logger. The TLLM_LOG_LEVEL environment variable sets its level."""

import logging
import os

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_UPSTREAM_LEVELS = {"trace": logging.DEBUG, "verbose": logging.DEBUG, "internal_error": logging.CRITICAL}


def _make_logger() -> logging.Logger:
    name = os.environ.get("TLLM_LOG_LEVEL") or "info"
    level = (_LEVELS | _UPSTREAM_LEVELS).get(name.lower())
    if level is None:
        raise ValueError(f"TLLM_LOG_LEVEL is {name!r} but must be one of: {', '.join(_LEVELS)}")
    made = logging.getLogger("tensorrt_llm")
    made.setLevel(level)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(name)s] %(levelname)s: %(message)s"))
    # Once the program sets up logging, its handlers print our records, and this one would repeat them.
    handler.addFilter(lambda _: not logging.getLogger().handlers)
    made.addHandler(handler)
    return made


logger = _make_logger()
