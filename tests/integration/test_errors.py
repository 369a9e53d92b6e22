"""Bad input gets an error that names the value and the remedy."""

import logging

import pytest
import torch

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm._torch.kernels.cuda import runtime
from tensorrt_llm.llmapi import CudaGraphConfig, RequestError
from tests.support.models import load_tiny


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype is 'int8' but must be one of: auto, float32, bfloat16, float16"),
        ({"cache": {"dtype": "fp4"}}, "KV cache dtype is 'fp4' but must be one of: .*nvfp4"),
        (
            {"cache": {"dtype": "nvfp4", "recipe": "best"}},
            "recipe is 'best' but must be one of: plain, rotated, calibrated",
        ),
        ({"cache": {"recipe": "rotated"}}, "float32 cache is not quantized; set dtype"),
        (
            {"cache": {"dtype": "fp8", "recipe": "plain", "calibration_file": "x"}},
            "reads none; use .*recipe='calibrated'",
        ),
        ({"cache": {"tokens_per_block": 24}}, "multiple of 16"),
        (
            {"cache": {"dtype": "nvfp4", "max_gpu_total_bytes": 20_000}},
            "under max_gpu_total_bytes=20,000, but .* needs 23,040",
        ),
        ({"cache": {"free_gpu_memory_fraction": 0}}, "under free_gpu_memory_fraction=0"),
        ({"cache": {"free_gpu_memory_fraction": 1}}, "leaves no memory"),
        ({"cache": {"max_tokens": 64}, "max_seq_len": 200}, "holds 64 tokens but max_seq_len is 200; lower"),
        ({"cache": {"host_cache_size": 1}}, "host_cache_size is 1 bytes but must be from one page"),
        ({"cache": {"max_attention_window": []}}, "max_attention_window"),
        ({"cache": {"dtpye": "fp8"}}, "'dtpye' is unknown .*nearest valid one is 'dtype'"),
        ({"max_seq_len": 513}, "max_seq_len is 513 but the model has 512 positions"),
        ({"attn_backend": "FLASHINFER"}, "must be one of: TRTLLM, VANILLA"),
        ({"tensor_parallel_size": 3}, "4 heads and 2 KV heads; the sizes that it can take are: 1, 2, 4"),
        ({"max_beam_width": 2}, "beam search is not supported"),
        ({"quant_config": None}, "'quant_config' is unknown"),
        ({"device": "tpu"}, "must be 'cpu', 'cuda'"),
        ({"device": "cuda:99"}, "GPUs; pass device='cpu'"),
    ],
)
def test_bad_settings(tiny_llama, options, message):
    with pytest.raises(ValueError, match=message):
        load_tiny(tiny_llama, **options)


def test_bad_model_paths(tmp_path, tiny_llama):
    for path in (tmp_path / "missing", tiny_llama / "config.json", "./nowhere"):
        with pytest.raises(ValueError, match="is not a folder; give a Hugging Face model id"):
            LLM(path)
    for path in (tmp_path, "no/such/model name"):
        with pytest.raises(ValueError, match=r"cannot load the config of .*give a Hugging Face model id"):
            LLM(path)
    with pytest.raises(ValueError, match=r"cannot load the tokenizer .*skip_tokenizer_init=True"):
        LLM(tiny_llama)


def test_a_gpu_without_the_cuda_extra(tiny_llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(runtime, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"needs the \[cuda\] extra.*device='cpu'"):
        load_tiny(tiny_llama)
    monkeypatch.undo()
    assert load_tiny(tiny_llama, device="cpu").args.device == "cpu"


def test_a_kernel_path_that_this_cpu_lacks(tiny_llama, monkeypatch):
    monkeypatch.setenv("TLLM_CPU_KERNELS", "sse")
    with pytest.raises(ValueError, match=r"TLLM_CPU_KERNELS is 'sse' but .*portable"):
        load_tiny(tiny_llama)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "the prompt is empty"),
        ({"prompt_token_ids": []}, {}, "the prompt is empty"),
        ([5, 49152], {}, "token id 49152 but the model's ids run from 0 to 49151"),
        ([-1], {}, "token id -1"),
        ([5, 1.5], {}, "list of integers"),
        (None, {}, "not NoneType"),
        (b"hello", {}, "not bytes"),
        ("half a pair: \ud83d", {}, "not valid Unicode"),
        ({"text": "hello"}, {}, "takes 'prompt'"),
        ([5] * 9000, {}, "prompt has 9,000 tokens but max_seq_len is 8,192.*truncate_prompt_tokens"),
        ("hello", {"stop_token_ids": [10**6]}, "stop_token_ids has token id 1000000"),
        ("hello", {"bad_token_ids": [-2]}, "bad_token_ids has token id -2"),
        ("hello", {"end_id": 10**6}, "end_id has token id"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests(smol, prompt, params, message):
    with pytest.raises(ValueError, match=message):
        smol.generate(prompt, SamplingParams(**params))
    smol.get_stats()
    with pytest.raises(RequestError, match=f"prompt 1 of the batch: .*{message}"):
        smol.generate(["hello", prompt], [SamplingParams(), SamplingParams(**params)])
    assert smol.get_stats() == []  # The valid prompt did not start.


def test_limits_on_a_request(tiny_llama):
    for options, message in (
        ({"cache": {"max_tokens": 64}}, "has 60 tokens and may grow by 32, but the KV cache holds 64; raise"),
        ({"max_input_len": 50}, "max_input_len is 50"),
        ({"max_num_tokens": 50, "enable_chunked_prefill": False}, "max_num_tokens is 50"),
    ):
        llm = load_tiny(tiny_llama, **options)
        with pytest.raises(ValueError, match=message):
            llm.generate([5] * 60)
        assert llm.generate([5] * 60, SamplingParams(truncate_prompt_tokens=20)).finished
    with pytest.raises(ValueError, match="no tokenizer"):
        llm.generate("hello")
    with pytest.raises(ValueError, match="need a tokenizer"):
        llm.generate([5], SamplingParams(stop="."))
    with pytest.raises(ValueError, match="cannot stream"):
        llm.generate_async([5], SamplingParams(best_of=2, temperature=1), streaming=True)
    with pytest.raises(ValueError, match="2 prompts but 1 sampling_params"):
        llm.generate([[5], [6]], [SamplingParams()])
    with pytest.raises(ValueError, match="lora_request is a str but must be a LoRARequest"):
        llm.generate([5], lora_request="adapter")


def test_options_that_only_tune_speed_are_logged_once(tiny_llama, caplog):
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        llm = load_tiny(
            tiny_llama, cache={"enable_partial_reuse": True}, cuda_graph_config=CudaGraphConfig(batch_sizes=[4])
        )
    assert caplog.text.count("no effect here: cuda_graph_config, enable_partial_reuse") == 1
    assert "KV cache: float32, recipe plain, 1,024 bytes a token (BF16: 512)" in caplog.text
    with pytest.raises(AttributeError, match="cannot change after loading"):
        llm.args.kv_cache_config.dtype = "fp8"
