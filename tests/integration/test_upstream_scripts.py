"""Scripts and YAML files with the imports and options of upstream's examples."""

import json
import logging

import pytest
import torch

from tensorrt_llm import LLM, llmapi
from tensorrt_llm.commands.common import llm_options
from tensorrt_llm.config.lacking import CLASSES
from tensorrt_llm.executor import GenerationResult, LoRARequest
from tensorrt_llm.executor.params import sampling
from tensorrt_llm.llmapi import AttentionDpConfig, GuidedDecodingParams, KvCacheConfig, MoeConfig
from tensorrt_llm.llmapi.llm_args import CudaGraphConfig
from tensorrt_llm.sampling_params import LogitsProcessor, SamplingParams

PROMPTS = ["The tide is", "A port"]


@pytest.fixture(scope="module")
def llm(tiny_chat):
    with LLM(model=tiny_chat, guided_decoding_backend="xgrammar") as llm:
        yield llm


@pytest.mark.parametrize(
    "fields", [{"temperature": 0.8, "top_p": 0.95}, {"temperature": 0.0}, {"top_k": 5, "n": 3}, {"logprobs": True}]
)
def test_quickstart_and_sampling(llm, fields):
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, SamplingParams(max_tokens=4, **fields)), strict=True):
        assert isinstance(result, GenerationResult)
        assert (result.prompt, len(result.outputs)) == (prompt, fields.get("n", 1))
        assert bool(result.outputs[0].logprobs) == ("logprobs" in fields)


def test_a_logits_processor_that_inherits(llm):
    class EndsAfter(LogitsProcessor):
        def __init__(self, tokens):
            self.left = tokens

        def __call__(self, req_ids, logits, ids, stream_ptr, client_id):
            with torch.cuda.stream(None if stream_ptr is None else torch.cuda.ExternalStream(stream_ptr)):
                logits[:, :, llm.tokenizer.eos_token_id] += -1e4 if self.left else 1e4
            self.left -= 1

    (output,) = llm.generate("a", SamplingParams(logits_processor=EndsAfter(3))).outputs
    assert (output.length, output.finish_reason) == (4, "stop")
    assert (sampling.LogitsProcessor, LoRARequest) == (LogitsProcessor, llmapi.LoRARequest)


def test_guided_decoding_with_xgrammars_name(llm):
    prompt = llm.tokenizer.apply_chat_template([{"role": "user", "content": "Which port?"}], tokenize=False)
    for guided in (
        GuidedDecodingParams(json='{"enum": ["Kiel"]}'),
        GuidedDecodingParams(grammar='root ::= "\\"Kiel\\""'),
    ):
        assert json.loads(llm.generate(prompt, SamplingParams(guided_decoding=guided)).outputs[0].text) == "Kiel"


def test_the_advanced_example_at_its_defaults(tiny_chat, llm, caplog):
    off = ("disable_overlap_scheduler", "enable_attention_dp", "enable_chunked_prefill", "gather_generation_logits")
    unset = (
        "speculative_config",
        "torch_compile_config",
        "max_seq_len",
        "orchestrator_type",
        "sparse_attention_config",
    )
    options = dict.fromkeys(off, False) | dict.fromkeys(unset)
    options |= {f"moe_{name}_parallel_size": -1 for name in ("expert", "tensor", "cluster")}
    options |= {
        "kv_cache_config": KvCacheConfig(free_gpu_memory_fraction=None, use_kv_cache_manager_v2=False),
        "cuda_graph_config": CudaGraphConfig(batch_sizes=None, enable_padding=False),
        "moe_config": MoeConfig(backend="CUTLASS", use_low_precision_moe_combine=False),
        "attention_dp_config": AttentionDpConfig(enable_balance=False, timeout_iters=0, batching_wait_iters=0),
    }
    params = SamplingParams(n=1, best_of=1, logprobs=False, additional_model_outputs=None, use_beam_search=False)
    with caplog.at_level(logging.INFO), LLM(tiny_chat, sampler_type="auto", print_iter_log=True, **options) as other:
        assert other.generate("a", params).outputs[0].text == llm.generate("a").outputs[0].text
    assert "no effect here: cuda_graph_config, disable_overlap_scheduler, attention_dp_config" in caplog.text
    assert "Step: 0 decodes, 1 prompt tokens" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "kv_cache_free_gpu_memory_fraction: 0.4\nenable_attention_dp: true\nprint_iter_log: true\n"
        "max_num_tokens: 1160\ncuda_graph_config: {enable_padding: true, batch_sizes: [1, 2, 384]}\n"
        "moe_expert_parallel_size: 1",
        "kv_cache_free_gpu_memory_fraction: 0.4\nenable_attention_dp: false\nmoe_config: {backend: TRTLLM}\n"
        "stream_interval: 20\nnum_postprocess_workers: 4\ntrust_remote_code: true\nguided_decoding_backend: xgrammar",
        "kv_cache_config: {dtype: fp8, free_gpu_memory_fraction: 0.4}\nspeculative_config: null\n"
        "context_parallel_size: 1\n"
        "cuda_graph_config: {enable_padding: true, max_batch_size: 1024}\nnvfp4_gemm_config: {allowed_backends: [a]}",
    ],
)
def test_recommended_yaml_files(tiny_chat, tmp_path, text):
    (file := tmp_path / "options.yaml").write_text(text)
    with LLM(**llm_options(str(tiny_chat), {"options_file": file})) as llm:
        assert (llm.generate("a").finished, llm.args.kv_cache_config.free_gpu_memory_fraction) == (True, 0.4)


def test_what_we_lack_is_refused_by_name_and_all_at_once():
    for name in CLASSES:
        with pytest.raises(ValueError, match=f"{name} is for .* not supported"):
            getattr(llmapi, name)(max_draft_len=1)
    with pytest.raises(ValueError, match="top_p_min, return_perf_metrics is not supported"):
        SamplingParams(top_p_min=0.1, return_perf_metrics=True)
    options = {"colour": 1, "max_beam_width": 2, "context_parallel_size": 2, "max_seq_len": "long"}
    options |= {
        "kv_cache_config": {"dtpye": 1, "use_uvm": True},
        "tensor_parallel_size": 2,
        "enable_attention_dp": True,
    }
    with pytest.raises(ValueError, match="7 validation errors") as refusal:
        LLM("unused", **options)
    for name in ("colour", "max_beam_width", "context_parallel", "max_seq_len", "dtpye", "use_uvm", "attention_dp"):
        assert name in str(refusal.value)
