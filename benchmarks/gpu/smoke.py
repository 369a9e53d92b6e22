"""From the first CUDA call to `LLM.generate` on an NVFP4 cache, in steps that each say when they have passed."""

import tempfile
import time

import torch

from tensorrt_llm import SamplingParams
from tensorrt_llm._torch.attention_backend.self_check import check_kernels
from tensorrt_llm._torch.kernels.cuda import driver, runtime
from tensorrt_llm.llmapi import CudaGraphConfig
from tensorrt_llm.quantization.formats import FORMATS
from tests.support.models import kl, load_tiny, random_prompts, save_tiny, their_logits, transformers_model

_HEAD_DIM = 64
_LARGEST_KL = 0.05  # The cache itself loses about a tenth of this on the tiny model.


def main() -> None:
    started, device = time.monotonic(), runtime.default_device()

    def passed(what: str) -> None:
        print(f"{time.monotonic() - started:4.1f} s: {what}", flush=True)

    passed(f"torch adds on {device}: {float(torch.ones(2, device=device).sum())}")
    passed(f"the driver finds {driver.gpu(device.index).name}")
    for name in ("bfloat16", "nvfp4"):
        check_kernels(device.index, device, FORMATS[name], _HEAD_DIM, _HEAD_DIM)
        passed(f"the {name} kernels agree with plain torch")

    with tempfile.TemporaryDirectory() as folder:
        save_tiny(folder, "llama", head_dim=_HEAD_DIM)
        options = {"max_num_tokens": 128, "cuda_graph_config": CudaGraphConfig(batch_sizes=[1])}
        with load_tiny(folder, cache={"dtype": "nvfp4"}, **options) as llm:
            passed(f"a tiny Llama with random weights is loaded, calibrated and captured on {llm.args.device}")
            (prompt,) = random_prompts(100)
            params = SamplingParams(max_tokens=8, ignore_eos=True, return_generation_logits=True)
            answer = llm.generate(prompt, params).outputs[0]
        expected = their_logits(transformers_model(folder), prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
    loss = kl(expected, answer.generation_logits)
    if not loss < _LARGEST_KL:
        raise SystemExit(f"LLM.generate on nvfp4 has a KL of {loss:.2g} from transformers; the limit is {_LARGEST_KL}")
    passed(f"LLM.generate on nvfp4 gives {len(answer.token_ids)} tokens, with a KL of {loss:.2g} from transformers")


if __name__ == "__main__":
    main()
