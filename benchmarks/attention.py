"""The attention kernels beside torch, and beside merely reading a BF16 cache.

python -m benchmarks.attention [decode | prefill]
"""

import argparse

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.cases import Case, FilledCache
from benchmarks.timing import alternate, fastest, milliseconds, print_header, print_row, ratio, ways_to_read

# A small case gets as many layers as make its BF16 cache this large, so that none is read from a CPU cache.
_COLD_BYTES = 2**29


DECODE_CASES = {
    "reference": Case(),
    "scattered pages": Case(scattered=True),
    "peaked logits": Case(logit_std=6),
    "batch 1": Case(batch=1),
    "head size 64": Case(dim=64),
    "group 1": Case(group=1),
    "group 8": Case(group=8),
    "1,024 tokens": Case(tokens=1024),
}
PREFILL_CASES = {
    "512 after 15,872": Case(batch=1, chunk=512),
    "512 after 3,584": Case(batch=1, tokens=4096, chunk=512),
    "the same, head size 64, group 3": Case(batch=1, kv_heads=3, group=3, dim=64, tokens=4096, chunk=512),
    "2,048 after 0": Case(batch=1, tokens=2048, chunk=2048),
}


def decode(name: str, case: Case, rounds: int) -> None:
    shape = (2, case.batch, case.kv_heads, case.tokens, case.dim)
    layers = max(1, _COLD_BYTES // (2 * torch.Size(shape).numel()))
    caches = {dtype: FilledCache(case, dtype, layers) for dtype in ("nvfp4", "fp8", "bfloat16")}
    raw = caches["bfloat16"].pool.memory
    dense = torch.randn(shape[2:]).bfloat16().expand(layers, *shape).contiguous()
    # The group's heads go in as the query length, which is ten times faster than enable_gqa.
    q = (torch.randn(case.batch, case.kv_heads, case.group, case.dim) * case.logit_std).bfloat16()
    seconds = alternate(
        {
            **{dtype: cache.step for dtype, cache in caches.items()},
            "torch": lambda: [sdpa(q, k, v) for k, v in dense],
            **ways_to_read(dense),
            **{f"{way}, in the pool": read for way, read in ways_to_read(raw).items()},
        },
        rounds,
    )
    floor, ours = fastest(seconds, "read"), seconds["nvfp4"]
    peers = floor, seconds["torch"], seconds["bfloat16"], seconds["fp8"]
    print_row(name, milliseconds(ours, layers), milliseconds(floor, layers), *(ratio(peer, ours) for peer in peers))


def prefill(name: str, case: Case, rounds: int) -> None:
    contenders = {dtype: FilledCache(case, dtype, 1).step for dtype in ("nvfp4", "bfloat16")}
    for dtype in (torch.float32, torch.bfloat16):
        k, v = torch.randn(2, 1, case.kv_heads, case.tokens, case.dim).to(dtype)
        q = torch.randn(1, case.kv_heads * case.group, case.chunk, case.dim).to(dtype)
        # After a prefix torch gets no mask at all, which is its fastest case and slightly more keys.
        contenders[f"torch {dtype}"] = lambda q=q, k=k, v=v: sdpa(
            q, k, v, is_causal=case.chunk == case.tokens, enable_gqa=True
        )
    seconds = alternate(contenders, rounds)
    ours = seconds["nvfp4"]
    print_row(name, milliseconds(ours), ratio(ours, fastest(seconds, "torch")), ratio(ours, seconds["bfloat16"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", nargs="?", choices=["decode", "prefill"])
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.kernel != "prefill":
        print_header(
            "Decode", "NVFP4, ms", "Floor, ms", "Speed over the floor", "Over torch", "Over our BF16", "Over our FP8"
        )
        for name, case in DECODE_CASES.items():
            decode(name, case, args.rounds)
    if args.kernel != "decode":
        print_header("Prefill", "NVFP4, ms", "Time over torch's", "Over our BF16's")
        for name, case in PREFILL_CASES.items():
            prefill(name, case, args.rounds)


if __name__ == "__main__":
    main()
