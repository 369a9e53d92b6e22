import math

import pytest
import torch

from tensorrt_llm import KvCacheConfig, Mapping, SamplingParams
from tensorrt_llm.llmapi import CudaGraphConfig


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -0.1},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"top_k": -1},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"min_p": -1},
        {"n": 0},
        {"n": None},
        {"max_tokens": 0},
        {"max_tokens": "8"},
        {"best_of": 1, "n": 2, "temperature": 1},
        {"truncate_prompt_tokens": 0},
        {"repetition_penalty": 0},
        {"logprobs": -1},
        {"min_tokens": 33},
        {"stop": ""},
        {"stop": [5]},
        {"bad": ["a", ""]},
        {"logits_processor": "upper"},
        {"use_beam_search": True},
    ],
    ids=str,
)
def test_bad_sampling_params_are_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SamplingParams(**params)


def test_several_greedy_answers_need_a_switch(monkeypatch):
    with pytest.raises(ValueError, match="same answer 2 times"):
        SamplingParams(n=2)
    monkeypatch.setenv("TLLM_ALLOW_N_GREEDY_DECODING", "1")
    assert SamplingParams(n=2).best_of == 2


def test_names_are_taken_in_any_case():
    config = KvCacheConfig(dtype="NVFP4", recipe="Plain", host_cache_size=0)
    assert (config.dtype, config.recipe) == ("nvfp4", "plain")
    config.dtype = torch.bfloat16
    assert config.dtype == "bfloat16"
    with pytest.raises(ValueError, match="'int4'"):
        config.dtype = "int4"


def test_sink_tokens_are_refused():
    assert KvCacheConfig(sink_token_length=0).sink_token_length is None
    with pytest.raises(ValueError, match=r"sink_token_length is 4 but keeping the first tokens .* is not supported"):
        KvCacheConfig(sink_token_length=4, max_attention_window=[64])


def test_cuda_graph_batch_sizes():
    assert CudaGraphConfig().batch_sizes == [*range(1, 33), 64, 128]
    assert CudaGraphConfig(max_batch_size=200, enable_padding=True).batch_sizes == [
        1,
        2,
        4,
        *range(8, 129, 8),
        192,
        200,
    ]
    assert CudaGraphConfig(batch_sizes=[4, 2]).max_batch_size == 4
    with pytest.raises(ValueError, match="largest of batch_sizes is 4"):
        CudaGraphConfig(batch_sizes=[4], max_batch_size=8)


def test_a_mapping_has_only_tensor_parallel_ranks():
    assert Mapping(world_size=2, tp_size=2, rank=1).rank == 1
    with pytest.raises(ValueError, match="pipeline parallelism is not supported"):
        Mapping(world_size=2, pp_size=2)
