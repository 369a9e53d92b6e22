"""What the manual of release 0.1.0 promises. These tests change only with an upgrade step in the changelog."""

import pytest

from tensorrt_llm import LLM


@pytest.fixture(scope="session")
def llm(tiny_chat):
    """Each byte is a token. Reuse is off, so that a repeated request gives the same bits."""
    with LLM(tiny_chat, kv_cache_config={"enable_block_reuse": False}) as made:
        yield made
