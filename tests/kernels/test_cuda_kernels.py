"""What only the CUDA kernels have: their planning on the device, their launcher and their self-check."""

import pytest
import torch

from tensorrt_llm._torch.attention_backend import self_check
from tensorrt_llm._torch.attention_backend.interface import KVCacheParams
from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttention
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm._torch.kv_cache.pool import PagePool
from tensorrt_llm.errors import GpuError
from tensorrt_llm.quantization.formats import FORMATS
from tests.support import targets
from tests.support.cache import MAIN_KINDS, Cache, joined, make_spec, on_device, tolerance
from tests.support.reference import relative_rms

main_kinds = pytest.mark.parametrize("kind", MAIN_KINDS)


def device():
    return on_device(torch.empty(0)).device


@pytest.mark.parametrize("kind", ["fp8_dynamic", "nvfp4/calibrated"])
def test_the_largest_heads(gpu, kind):
    cache = Cache(make_spec(kind, 1, 512, 320), [71, 59]).fill([70, 50])
    assert cache.error(*cache.random([1, 9])) < tolerance(kind)


@pytest.mark.parametrize("kind", ["bfloat16", "nvfp4/rotated"])
def test_more_sequences_than_a_warp_plans_at_once(gpu, kind):
    past, new = torch.randint(0, 60, (70,)).tolist(), [(1, 1, 0, 3)[i % 4] for i in range(70)]
    cache = Cache(make_spec(kind, 1, 32), [64] * 70).fill(past)
    assert cache.error(*cache.random(new)) < tolerance(kind)


@main_kinds
def test_one_piece_with_more_pages_than_one_lookup_finds(gpu, kind):
    cache = Cache(make_spec(kind, 1, 16, tokens_per_block=48), [1101]).fill([1100])
    assert cache.error(*cache.random([1]), splits=1) < tolerance(kind)


@main_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_activations_in_every_format(gpu, kind, dtype):
    cache = Cache(make_spec(kind, 1, 128), [90, 90], group=4).fill([80, 80])
    assert cache.error(*cache.random([1, 10], dtype)) < max(tolerance(kind), torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_scales_that_lie_on_the_device(gpu, kind):
    scales = 0.03125, 4.0
    given, own = Cache(make_spec(kind), [70, 70]), Cache(make_spec(kind, scales=scales), [70, 70])
    for counts in ([60, 60], [1, 5]):
        inputs = own.random(counts)
        out = given.step(*inputs, kv_scales=torch.tensor([1, *scales]))
        assert torch.equal(torch.cat(out), torch.cat(own.step(*inputs)))


def test_a_float32_cache_is_refused(gpu):
    with pytest.raises(ValueError, match=r"no float32 cache.*VANILLA"):
        Cache(make_spec("float32"), [8]).fill([8])


@pytest.mark.parametrize("kind", ["bfloat16", "fp8", "fp8_dynamic", "nvfp4"])
def test_the_self_check_passes_with_room_to_spare(gpu, kind, monkeypatch):
    monkeypatch.setattr(self_check, "_TOLERANCE", self_check._TOLERANCE / 3)
    assert self_check.check_kernels.__wrapped__(runtime.gpu_index(device()), device(), FORMATS[kind], 128, 128) is None


def test_a_wrong_result_stops_the_first_step_and_names_the_gpu(gpu, monkeypatch):
    from tensorrt_llm._torch.kernels.cuda import driver

    attend = self_check.paged_attention
    monkeypatch.setattr(self_check, "paged_attention", lambda *arguments: attend(*arguments) * 1.05)
    self_check.check_kernels.cache_clear()
    metadata = TrtllmAttention.Metadata(
        max_num_requests=1, max_num_tokens=1, kv_cache_manager=PagePool([make_spec("nvfp4")], 1, device())
    )
    with pytest.raises(GpuError, match="attn_backend='VANILLA'") as caught:
        metadata.create_cuda_graph_metadata(1).prepare_padding()
    assert driver.gpu(runtime.gpu_index(device())).name in str(caught.value)


@pytest.mark.parametrize("kind", ["bfloat16", "nvfp4/rotated"])
def test_a_recorded_step_replays_with_new_lengths(gpu, kind):
    cache = Cache(make_spec(kind), [1])
    pools = [PagePool([cache.layer.spec], 60, device(), max_seq_len=700) for _ in range(2)]
    attention = TrtllmAttention(0, cache.heads, 64, 2)
    eager, prompts = (attention.Metadata(max_num_requests=3, max_num_tokens=999, kv_cache_manager=p) for p in pools)
    recorded = prompts.create_cuda_graph_metadata(3)
    recorded.prepare_padding()
    fixed, out = [joined(x) for x in cache.random([3])], on_device(torch.zeros(3, cache.heads * 64))
    graph = runtime.GraphRecorder(runtime.gpu_index(device())).record(
        lambda: out.copy_(attention.forward(*fixed, recorded))
    )

    def prepare(metadata, past, new):
        for sequence in past:
            assert metadata.kv_cache_manager.allocate(sequence, past[sequence] + new[sequence])
        metadata.request_ids, metadata.kv_cache_params = list(past), KVCacheParams(True, list(past.values()))
        metadata.seq_lens = torch.tensor([new[sequence] for sequence in past])
        metadata.prepare()
        return metadata

    lengths, inputs = {0: 600, 1: 31, 2: 70}, [joined(x) for x in cache.random([701])]
    for metadata in (eager, prompts):
        attention.forward(*inputs, prepare(metadata, dict.fromkeys(lengths, 0), lengths))
    for running in ((1,), (0, 1, 2), (2, 0)):
        past, inputs = {i: lengths[i] for i in running}, [joined(x) for x in cache.random([3])]
        expected = attention.forward(*(x[: len(past)] for x in inputs), prepare(eager, past, [1] * 3))
        prepare(recorded, past, [1] * 3)
        for target, x in zip(fixed, inputs, strict=True):
            target.copy_(x)
        graph.replay()
        assert relative_rms(out[: len(past)].cpu(), expected.cpu()) < tolerance(kind)
        assert not out[len(past) :].any()
        lengths |= {i: past[i] + 1 for i in running}


@pytest.mark.parametrize("kind", ["bfloat16", "fp8", "fp8_dynamic", "nvfp4"])
@pytest.mark.parametrize("dim", [64, 128])
def test_decode_reads_whole_sectors_and_meets_no_bank_conflict(gpu, kind, dim):
    if not targets.active.emulated_gpu:
        pytest.skip("only the emulator counts accesses")
    from tests.support.emulator import library

    spec, tokens = make_spec(kind, 1, dim), 256
    pages = PagePool([spec], tokens // 32).layers[0].pages  # Aligned as a GPU's memory is.
    cache = Cache(spec, [tokens], group=4, pages=pages).fill([tokens - 1])
    library().count_traffic(b"tllm_decode")
    cache.step(*cache.random([1]))
    traffic = library().count_traffic(b"")
    assert traffic.copied_bytes == traffic.sector_bytes == pages.numel()
    assert traffic.shared_requests > 0
    assert traffic.bank_conflicts == 0
