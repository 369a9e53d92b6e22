"""The engine's own time for each request, with a short queue and a long one.

python -m benchmarks.scheduling
"""

import statistics
import tempfile
import time
from unittest.mock import patch

import torch
from transformers import LlamaConfig

from benchmarks.timing import print_header, print_row, ratio, wall_seconds
from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tensorrt_llm._torch.models.decoder import Decoder

_QUEUES = (100, 1000, 10_000)
_ROUNDS = 9


def seconds_for_each(llm: LLM, queued: int) -> float:
    """All but the model: admitting, tables, sampling, statistics and delivery. A fifth are aborted in the queue."""
    prompts = torch.randint(256, (queued, 70)).tolist()
    outputs, start = llm.prepare_requests(
        prompts, [SamplingParams(max_tokens=8, ignore_eos=True)] * queued, [None] * queued, False
    )

    def run() -> None:
        start()
        for output in outputs[4::5]:
            output.abort()
        outputs[-2].result()

    seconds = wall_seconds(run)
    time.sleep(0.05)  # For the engine's thread to end.
    return seconds / queued


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(vocab_size=256, hidden_size=64, num_attention_heads=2, num_hidden_layers=1).save_pretrained(folder)
        cache = KvCacheConfig(dtype="nvfp4", max_tokens=4096)
        options = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_iter_perf_stats": True}
        llm = LLM(folder, kv_cache_config=cache, max_batch_size=10, **options)
    with patch.object(Decoder, "logits", lambda _, __, ___, rows, ____: torch.zeros(len(rows), 256)):
        rounds = [[seconds_for_each(llm, queued) for queued in _QUEUES] for _ in range(_ROUNDS)]
    columns = list(zip(*rounds, strict=True))
    print_header("Queued requests", "µs for each", f"Over {_QUEUES[0]}")
    for queued, seconds in zip(_QUEUES, columns, strict=True):
        print_row(f"{queued:,}", f"{statistics.median(seconds) * 1e6:.0f}", ratio(seconds, columns[0]))


if __name__ == "__main__":
    main()
