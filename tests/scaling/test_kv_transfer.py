"""One request in two phases, on two engines of this process."""

import socket
import threading
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
import torch

from tensorrt_llm import DisaggregatedParams, SamplingParams
from tensorrt_llm._torch.kv_cache.reuse import ReusingPool
from tensorrt_llm.errors import InvalidRequestError, TransferError
from tensorrt_llm.quantize import quantize
from tests.support.models import load_tiny, random_prompts, save_family, save_tiny
from tests.support.server import free_port, wait_until

FIRST = DisaggregatedParams(request_type="context_only")
LONG = SamplingParams(max_tokens=50, ignore_eos=True, return_generation_logits=True)


def engine(folder, cache=None, size=1, **link):
    cache, link = {"max_tokens": 2048} | (cache or {}), {"backend": "DEFAULT"} | link
    return load_tiny(folder, "float32", cache, cache_transceiver_config=link, tensor_parallel_size=size)


def read(context, prompt, params=LONG, **options):
    answer = context.generate(prompt, params, disaggregated_params=FIRST, **options)
    return replace(answer.disaggregated_params, request_type="generation_only")


def wait_until_empty(*llms):
    for llm in llms:
        wait_until(lambda held=llm._engine: held.transfers.staged_pages == held.executor.load.used_pages == 0, 20)


def assert_same(ours, theirs):
    for a, b in zip(ours.outputs, theirs.outputs, strict=True):
        assert (a.token_ids, a.finish_reason) == (b.token_ids, b.finish_reason)
        assert torch.equal(a.generation_logits, b.generation_logits)


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8", "fp8_dynamic", "nvfp4"])
@pytest.mark.parametrize("family", ["llama3", "gpt_oss"])
def test_two_phases_equal_the_whole_to_the_bit(tmp_path, family, dtype):
    folder, cache = save_family(tmp_path, family), {"dtype": dtype}
    with engine(folder, cache) as context, engine(folder, cache) as generation, engine(folder, cache) as single:
        for prompt in random_prompts(1, 31, 32, 33, 300):
            answer = generation.generate(prompt, LONG, disaggregated_params=read(context, prompt))
            assert_same(answer, single.generate(prompt, LONG))
        wait_until_empty(context, generation)
        assert (
            generation._engine.transfers.transceiver.bytes_received == context._engine.transfers.transceiver.bytes_sent
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8_dynamic", "nvfp4"])
def test_pages_that_are_sent_hold_nothing_of_earlier_requests(tmp_path, dtype, monkeypatch):
    """Groups of two layers leave a slot empty. Whatever the pool held before, the same bytes are sent."""
    kinds = ["sliding_attention"] * 8 + ["full_attention"] * 3
    folder = save_tiny(tmp_path, "gemma3_text", num_hidden_layers=11, layer_types=kinds, sliding_window=40, head_dim=24)
    cache, received, restore = {"dtype": dtype, "enable_block_reuse": False}, [], ReusingPool.restore
    monkeypatch.setattr(ReusingPool, "restore", lambda *args: received.append(args[3].clone()) or restore(*args))
    with engine(folder, cache) as context, engine(folder, cache) as generation:
        pool, params = context._engine.pool, SamplingParams(max_tokens=2, ignore_eos=True)
        assert len({len(group.layers) for group in pool.geometry.groups}) == 2
        for prompt in random_prompts(2, 21, 32, 107):
            for earlier in (0, 0x5B):
                wait_until_empty(context)
                pool.memory.fill_(earlier)
                generation.generate(prompt, params, disaggregated_params=read(context, prompt, params))
            assert torch.equal(received.pop(), received.pop())


@pytest.fixture(scope="module")
def pair(tiny_llama):
    with engine(tiny_llama, {"dtype": "nvfp4"}) as context, engine(tiny_llama, {"dtype": "nvfp4"}) as generation:
        yield context, generation


@pytest.mark.parametrize(
    "settings",
    [{"n": 3, "temperature": 1, "seed": 1}, {"best_of": 3, "temperature": 1, "seed": 1}, {"max_tokens": 1}],
    ids=str,
)
def test_sampled_answers_equal_the_whole(pair, tiny_llama, settings):
    (context, generation), (prompt,) = pair, random_prompts(90)
    params = SamplingParams(**{"max_tokens": 20, "return_generation_logits": True} | settings)
    phase = read(context, prompt, params, cache_salt=str(settings))
    answer = generation.generate(prompt, params, disaggregated_params=phase, cache_salt=str(settings))
    assert_same(
        answer, load_tiny(tiny_llama, "float32", {"dtype": "nvfp4", "max_tokens": 2048}).generate(prompt, params)
    )


def test_more_requests_than_fit_wait_their_turn(tiny_llama):
    prompts, params = random_prompts(*[100] * 8), SamplingParams(max_tokens=60, ignore_eos=True)
    with engine(tiny_llama) as context, engine(tiny_llama, {"max_tokens": 320}) as generation:
        answers = generation.generate(prompts, params, disaggregated_params=[read(context, each) for each in prompts])
        expected = context.generate(prompts, params)
        assert [each.outputs[0].token_ids for each in answers] == [each.outputs[0].token_ids for each in expected]
        wait_until_empty(context, generation)


@pytest.mark.post_merge
def test_pages_pass_between_engines_of_two_ranks(tiny_llama):
    (prompt,), cache = random_prompts(150), {"dtype": "nvfp4", "enable_block_reuse": False}
    with engine(tiny_llama, cache, 2) as context, engine(tiny_llama, cache, 2) as generation:
        answer = generation.generate(prompt, LONG, disaggregated_params=read(context, prompt))
        assert_same(answer, context.generate(prompt, LONG))


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ({"dtype": "fp8"}, "cache format is 'fp8' here but 'nvfp4' there"),
        ({"recipe": "rotated"}, "cache recipe"),
        ({"tokens_per_block": 64}, "tokens_per_block"),
        ("weights", "hash of its weights"),
        ("calibration", "the calibration is .* give both engines the same kv_cache_config.calibration_file"),
    ],
    ids=str,
)
def test_a_mismatch_is_refused(pair, tiny_llama, tmp_path, cache, message):
    (context, generation), (prompt,), folder = pair, random_prompts(40), tiny_llama
    if cache == "weights":
        folder, cache = save_tiny(tmp_path, "llama", head_dim=32, intermediate_size=64), {}
    elif cache == "calibration":
        cache = {"calibration_file": quantize(folder, tmp_path / "own", scheme="none", nsamples=2, seqlen=64)}
    phase = read(context, prompt)
    with engine(folder, {"dtype": "nvfp4"} | cache) as other, pytest.raises(TransferError, match=message):
        other.generate(prompt, LONG, disaggregated_params=phase)
    assert generation.generate(prompt, LONG, disaggregated_params=phase).outputs[0].length == 50  # Nothing is lost.


