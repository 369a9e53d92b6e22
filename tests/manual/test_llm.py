"""`LLM`'s arguments, methods, outputs, errors and environment variables."""

import asyncio
import shutil
import time

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.errors import RequestError
from tensorrt_llm.llmapi import CudaGraphConfig, KvCacheConfig, RequestOutput, TorchCompileConfig
from tests.support.models import their_logits, transformers_model

PROMPT = "Water boils at a hundred degrees, or less on a hill."


def tokens(count, **fields):
    return SamplingParams(max_tokens=count, ignore_eos=True, **fields)


def logits_of(llm):
    return llm.generate(PROMPT, tokens(1, return_context_logits=True)).context_logits


def slowly(*_):
    time.sleep(0.02)


def test_every_form_of_a_prompt(llm, tiny_chat):
    token_ids = llm.tokenizer.encode(PROMPT)
    results = llm.generate([PROMPT, token_ids, {"prompt": PROMPT}, {"prompt_token_ids": token_ids}], tokens(4))
    expected = transformers_model(tiny_chat).generate(torch.tensor([token_ids]), max_new_tokens=4)[0, -4:].tolist()
    assert (results[0].prompt, len({each.request_id for each in results})) == (PROMPT, 4)
    for result in results:
        assert isinstance(result, RequestOutput)
        (answer,) = result.outputs
        assert (result.finished, result.prompt_token_ids, result.cached_tokens) == (True, token_ids, 0)
        assert (answer.index, answer.token_ids, answer.length, answer.finish_reason) == (0, expected, 4, "length")
        assert answer.text == llm.tokenizer.decode(expected)


@pytest.mark.parametrize("use_tqdm", [False, True])
def test_params_for_each_prompt_and_the_progress_bar(llm, capsys, use_tqdm):
    params = [tokens(1), tokens(60, logits_processor=slowly)]  # The bar shows after a second.
    results = llm.generate(inputs=["a", "b"], sampling_params=params, use_tqdm=use_tqdm)
    assert [each.outputs[0].length for each in results] == [1, 60]
    assert ("/2" in capsys.readouterr().err) == use_tqdm


def test_waiting_in_each_way(llm):
    def start():
        return llm.generate_async(PROMPT, tokens(5))

    async def wait():
        streamed = [step async for step in llm.generate_async(PROMPT, tokens(5), streaming=True)]
        return await start(), await start().aresult(), streamed[-1]

    results = llm.generate(PROMPT, tokens(5)), start().result(timeout=60), *asyncio.run(wait())
    assert [each.outputs[0].token_ids for each in results] == [results[0].outputs[0].token_ids] * 5


def test_a_stream_adds_up_and_comes_at_its_interval(tiny_chat):
    text, token_ids, logprobs, lengths = "", [], [], set()
    with LLM(tiny_chat, stream_interval=4) as llm:
        result = llm.generate_async(PROMPT, tokens(10, logprobs=1, logits_processor=slowly), streaming=True)
        for step in result:
            assert step is result
            (answer,) = step.outputs
            text, token_ids = text + answer.text_diff, token_ids + answer.token_ids_diff
            logprobs, lengths = logprobs + answer.logprobs_diff, lengths | {answer.length}
    assert (text, token_ids, logprobs) == (answer.text, answer.token_ids, answer.logprobs)
    assert {10} <= lengths <= {1, 4, 8, 10}  # The first token does not wait.


def test_abort_and_shutdown_cancel(tiny_chat):
    llm = LLM(tiny_chat)
    aborted, other = (llm.generate_async("a", tokens(None, logits_processor=slowly)) for _ in range(2))
    with pytest.raises(TimeoutError):
        aborted.result(timeout=0.01)
    aborted.abort()
    assert (aborted.result().outputs[0].finish_reason, other.finished) == ("cancelled", False)
    llm.shutdown()
    assert other.result().outputs[0].finish_reason == "cancelled"


def test_args_are_resolved_and_cannot_change(llm):
    args, cache = llm.args, llm.args.kv_cache_config
    assert (args.dtype, args.device, args.max_seq_len) == ("float32", "cpu", 2048)
    assert (cache.dtype, cache.recipe, cache.tokens_per_block) == ("float32", "plain", 32)
    assert (args.max_batch_size, args.max_num_tokens, args.max_input_len) == (2048, 8192, None)
    assert (args.quant_config.quant_algo, args.quant_config.kv_cache_quant_algo) == (None, None)
    with pytest.raises(AttributeError):
        args.max_seq_len = 8


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"dtype": "float32", "device": "cpu", "guided_decoding_backend": "llguidance"}, 0, 1e-4),
        ({"dtype": "float16"}, 1e-4, 0.02),
        ({"dtype": "bfloat16"}, 0.01, 0.2),
    ],
)
def test_dtypes_round_as_much_as_they_should(tiny_chat, options, least, most):
    with LLM(tiny_chat, **options) as llm:
        exact = their_logits(transformers_model(tiny_chat), llm.tokenizer.encode(PROMPT))
        assert least <= (logits_of(llm) - exact).abs().max() < most


def test_the_vanilla_backend_computes_the_same_by_other_means(llm, tiny_chat):
    with LLM(tiny_chat, attn_backend="VANILLA") as vanilla:
        assert 0 < (logits_of(vanilla) - logits_of(llm)).abs().max() < 1e-4


