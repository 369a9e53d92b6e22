"""The CUDA kernels beside torch's attention in BF16, our other formats, and FlashInfer if it is installed.

python -m benchmarks.gpu.kernels [--small]
"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.cases import Case, FilledCache
from benchmarks.timing import Stopwatch, alternate, fastest, milliseconds, print_columns, print_row, ratio
from tensorrt_llm._torch.kernels.cuda import runtime

_FORMATS = ("nvfp4", "fp8", "bfloat16")
_PAGE_TOKENS = 32


def event_seconds(run: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def rated_bandwidth() -> float:
    """In bytes a second."""
    gpu = torch.cuda.get_device_properties(0)
    return 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8


@dataclass(frozen=True)
class Bench:
    reference: Case
    bytes_per_second: float  # The memory's rated bandwidth.
    cold_bytes: int = 2**30  # A case gets as many layers as make its BF16 cache this large, to defeat the L2 cache.
    rounds: int = 31
    measure: Stopwatch = event_seconds

    def run(self) -> None:
        batch, tokens = self.reference.batch, self.reference.tokens
        peers = "Speed over the best BF16", "Over torch", "Over our BF16", "Over our FP8", "Over FlashInfer's BF16"
        print_columns("Decode", "NVFP4, ms", "Of memory bandwidth", *peers)
        for each in (batch, 1):
            self.decode(replace(self.reference, batch=each))
        print()
        print_columns("Prefill", "NVFP4, ms", "Time over torch's", "Over our BF16's", "Over our FP8's")
        for context, chunk in ((tokens, tokens // 8), (tokens // 2, tokens // 2)):
            self.prefill(replace(self.reference, batch=1, tokens=context, chunk=chunk))
        print()
        print_columns("Append", "NVFP4, ms", "Time over our BF16's", "Over our FP8's")
        for each, chunk in ((1, 1), (batch, 1), (1, tokens // 8)):
            self.append(replace(self.reference, batch=each, tokens=tokens // 4, chunk=chunk))

    def decode(self, case: Case) -> None:
        shape = (2, case.batch, case.kv_heads, case.tokens, case.dim)
        layers = max(1, self.cold_bytes // (2 * torch.Size(shape).numel()))
        caches = {dtype: FilledCache(case, dtype, layers) for dtype in _FORMATS}
        dense = _random(case, layers, *shape)
        q = _random(case, case.batch, case.kv_heads * case.group, 1, case.dim)
        grouped = q.view(case.batch, case.kv_heads, case.group, case.dim)
        contenders = {dtype: cache.step for dtype, cache in caches.items()} | {
            "torch, the group as queries": lambda: [sdpa(grouped, k, v) for k, v in dense],
            "torch, enable_gqa": lambda: [sdpa(q, k, v, enable_gqa=True) for k, v in dense],
        }
        if find_spec("flashinfer"):
            contenders["flashinfer"] = _flashinfer_decode(case, q[:, :, 0], dense)
        seconds = self._time(contenders)
        ours, theirs = seconds.pop("nvfp4"), seconds.pop("fp8")
        share = caches["nvfp4"].pool.memory.nbytes / statistics.median(ours) / self.bytes_per_second
        peers = fastest(seconds, ""), fastest(seconds, "torch"), seconds["bfloat16"], theirs, seconds.get("flashinfer")
        cells = (ratio(peer, ours) if peer else "not installed" for peer in peers)
        print_row(f"batch {case.batch}, {case.tokens:,} tokens", milliseconds(ours, layers), f"{share:.0%}", *cells)

    def prefill(self, case: Case) -> None:
        k, v = _random(case, 2, 1, case.kv_heads, case.tokens, case.dim)
        q = _random(case, 1, case.kv_heads * case.group, case.chunk, case.dim)
        wide_k, wide_v = (x.repeat_interleave(case.group, 1) for x in (k, v))
        causal = case.chunk == case.tokens  # After a prefix torch gets no mask at all, which is its fastest case.
        seconds = self._time(
            {dtype: FilledCache(case, dtype, 1).step for dtype in _FORMATS}
            | {
                "torch, enable_gqa": lambda: sdpa(q, k, v, is_causal=causal, enable_gqa=True),
                "torch, repeated heads": lambda: sdpa(q, wide_k, wide_v, is_causal=causal),
            }
        )
        ours, peers = seconds["nvfp4"], (fastest(seconds, "torch"), seconds["bfloat16"], seconds["fp8"])
        name = f"{case.chunk:,} after {case.tokens - case.chunk:,}"
        print_row(name, milliseconds(ours), *(ratio(ours, peer) for peer in peers))

    def append(self, case: Case, layers: int = 4) -> None:
        seconds = self._time({dtype: FilledCache(case, dtype, layers).append for dtype in _FORMATS})
        ours, name = seconds["nvfp4"], f"batch {case.batch}, {case.chunk:,} new"
        print_row(name, milliseconds(ours, layers), ratio(ours, seconds["bfloat16"]), ratio(ours, seconds["fp8"]))

    def _time(self, contenders: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
        """Each runs as a CUDA graph, so that Python's time counts for none of them."""
        replays = {name: runtime.GraphRecorder(0).record(run).replay for name, run in contenders.items()}
        return alternate(replays, self.rounds, self.measure)


def _random(case: Case, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=case.device)


def _flashinfer_decode(case: Case, q: Tensor, dense: Tensor) -> Callable[[], object]:
    """It reads the same random bytes, as pages."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    pages, heads = case.tokens // _PAGE_TOKENS, case.kv_heads * case.group
    numbers = torch.arange(case.batch * pages + 1, dtype=torch.int32, device=case.device)
    tables = numbers[::pages].contiguous(), numbers[:-1], numbers.new_full([case.batch], _PAGE_TOKENS)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(q.new_zeros(2**27, dtype=torch.uint8), "HND", use_tensor_cores=True)
    wrapper.plan(*tables, heads, case.kv_heads, case.dim, _PAGE_TOKENS, q_data_type=q.dtype, kv_data_type=q.dtype)
    paged = dense.view(len(dense), -1, 2, case.kv_heads, _PAGE_TOKENS, case.dim)
    return lambda: [wrapper.run(q, layer) for layer in paged]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes that the emulator can run")
    small = parser.parse_args().small
    torch.manual_seed(0)
    rated = rated_bandwidth()
    case = Case(2, 1, dim=64, tokens=128, device="cuda") if small else Case(32, scattered=True, device="cuda")
    print(f"{case.kv_heads} KV heads of {case.dim} channels, each with {case.group} query heads.")
    print(f"The memory is rated at {rated / 1e9:,.0f} GB/s.")
    print("The goals at batch 32 are 80% of it and 2.8x BF16, and for prefill 1.3x torch's time.\n")
    (Bench(case, rated, cold_bytes=0, rounds=2) if small else Bench(case, rated)).run()


if __name__ == "__main__":
    main()
