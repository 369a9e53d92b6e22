"""The backends and the cache manager, driven as upstream's callers drive them."""

from types import SimpleNamespace

import pytest
import torch

from tensorrt_llm import KvCacheConfig, Mapping
from tensorrt_llm._torch.attention_backend.interface import KVCacheParams, PredefinedAttentionMask
from tensorrt_llm._torch.attention_backend.utils import get_attention_backend
from tensorrt_llm._torch.pyexecutor.resource_manager import CacheType, DataType, KVCacheManager
from tensorrt_llm.llmapi import QuantAlgo, QuantConfig
from tests.support import reference

HEADS, KV_HEADS, DIM = 4, 2, 32
WIDTHS = [HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM]


@pytest.fixture(params=["TRTLLM", "VANILLA"])
def backend_class(request):
    return get_attention_backend(request.param)


def make_manager(dtype=DataType.FLOAT, **config):
    return KVCacheManager(
        KvCacheConfig(max_tokens=512, **config),
        CacheType.SELF,
        num_layers=2,
        num_kv_heads=KV_HEADS,
        head_dim=DIM,
        tokens_per_block=32,
        max_seq_len=256,
        max_batch_size=4,
        mapping=Mapping(),
        dtype=dtype,
    )


def prepared(backend_class, manager, request_ids, new, past, num_contexts):
    metadata = backend_class.Metadata(
        max_num_requests=4,
        max_num_tokens=256,
        kv_cache_manager=manager,
        seq_lens=torch.tensor(new, dtype=torch.int32),
        num_contexts=num_contexts,
        request_ids=request_ids,
        prompt_lens=new,
        kv_cache_params=KVCacheParams(use_cache=True, num_cached_tokens_per_seq=past),
    )
    metadata.prepare()
    return metadata


def expected(qkv, queries, **options):
    q, k, v = (x.unflatten(1, (-1, DIM)).transpose(0, 1) for x in qkv.split(WIDTHS, 1))
    return reference.attention(q[:, -queries:], (k, v), None, DIM**-0.5, **options)


@pytest.mark.parametrize(
    ("dtype", "recipe", "algo", "limit"),
    [
        (DataType.FLOAT, None, None, 1e-5),
        (DataType.HALF, None, None, 1e-3),
        (DataType.FP8, None, QuantAlgo.FP8, 0.05),
        (DataType.NVFP4, None, QuantAlgo.NVFP4, 0.17),
        (DataType.NVFP4, "rotated", QuantAlgo.NVFP4, 0.05),
    ],
)
def test_a_context_beside_a_generation(backend_class, dtype, recipe, algo, limit):
    manager = make_manager(dtype, recipe=recipe)
    manager.add_dummy_requests([7, 9], [41, 20])
    attention = backend_class(1, HEADS, DIM, KV_HEADS, QuantConfig(kv_cache_quant_algo=algo))
    old, new = torch.randn(41, sum(WIDTHS)), torch.randn(20, sum(WIDTHS))
    attention.forward(*old[:40].split(WIDTHS, 1), prepared(backend_class, manager, [7], [40], [0], 1))
    metadata = prepared(backend_class, manager, [9, 7], [20, 1], [0, 40], 1)
    assert (metadata.num_generations, metadata.num_tokens, metadata.num_ctx_tokens) == (1, 21, 20)
    assert metadata.context_lens.tolist() == [20]
    out = attention.forward(torch.cat([new, old[40:]]), None, None, metadata)
    assert reference.relative_rms(out, torch.cat([expected(new, 20), expected(old, 1)])) < limit