@pytest.mark.post_merge
def test_compiling(llm, tiny_chat, caplog):
    idle = {"enable_piecewise_cuda_graph": True, "capture_num_tokens": [8], "enable_userbuffers": False}
    config = TorchCompileConfig(enable_inductor=False, enable_fullgraph=True, max_num_streams=3, **idle)
    counters.clear()
    with LLM(tiny_chat, torch_compile_config=config) as compiled:
        assert counters["stats"]["unique_graphs"] == 1
        assert (logits_of(compiled) - logits_of(llm)).abs().max() < 1e-4
    assert all(name in caplog.text for name in (*idle, "max_num_streams"))


def test_options_without_effect_are_logged(tiny_chat, caplog):
    graphs = CudaGraphConfig(batch_sizes=[2, 4], max_batch_size=4, enable_padding=True)
    options = {"cuda_graph_config": graphs, "disable_overlap_scheduler": True, "tokenizer_mode": "slow"}
    LLM(tiny_chat, device="cpu", kv_cache_config=KvCacheConfig(enable_partial_reuse=False), **options).shutdown()
    (line,) = [each for each in caplog.messages if "no effect" in each]
    assert all(name in line for name in (*options, "enable_partial_reuse"))


def test_another_tokenizer_or_none(tiny_chat, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_chat)
    tokenizer.add_tokens(["Water"])
    tokenizer.save_pretrained(tmp_path)
    for given in (tokenizer, str(tmp_path)):
        with LLM(tiny_chat, tokenizer=given) as llm:
            assert llm.generate("Water").prompt_token_ids == [259]
    with LLM(tiny_chat, skip_tokenizer_init=True) as llm:
        (answer,) = llm.generate([5, 6], tokens(3)).outputs
        assert (answer.text, answer.length) == ("", 3)
        with pytest.raises(ValueError, match="tokenizer"):
            llm.generate("Water")


def test_dummy_weights(tiny_chat, tmp_path):
    folder = shutil.copytree(tiny_chat, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with LLM(folder, load_format="dummy") as llm:
        assert llm.generate(PROMPT, tokens(3)).outputs[0].length == 3


@pytest.mark.parametrize(
    "options", [{"max_input_len": 20}, {"max_seq_len": 21}, {"max_num_tokens": 20, "enable_chunked_prefill": False}]
)
def test_limits_on_a_prompt(tiny_chat, options):
    with LLM(tiny_chat, **options) as llm:
        assert llm.generate("a" * 20, tokens(1)).finished
        with pytest.raises(ValueError, match=next(iter(options))) as caught:
            llm.generate("a" * 22)
    assert isinstance(caught.value, RequestError)


def test_limits_on_a_step_show_in_its_statistics(tiny_chat):
    async def read():
        return [each async for each in llm.get_stats_async(timeout=0.1)]

    with LLM(tiny_chat, max_batch_size=2, max_num_tokens=16, max_seq_len=40, enable_iter_perf_stats=True) as llm:
        results = llm.generate([letter * 30 for letter in "abcd"], tokens(None))
        steps = llm.get_stats(timeout=2)
        llm.generate("a", tokens(3))
        later = asyncio.run(read())
    assert {each.outputs[0].length for each in results} == {10}
    assert [each["iter"] for each in later] == [steps[-1]["iter"] + count for count in (1, 2, 3)]
    assert min(each["iterLatencyMS"] for each in steps) > 0
    assert max(each["numActiveRequests"] for each in steps) == 2 <= max(each["numQueuedRequests"] for each in steps)
    batches = [each["inflightBatchingStats"] for each in steps]
    assert max(each["numContextRequests"] + each["numGenRequests"] for each in batches) == 2
    assert (max(each["numCtxTokens"] for each in batches), sum(each["numCtxTokens"] for each in batches)) == (16, 120)
    assert not any(each["numPausedRequests"] for each in batches)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"pipeline_parallel_size": 2},
        {"moe_expert_parallel_size": 2},
        {"max_beam_width": 2},
        {"attn_backend": "OTHER"},
    ],
)
def test_a_bad_setting_is_refused_by_name(tiny_chat, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LLM(tiny_chat, **options)


def test_a_request_that_fails_leaves_the_others(llm):
    with pytest.raises(RequestError) as caught:
        llm.generate(["a", "b"], [tokens(4), tokens(4, logits_processor=lambda *_: 1 / 0)])
    good, _ = caught.value.outputs
    assert good.outputs[0].length == 4


def test_the_variable_that_forces_a_kernel_path(tiny_chat, llm, monkeypatch, caplog):
    exact = logits_of(llm)
    monkeypatch.setenv("TLLM_CPU_KERNELS", "portable")
    with LLM(tiny_chat) as forced:
        torch.testing.assert_close(logits_of(forced), exact, rtol=0, atol=1e-4)
    assert "portable kernels" in caplog.text


def test_the_variable_that_allows_several_greedy_answers(llm, monkeypatch):
    with pytest.raises(ValueError, match="greedy"):
        tokens(4, n=2)
    monkeypatch.setenv("TLLM_ALLOW_N_GREEDY_DECODING", "1")
    first, second = llm.generate(PROMPT, tokens(4, n=2)).outputs
    assert first.token_ids == second.token_ids
