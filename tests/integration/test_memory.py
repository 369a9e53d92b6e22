"""What a byte budget holds, and how the pool is sized."""

import gc
import statistics
import subprocess

import psutil
import pytest
import torch

from benchmarks.memory import fill, resident_bytes
from tensorrt_llm import KvCacheConfig, SamplingParams
from tensorrt_llm._torch.kernels.memory import allocate_bytes
from tensorrt_llm._torch.kv_cache.geometry import PageGeometry
from tensorrt_llm._torch.loading import memory
from tests.support.models import load_tiny, save_tiny

CPU, MIB = torch.device("cpu"), 2**20


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model that is nearly all cache."""
    settings = {"num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64}
    return save_tiny(tmp_path_factory.mktemp("wide"), "llama", max_position_embeddings=8192, **settings)


@pytest.mark.post_merge
def test_a_budget_holds_3_4_times_the_sequences_and_resident_memory_agrees(wide):
    budget = 9 * 32 * MIB
    (dense, dense_bytes), (packed, packed_bytes) = (
        fill(str(wide), dtype, 4096, budget, skip_tokenizer_init=True) for dtype in ("bfloat16", "nvfp4")
    )
    assert dense == 9
    assert packed >= 3.4 * dense
    assert 0.95 * budget < dense_bytes < 1.2 * budget
    assert 0.95 * budget < packed_bytes < 1.2 * budget


@pytest.mark.post_merge
def test_resident_memory_shows_the_small_latent_and_that_sharing_layers_take_none(current_model):
    def growth(folder, dtype, tokens):
        """Finished prompts stay cached. The first ones also make the kernels' scratch space resident."""
        gc.collect()
        llm = load_tiny(folder, cache={"dtype": dtype, "max_gpu_total_bytes": 1024 * MIB}, max_num_tokens=256)
        sizes = []
        for token_id in range(3, 25):
            llm.generate([token_id] * tokens, SamplingParams(max_tokens=1))
            sizes.append(resident_bytes())
        return statistics.median(b - a for a, b in zip(sizes[2:], sizes[12:], strict=False))

    small = {"max_position_embeddings": 8192, "num_attention_heads": 1, "num_key_value_heads": 1}
    latent = current_model("deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64, first_k_dense_replace=2, **small)
    dense, packed = (growth(latent, each, 4096) for each in ("bfloat16", "nvfp4"))
    wide = {"head_dim": 256, "global_head_dim": 256, "sliding_window": 8192, **small}
    sharing, whole = (
        growth(current_model("gemma4", num_kv_shared_layers=count, **wide), "bfloat16", 1024) for count in (4, 0)
    )
    print(f"latent: {packed / dense:.3f} of BF16; two of six layers with their own keys: {sharing / whole:.3f}")
    assert packed / dense <= 0.33
    assert sharing / whole < 0.36


def test_a_process_forks_though_its_pools_add_up_to_more_than_the_machine_has():
    pools = [allocate_bytes(psutil.virtual_memory().total // 2, CPU) for _ in range(3)]
    assert subprocess.run(["true"], preexec_fn=lambda: pools).returncode == 0  # That argument makes it a full fork.


def test_pages_take_memory_only_when_used(wide):
    before = resident_bytes()
    llm = load_tiny(wide, cache={"max_gpu_total_bytes": 1024 * MIB})
    for _ in range(20):
        llm.generate([5] * 500)
    assert llm._engine.pool.memory.nbytes == 1024 * MIB
    assert resident_bytes() - before < 100 * MIB


@pytest.mark.parametrize(
    ("config", "max_seq_len", "pages"),
    [
        ({}, 320, 250),  # A quarter of what is free,
        ({}, 16000, 504),  # or one sequence,
        ({}, 10**6, 900),  # within the default fraction.
        ({"free_gpu_memory_fraction": 0.9}, 320, 900),
        ({"max_gpu_total_bytes": 600 * MIB}, 320, 600),
        ({"max_gpu_total_bytes": 600 * MIB, "free_gpu_memory_fraction": 0.5}, 320, 500),
        ({"max_gpu_total_bytes": 600 * MIB, "max_tokens": 320}, 320, 14),
        ({"max_tokens": 10**6}, 32, 500),  # All that 100 sequences can fill.
    ],
)
def test_the_smallest_limit_wins(monkeypatch, config, max_seq_len, pages):
    monkeypatch.setattr(memory, "free_memory", lambda device: 1000 * MIB)
    assert memory.pool_size(KvCacheConfig(**config), PageGeometry(32, (MIB,), 4), max_seq_len, 100, CPU)[0] == pages
