"""Runs a job on vLLM in a process of its own, since a plugin cannot be unloaded."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from pydantic import ValidationError

from benchmarks.peers.vllm_environment import SETTINGS
from tests.support.checkpoints import FAMILIES, WIDE
from tests.support.models import save_tiny
from tests.support.server import save_tiny_chat

NEEDS_VLLM = [pytest.mark.vllm, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM; see docs/development.md")]
TINY = {"skip_tokenizer_init": True, "max_model_len": 512, "max_num_seqs": 4, "max_logprobs": -1}
_DEFAULTS = {"enforce_eager": True, "kv_cache_memory_bytes": 2**25}
_IMPORTED_ONCE = ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "tests.support.models"]
# With all experts chosen, rounding sends no token to another.
_SOURCES = FAMILIES | {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {},
    "gpt_neox": {"num_key_value_heads": 4},  # transformers ignores this field here, but vLLM reads it.
}


def save_source(folder, family):
    """A tiny BF16 model to quantize, with a tokenizer."""
    return save_tiny(save_tiny_chat(folder / "source"), family, vocab_size=264, **WIDE, **_SOURCES[family])


def isolated(job, *arguments, **environment):
    os.environ.update(SETTINGS)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED_ONCE)
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_in_environment, {**os.environ, **environment}, job, *arguments).result()


def _in_environment(environment, job, *arguments):
    os.environ.update({name: str(value) for name, value in environment.items()})
    try:
        return job(*arguments)
    except ValidationError as error:  # It cannot be pickled.
        raise ValueError(str(error)) from error


def with_llm(model, options, job, *arguments):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    llm = LLM(str(model), **_DEFAULTS | options)
    try:
        return job(llm, *arguments)
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def in_vllm(model, job, *arguments, environment=None, **options):
    """Returns job(vLLM's LLM, *arguments)."""
    return isolated(with_llm, model, options, job, *arguments, **environment or {})


def generate(llm, prompts, new_tokens):
    """For each prompt: all tokens, the log-probabilities before each new one, and how many were cached."""
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, temperature=0, logprobs=-1, detokenize=False)
    return [
        (
            [*each.prompt_token_ids, *each.outputs[0].token_ids],
            torch.tensor([[row[i].logprob for i in range(len(row))] for row in each.outputs[0].logprobs]),
            each.num_cached_tokens,
        )
        for each in llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
    ]


def prompt_logits(llm, token_ids):
    from vllm import SamplingParams

    (model,), chunks = llm.apply_model(lambda model: model), []
    with model.model.norm.register_forward_hook(partial(_keep, chunks)):
        llm.generate({"prompt_token_ids": token_ids}, SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
    with torch.inference_mode():
        return model.compute_logits(torch.cat(chunks)).float().cpu()


def _keep(chunks, module, inputs, output):
    chunks.append((output[0] if isinstance(output, tuple) else output).clone())