def test_a_ticket_is_for_one_prompt_and_one_fetch(pair):
    (context, generation), (prompt, other) = pair, random_prompts(40, 40)
    phase = read(context, prompt)
    for given, salt in ((other, None), (prompt, "salt")):
        with pytest.raises(TransferError, match="another prompt or cache_salt"):
            generation.generate(given, LONG, disaggregated_params=phase, cache_salt=salt)
    generation.generate(prompt, LONG, disaggregated_params=phase)
    with pytest.raises(TransferError, match="no longer has these pages"):
        generation.generate(prompt, LONG, disaggregated_params=phase)
    wait_until_empty(*pair)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"opaque_state": b"10.0.0.1:80"}, "opaque state is missing or is not one of this engine's kind"),
        ({"first_gen_tokens": []}, "0 tokens for 1 answers"),
        ({"first_gen_tokens": [256]}, "first_gen_tokens"),
        ({"draft_tokens": [1]}, "draft_tokens is not supported"),
    ],
    ids=str,
)
def test_bad_phases(pair, change, message):
    phase = DisaggregatedParams(request_type="generation_only", first_gen_tokens=[1], opaque_state=bytes(24))
    with pytest.raises(InvalidRequestError, match=message):
        pair[1].generate([3], disaggregated_params=replace(phase, **change))


def test_a_ticket_that_is_sent_eight_times_at_once_is_good_once(pair):
    """The prompt is short, so that all eight have room and none waits for another."""
    (context, generation), (prompt,) = pair, random_prompts(5)
    with pytest.raises(TransferError, match="no longer has these pages") as failure:
        generation.generate([prompt] * 8, LONG, disaggregated_params=read(context, prompt))
    assert sorted(each.outputs[0].length for each in failure.value.outputs) == [0] * 7 + [50]
    wait_until_empty(*pair)


