import pytest

from tensorrt_llm import LLM, KvCacheConfig
from tests.support.server import save_tiny_chat, thread_server


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    return save_tiny_chat(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def tiny(tiny_chat):
    llm = LLM(tiny_chat, kv_cache_config=KvCacheConfig(dtype="nvfp4"), enable_iter_perf_stats=True)
    with thread_server(llm, served_model_name="org/tiny") as server:
        yield server
