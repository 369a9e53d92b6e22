"""Engines and ranks on different real GPUs of one machine."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.models import kl, load_tiny, our_logits, random_prompts

pytestmark = [pytest.mark.gpus, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


@pytest.mark.parametrize("dtype", ["float16", "nvfp4"])
def test_two_engines_run_at_once_each_on_its_own_gpu(tiny_llama, dtype):
    prompts, cache = random_prompts(150), {"dtype": dtype, "max_tokens": 1024}
    llms = [load_tiny(tiny_llama, "float32", cache, device=f"cuda:{index}") for index in range(2)]
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda llm: our_logits(llm, prompts, 8)[0][1], llms)
    assert [llm._engine.pool.memory.device.index for llm in llms] == [0, 1]
    assert kl(first, second) < 1e-5


@pytest.mark.parametrize("dtype", ["float16", "nvfp4"])
def test_two_ranks_match_one(tiny_llama, dtype):
    prompts, cache = random_prompts(150), {"dtype": dtype, "max_tokens": 1024}
    logits = []
    for size in (1, 2):
        with load_tiny(tiny_llama, "float32", cache, device="cuda", tensor_parallel_size=size) as llm:
            logits.append(our_logits(llm, prompts, 8)[0][1])
    assert kl(*logits) < (1e-3 if dtype == "nvfp4" else 1e-5)