def test_logits_that_wait_count_against_the_budget(tmp_path):
    vocab = 49_152
    with engine(save_tiny(tmp_path, "llama", head_dim=32, vocab_size=vocab)) as context:
        pool = context._engine.pool
        budget = pool.num_pages * pool.geometry.page_bytes + 4 * vocab
        waiting = deque(context.generate_async([3, 4], disaggregated_params=FIRST) for _ in range(40))
        done = [waiting.popleft().result(20)]
        with suppress(TimeoutError):
            while waiting:
                done.append(waiting[0].result(1))
                waiting.popleft()
        assert len(done) * 4 * vocab <= budget < 40 * 4 * vocab
        done[0].abort()  # That makes room for the next.
        assert waiting[0].result(20).disaggregated_params
        for each in (*done, *waiting):
            each.abort()
        wait_until_empty(context)


def test_a_batch_whose_pages_cannot_wait_together_is_refused(pair):
    with pytest.raises(InvalidRequestError, match=r"these 5 context_only prompts take .* send fewer at once"):
        pair[0].generate(random_prompts(*[450] * 5), disaggregated_params=FIRST)
    wait_until_empty(*pair)


def test_a_phase_needs_a_transceiver(tiny_llama):
    with pytest.raises(InvalidRequestError, match="cache_transceiver_config has a backend"):
        load_tiny(tiny_llama).generate([3], disaggregated_params=FIRST)


def test_pages_that_nobody_fetches_are_dropped(tiny_llama):
    with engine(tiny_llama, kv_transfer_timeout_ms=100) as context:
        phase = read(context, [3] * 40)
        wait_until_empty(context)
        with pytest.raises(TransferError):
            context.generate([3] * 40, disaggregated_params=phase)


@contextmanager
def faulty_link(port, change):
    """Stands before `port`. `change(offset, data)` gives what arrives of the context engine's bytes, or None to end."""

    def carry(source, target, alter):
        offset = 0
        try:
            while (data := source.recv(4096)) and (altered := alter(offset, data)) is not None:
                target.sendall(altered)
                offset += len(data)
            target.shutdown(socket.SHUT_WR)
        except OSError:  # An engine that finds a fault hangs up.
            target.close()

    def accept():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=carry, args=[near, far, lambda _, data: data], daemon=True).start()
            carry(far, near, change)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def flip(at):
    return lambda offset, data: bytes(x ^ (offset + i == at) for i, x in enumerate(data))


FAULTS = {
    "a bit of the header": (flip(2), "damaged"),
    "a bit of the answer": (flip(40), "checksum"),
    "a bit of a page": (flip(9000), "checksum"),
    "a cut": (lambda offset, data: None if offset > 5000 else data, "closed the connection"),
    "silence": (lambda offset, data: b"" if offset > 5000 else data, "have not arrived in 2 s"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_transfer_is_detected(tiny_llama, fault):
    (change, message), port, (prompt,) = FAULTS[fault], free_port(), random_prompts(200)
    with (
        engine(tiny_llama, listen=f"127.0.0.1:{port}") as context,
        faulty_link(port, change) as peer,
        engine(tiny_llama, peers=[peer], kv_transfer_timeout_ms=2000) as generation,
    ):
        with pytest.raises(TransferError, match=message):
            generation.generate(prompt, LONG, disaggregated_params=read(context, prompt))
        wait_until_empty(generation)
        assert generation.generate(prompt, LONG).cached_tokens == 0


def test_a_request_can_be_aborted_while_it_fetches(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        generation = engine(tiny_llama, peers=[f"127.0.0.1:{silent.getsockname()[1]}"])
        phase = DisaggregatedParams(request_type="generation_only", first_gen_tokens=[1], opaque_state=bytes(24))
        aborted, ended = (generation.generate_async([3], disaggregated_params=phase) for _ in range(2))
        aborted.abort()
        assert aborted.result(20).outputs[0].finish_reason == "cancelled"
        generation.shutdown()
        assert ended.result(20).outputs[0].finish_reason == "cancelled"


def test_only_configured_peers_are_asked(tiny_llama):
    with (
        engine(tiny_llama, listen=f"127.0.0.1:{free_port()}") as context,
        engine(tiny_llama, listen=(other := f"127.0.0.1:{free_port()}"), peers=[other]) as generation,
    ):
        with pytest.raises(TransferError, match=r"not in cache_transceiver_config\.peers"):
            generation.generate([3], disaggregated_params=read(context, [3]))
        assert context._engine.transfers.transceiver.bytes_sent == 0
