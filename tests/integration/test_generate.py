"""`generate` and `generate_async` on the real model: prompts, text, streaming and ending."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tensorrt_llm import SamplingParams
from tensorrt_llm.llmapi import QuantAlgo, RequestError
from tensorrt_llm.llmapi import llm as llm_module
from tests.support.models import load_tiny

FRANCE = "The capital of France is"


def forcing(token_ids, start):
    """A logits processor that makes the model say these tokens, after a prompt of `start` tokens."""

    def processor(request_id, logits, history, stream, client_id):
        logits[..., token_ids[len(history[0]) - start]] += 1e3

    return processor


def say(llm, text, streaming=False, **params):
    token_ids = llm.tokenizer.encode(text)
    params = SamplingParams(max_tokens=len(token_ids), logits_processor=forcing(token_ids, 1), **params)
    return llm.generate_async([100], params, streaming)


def test_the_readme_example(smol):
    result = smol.generate(FRANCE, SamplingParams(max_tokens=32))
    (output,) = result.outputs
    assert output.text.startswith(" Paris")
    assert output.text == smol.tokenizer.decode(output.token_ids)
    assert (result.prompt, result.prompt_token_ids, result.finished) == (FRANCE, smol.tokenizer.encode(FRANCE), True)
    assert (output.index, output.logprobs, output.prompt_logprobs, output.generation_logits) == (0, [], [], None)
    assert smol.args.quant_config.kv_cache_quant_algo is QuantAlgo.NVFP4
    assert smol.args.quant_config.quant_algo is None
    assert smol.args.kv_cache_config.recipe == "calibrated"


def test_every_form_of_prompt(smol):
    ids, params = smol.tokenizer.encode(FRANCE), SamplingParams(max_tokens=2)
    forms = [FRANCE, ids, {"prompt": FRANCE}, {"prompt_token_ids": ids}, torch.tensor(ids), torch.tensor(ids).numpy()]
    results = [*(smol.generate(form, params) for form in forms), *smol.generate(forms, params)]
    assert {each.outputs[0].text for each in results} == {" Paris."}
    assert len({each.request_id for each in results}) == len(results)
    assert smol.generate([]) == []


def test_each_prompt_may_have_its_own_params(smol):
    results = smol.generate([FRANCE] * 2, [SamplingParams(max_tokens=n) for n in (1, 3)])
    assert [(each.outputs[0].length, each.outputs[0].finish_reason) for each in results] == [
        (1, "length"),
        (3, "length"),
    ]


def test_the_end_token(smol):
    output = say(smol, "Done<|im_end|> and more").result().outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == ("Done", "stop", None)
    assert output.token_ids[-1] == smol.tokenizer.eos_token_id
    output = say(smol, "Done<|im_end|> and more", ignore_eos=True, skip_special_tokens=False).result().outputs[0]
    assert (output.text, output.finish_reason) == ("Done<|im_end|> and more", "length")
    output = say(smol, "Done<|im_end|> and more", end_id=smol.tokenizer.encode(" and")[0]).result().outputs[0]
    assert (output.text, output.finish_reason) == ("Done and", "stop")


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({}, "one two 🌍 three 你好世界 four two five", None),
        ({"stop": " two"}, "one", " two"),
        ({"stop": ["five", "o 🌍 th"]}, "one tw", "o 🌍 th"),
        ({"stop": "世界", "include_stop_str_in_output": True}, "one two 🌍 three 你好世界", "世界"),
        ({"stop": "好世"}, "one two 🌍 three 你", "好世"),
        ({"stop": "five six"}, "one two 🌍 three 你好世界 four two five", None),
        ({"stop": " two", "min_tokens": 3}, "one two 🌍 three 你好世界 four", " two"),
    ],
)
def test_stop_strings_and_streamed_text(smol, params, text, reason):
    said = "one two 🌍 three 你好世界 four two five"
    whole = say(smol, said, logprobs=0, **params).result().outputs[0]
    assert (whole.text, whole.stop_reason, whole.finish_reason) == (text, reason, "stop" if reason else "length")
    assert len(whole.logprobs) == whole.length
    assert len(smol.tokenizer.decode(whole.token_ids[:-1]).rstrip("\ufffd")) < len(text)

    stream = say(smol, said, streaming=True, logprobs=0, **params)
    pieces = [(o.text_diff, o.token_ids_diff, o.logprobs_diff) for each in stream for o in each.outputs]
    assert len(pieces) > 1
    assert "".join(piece[0] for piece in pieces) == text
    assert [i for piece in pieces for i in piece[1]] == whole.token_ids
    assert [i for piece in pieces for i in piece[2]] == whole.logprobs


@pytest.mark.parametrize("include", [False, True])
def test_stop_token_ids(smol, include):
    one, two = smol.tokenizer.encode("one two")
    output = say(smol, "one two three", stop_token_ids=[two], include_stop_str_in_output=include).result().outputs[0]
    assert (output.text, output.token_ids) == (("one two", [one, two]) if include else ("one", [one]))
    assert (output.finish_reason, output.stop_reason) == ("stop", two)


def test_what_the_output_holds(smol):
    def run(**params):
        return smol.generate(FRANCE, SamplingParams(max_tokens=2, **params))

    output = run(exclude_input_from_output=False, stop="capital").outputs[0]
    assert (output.text, output.token_ids) == (f"{FRANCE} Paris.", smol.tokenizer.encode(f"{FRANCE} Paris."))
    output = run(detokenize=False, stop=".").outputs[0]
    assert (output.text, output.token_ids) == ("", smol.tokenizer.encode(" Paris"))
    assert run(truncate_prompt_tokens=2).prompt_token_ids == smol.tokenizer.encode(" France is")


def test_add_special_tokens(smol, monkeypatch):
    calls = []
    monkeypatch.setattr(
        smol.tokenizer, "encode", lambda text, add_special_tokens: calls.append(add_special_tokens) or [5]
    )
    for add in (True, False):
        smol.generate(FRANCE, SamplingParams(max_tokens=1, add_special_tokens=add))
    assert calls == [True, False]


def test_streaming_and_awaiting_in_an_event_loop(smol):
    params = SamplingParams(max_tokens=5)

    async def stream():
        result = smol.generate_async(FRANCE, params, streaming=True)
        return [(each is result, each.outputs[0].length, each.finished) async for each in result]

    async def main():
        return await asyncio.gather(
            stream(), smol.generate_async(FRANCE, params), smol.generate_async(FRANCE, params).aresult()
        )

    steps, *results = asyncio.run(main())
    assert steps == [(True, length, length == 5) for length in range(1, 6)]
    assert all(each.outputs[0].text.startswith(" Paris") for each in results)


def test_stream_interval(tiny_llama):
    result = load_tiny(tiny_llama, stream_interval=4).generate_async(
        [5], SamplingParams(max_tokens=10, ignore_eos=True), True
    )
    assert [each.outputs[0].length for each in result] == [1, 4, 8, 10]


def test_calls_from_many_threads(smol):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: smol.generate(FRANCE, SamplingParams(max_tokens=n)), range(1, 9)))
    assert [each.outputs[0].length for each in results] == list(range(1, 9))


def test_abort_keeps_the_text_and_frees_the_pages(smol):
    result = smol.generate_async(FRANCE, SamplingParams(max_tokens=5000, ignore_eos=True), streaming=True)
    next(result)
    result.abort()
    output = result.result(timeout=60).outputs[0]
    assert (output.finish_reason, output.text[:6]) == ("cancelled", " Paris")
    assert smol._engine.pool.free_pages == smol._engine.pool.num_pages
    result.abort()
    assert result.result().outputs[0] is output


def test_a_timeout_leaves_the_request_running(smol):
    gate = threading.Event()
    result = smol.generate_async(FRANCE, SamplingParams(max_tokens=1, logits_processor=lambda *_: gate.wait(60)))
    with pytest.raises(TimeoutError):
        result.result(timeout=0.01)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(result.aresult(), 0.01))
    gate.set()
    assert result.result().outputs[0].text == " Paris"


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: sys.exit(), "SystemExit"),
        (lambda _, logits, *rest: logits.fill_(torch.nan), "NaN"),
        (lambda _, logits, *rest: logits.fill_(-torch.inf), "ruled out"),
    ],
)
def test_one_failing_request_does_not_harm_the_others(smol, processor, message):
    good, bad = SamplingParams(max_tokens=2), SamplingParams(logits_processor=processor, n=2, temperature=1)
    with pytest.raises(RequestError, match=message) as caught:
        smol.generate([FRANCE] * 3, [good, bad, good])
    assert [each.outputs[0].text for each in caught.value.outputs] == [" Paris.", "", " Paris."]
    with pytest.raises(RequestError, match=message):
        list(smol.generate_async(FRANCE, bad, streaming=True))
    assert smol.generate(FRANCE, good).outputs[0].text == " Paris."
    assert smol._engine.pool.free_pages == smol._engine.pool.num_pages


def test_a_progress_bar_shows_on_long_batches(smol, monkeypatch, capsys):
    monkeypatch.setattr(llm_module, "_SECONDS_BEFORE_PROGRESS_BAR", 0)
    smol.generate([FRANCE] * 3, SamplingParams(max_tokens=1), use_tqdm=False)
    assert "3/3" not in capsys.readouterr().err
    smol.generate([FRANCE] * 3, SamplingParams(max_tokens=1))
    assert "3/3" in capsys.readouterr().err


def test_shutdown_cancels_and_can_be_repeated(tiny_llama):
    gate = threading.Event()
    with load_tiny(tiny_llama, max_batch_size=1) as llm:
        params = SamplingParams(max_tokens=500, ignore_eos=True, logits_processor=lambda *_: gate.wait(0.05))
        results = [llm.generate_async([5], params) for _ in range(2)]
    assert [each.result(0).outputs[0].finish_reason for each in results] == ["cancelled"] * 2
    llm.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        llm.generate([5])


@pytest.mark.post_merge
def test_a_program_may_end_while_a_request_runs(tiny_llama):
    program = (
        "import sys; from tensorrt_llm import LLM, SamplingParams\n"
        "llm = LLM(sys.argv[1], skip_tokenizer_init=True)\n"
        "next(llm.generate_async([5], SamplingParams(max_tokens=500, ignore_eos=True), True))"
    )
    done = subprocess.run([sys.executable, "-c", program, tiny_llama], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
