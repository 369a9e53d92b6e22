"""Decoding on a GPU with random weights in the shape of an 8B model.

python -m benchmarks.gpu_model
"""

import statistics
import tempfile
from collections.abc import Sequence

import torch
from transformers import LlamaConfig

from benchmarks.stepping import Stepping
from benchmarks.timing import print_columns, print_row, ratio
from tensorrt_llm.llmapi import LLM, CudaGraphConfig, KvCacheConfig

_EIGHT_BILLION = LlamaConfig(
    vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=4096, dtype="bfloat16"
)
_NEEDED_BYTES = {"nvfp4": 22e9, "bfloat16": 50e9}  # With the caches before it.
_SPARE_TOKENS = 256  # For each sequence's answer and ring.


def compare(config: LlamaConfig, caches: Sequence[str], batch: int = 32, tokens: int = 2048, rounds: int = 7) -> None:
    prompts = torch.randint(config.vocab_size, (batch, tokens)).tolist()
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_batch_size": batch}
    options["cuda_graph_config"] = CudaGraphConfig(batch_sizes=[batch])
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        engines = {}
        for name in caches:
            cache = KvCacheConfig(dtype=name, max_tokens=batch * (tokens + _SPARE_TOKENS))
            engines[name] = Stepping.after_reading(LLM(folder, kv_cache_config=cache, **options), prompts, rounds)
    seconds = list(zip(*([each.seconds_per_step() for each in engines.values()] for _ in range(rounds)), strict=True))
    print_columns(f"Cache, at batch {batch} and {tokens:,} tokens", "Tokens a second", "Speed of nvfp4 over it")
    for (name, engine), times in zip(engines.items(), seconds, strict=True):
        engine.close()
        print_row(name, f"{batch / statistics.median(times):,.0f}", ratio(times, seconds[0]))


def main() -> None:
    free = torch.cuda.mem_get_info()[0]
    for name, needed in _NEEDED_BYTES.items():
        if free < needed:
            print(f"The {name} cache is left out: it needs {needed / 1e9:.0f} GB, and {free / 1e9:.0f} are free.\n")
    if caches := [name for name, needed in _NEEDED_BYTES.items() if free >= needed]:
        compare(_EIGHT_BILLION, caches)


if __name__ == "__main__":
    main()