def test_masks_windows_and_scales(backend_class):
    manager = make_manager(DataType.FP8)
    manager.add_dummy_requests([0], [30])
    attention, qkv = backend_class(0, HEADS, DIM, KV_HEADS), torch.randn(30, sum(WIDTHS))
    metadata = prepared(backend_class, manager, [0], [30], [0], 1)
    out = attention.forward(qkv, None, None, metadata, attention_mask=PredefinedAttentionMask.FULL)
    assert reference.relative_rms(out, expected(qkv, 30, causal=False)) < 0.05
    out = attention.forward(qkv, None, None, metadata, attention_window_size=5)
    assert reference.relative_rms(out, expected(qkv, 30, window=5)) < 0.05

    qkv[:, -WIDTHS[2] :] *= 1e4
    scales = torch.tensor([1.0, 1.0, 100.0])
    for options, saturates in (
        ({}, True),
        ({"kv_scales_sf": scales}, False),
        ({"kv_scales_sf_inv": 1 / scales}, False),
    ):
        error = reference.relative_rms(attention.forward(qkv, None, None, metadata, **options), expected(qkv, 30))
        assert error > 0.5 if saturates else error < 0.05


def test_get_buffers_is_a_view_of_the_cache(backend_class):
    manager = make_manager()
    (request,) = manager.add_dummy_requests([3], [40])
    qkv = torch.randn(40, sum(WIDTHS))
    _, k, v = (x.unflatten(1, (-1, DIM)) for x in qkv.split(WIDTHS, 1))
    first, second = manager.get_cache_indices(request)
    manager.get_buffers(1)[first] = torch.stack([k[:32], v[:32]])
    out = backend_class(1, HEADS, DIM, KV_HEADS).forward(
        qkv[32:], None, None, prepared(backend_class, manager, [3], [8], [32], 1)
    )
    assert reference.relative_rms(out, expected(qkv, 8)) < 1e-5
    assert torch.equal(manager.get_buffers(1, "HND")[second, 1, :, :8], v[32:].transpose(0, 1))
    with pytest.raises(ValueError, match="use pack and unpack"):
        make_manager(DataType.NVFP4).get_buffers(0)


def test_pages_are_taken_and_returned():
    manager = make_manager(DataType.NVFP4)
    assert (manager.get_num_free_blocks(), manager.get_cache_bytes_per_token()) == (
        16,
        2 * KV_HEADS * 2 * DIM * 9 // 16,
    )
    first, second = manager.add_dummy_requests([1, 2], [32, 33])
    first.num_tokens += 1
    batch = SimpleNamespace(context_requests=[], generation_requests=[first, second])
    manager.prepare_resources(batch)
    manager.update_resources(batch)
    assert manager.get_batch_cache_indices([1, 2]) == [[0, 3], [1, 2]]
    with pytest.raises(ValueError, match="only 12 pages are free"):
        manager.add_dummy_requests([3], [400])
    manager.free_resources(first)
    assert manager.get_num_free_blocks() == 14
    assert manager.get_cache_indices(manager.add_dummy_requests([4])[0]) == [0]


def test_misuse_is_refused(backend_class):
    manager = make_manager()
    manager.add_dummy_requests([0], [4])
    attention, qkv = backend_class(0, HEADS, DIM, KV_HEADS), torch.randn(4, sum(WIDTHS))
    metadata = prepared(backend_class, manager, [0], [4], [0], 1)
    with pytest.raises(ValueError, match=r"call metadata\.prepare"):
        attention.forward(qkv, None, None, metadata.create_cuda_graph_metadata(2))
    with pytest.raises(ValueError, match="out_scale is not supported"):
        attention.forward(qkv, None, None, metadata, out_scale=torch.ones(1))
    with pytest.raises(ValueError, match="has pages for 32 tokens but needs 34"):
        prepared(backend_class, manager, [0], [4], [30], 1)
    with pytest.raises(ValueError, match="request 5 holds no pages"):
        prepared(backend_class, manager, [5], [4], [0], 1)
    attention.update_quant_config(QuantConfig(kv_cache_quant_algo=QuantAlgo.NVFP4))
    with pytest.raises(ValueError, match="NVFP4 but the cache is float32"):
        attention.forward(qkv, None, None, metadata)
