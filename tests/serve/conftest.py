import pytest

from tensorrt_llm import LLM, KvCacheConfig
from tests.support.server import thread_server


@pytest.fixture(scope="module")
def tiny(tiny_chat):
    llm = LLM(tiny_chat, kv_cache_config=KvCacheConfig(dtype="nvfp4"), enable_iter_perf_stats=True)
    with thread_server(llm, served_model_name="org/tiny") as server:
        yield server
