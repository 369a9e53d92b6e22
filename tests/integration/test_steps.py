"""Steps as transactions: tokens that are rejected, and a step planned before the last one's tokens are known."""

import threading

import pytest
import torch

from tensorrt_llm import SamplingParams
from tensorrt_llm._torch.loading import speed_ups
from tensorrt_llm._torch.loading.assembly import assemble
from tensorrt_llm._torch.pyexecutor.plan import StepPlan
from tensorrt_llm._torch.runner.model_runner import ModelRunner
from tensorrt_llm.errors import RequestError
from tensorrt_llm.llmapi import NGramDecodingConfig
from tests.support import targets
from tests.support.models import kl, load_tiny, random_prompts, save_family, their_logits, transformers_model

# New tokens, the drafts among them, and those drafts that are accepted.
STEPS = [(70, 0, 0), (5, 4, 0), (5, 4, 2), (1, 0, 0), (4, 3, 3), (4, 4, 0), (45, 4, 1), (5, 4, 1), (1, 0, 0), (9, 0, 0)]


@torch.inference_mode()
def logits_of_accepted_tokens(llm, tokens, junk):
    """Runs STEPS on a cache of its own. In place of each rejected draft it reads `junk`, or with None nothing."""
    drafting = None if junk is None else NGramDecodingConfig(max_draft_len=4)
    _, pool, runner = assemble(llm.args.frozen_copy(speculative_config=drafting), llm.engine.model)
    pool.memory.fill_(0xFF)
    allocation, plan, logits = pool.start(0, 1, None, 0), StepPlan(), []
    for new, drafts, accepted in STEPS:
        kept = new - drafts + accepted
        step = tokens[allocation.committed :][:kept] + [junk] * (0 if junk is None else drafts - accepted)
        if step:
            assert pool.reserve(0, len(step), 0 if junk is None else drafts)
            plan.clear()
            plan.add(allocation, 0, step, len(step))
            logits.append(runner.run(plan)[:kept].cpu())
            pool.commit(0, kept)
    return torch.cat(logits)


def test_a_hybrid_matches_transformers_after_partial_commits(tiny_hybrid):
    (tokens,) = random_prompts(200)
    logits = logits_of_accepted_tokens(load_tiny(tiny_hybrid, cache={"max_tokens": 512}), tokens, junk=7)
    expected = their_logits(transformers_model(tiny_hybrid), tokens[: len(logits)])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_rejected_tokens_leave_no_trace_in_the_ring(in_process, tiny_llama):
    options = {"attn_backend": in_process, "cuda_graph_config": None, "max_num_tokens": 128, "max_batch_size": 1}
    llm = load_tiny(tiny_llama, "float32", {"dtype": "nvfp4", "recipe": "rotated", "max_tokens": 512}, **options)
    (tokens,) = random_prompts(200)
    one, other, without = (logits_of_accepted_tokens(llm, tokens, junk) for junk in (7, 99, None))
    # A warp of the CUDA kernel rescales all its rows together, so there a draft changes how its neighbours round.
    assert torch.equal(one, other) or targets.active.is_cuda
    assert kl(without, one) < kl(their_logits(transformers_model(tiny_llama), tokens[: len(one)]), without) / 100


@pytest.fixture
def planned_ahead(monkeypatch):
    """Makes an LLM on a CPU overlap its steps, as on a GPU. Lists whether each plan had tokens that were not known."""
    plans, run = [], ModelRunner.run
    monkeypatch.setattr(speed_ups, "overlaps", lambda args, model: not args.disable_overlap_scheduler)
    monkeypatch.setattr(ModelRunner, "run", lambda self, plan: plans.append(plan.has_sampled_tokens) or run(self, plan))
    return plans


def outcomes(results):
    return [[(each.token_ids, each.finish_reason, len(each.logprobs)) for each in result.outputs] for result in results]


@pytest.mark.parametrize("cache", [{}, {"max_tokens": 288}, {"max_tokens": 288, "host_cache_size": 2**22}], ids=str)
@pytest.mark.parametrize("family", ["gemma2", "hybrid"])
def test_overlap_changes_no_token(tmp_path, tiny_hybrid, family, cache, planned_ahead):
    folder = tiny_hybrid if family == "hybrid" else save_family(tmp_path, family)
    settings = [
        {"max_tokens": 1},
        {"max_tokens": 70, "repetition_penalty": 1.5, "frequency_penalty": 0.5},
        {"max_tokens": 90, "temperature": 1, "seed": 1, "stop_token_ids": list(range(3, 12)), "min_tokens": 20},
        {"max_tokens": 40, "temperature": 1, "seed": 2, "top_p": 0.9, "n": 3, "logprobs": 2},
        {"max_tokens": 30, "prompt_logprobs": 1},
        {"max_tokens": 60, "logits_processor": lambda _, x, ids, *__: x[..., (ids[0][-1] * 7) % 256].add_(3)},
    ]
    params, prompts = (
        [SamplingParams(ignore_eos=True, **each) for each in settings],
        random_prompts(5, 150, 31, 64, 90, 1),
    )
    results = []
    for disabled in (True, False):
        llm = load_tiny(folder, cache=cache, max_num_tokens=48, disable_overlap_scheduler=disabled)
        results.append([outcomes(llm.generate(prompts, params)) for _ in range(2)])
        assert any(planned_ahead) != disabled
        assert (llm.engine.load.preemptions > 0) == bool(cache)
        llm.generate([5], SamplingParams(max_tokens=1))  # By its end, a step that ran past a stop has been committed.
        assert llm.engine.pool.free_pages == llm.engine.pool.num_pages
    assert results[0] == results[1]
    assert results[0][0][2][0][1] == "stop"


def test_an_abort_and_a_failure_with_a_step_in_flight_harm_no_other_request(tiny_llama, planned_ahead):
    llm, prompts, started = load_tiny(tiny_llama, max_batch_size=3), random_prompts(40, 40, 40, 40), threading.Event()
    plain = SamplingParams(max_tokens=50, ignore_eos=True)
    expected = llm.generate(prompts[2:], plain, cache_salt="alone")

    def after_ten_tokens(action):
        processor = lambda _, __, ids, *___: started.wait(60) and len(ids[0]) == 50 and action()  # noqa: E731
        return SamplingParams(max_tokens=50, ignore_eos=True, logits_processor=processor)

    params = after_ten_tokens(lambda: aborted.abort()), after_ten_tokens(lambda: 1 / 0), plain, plain
    aborted, failed, *others = map(llm.generate_async, prompts, params)
    started.set()
    assert outcomes([each.result() for each in others]) == outcomes(expected)
    assert (aborted.result().outputs[0].finish_reason, aborted.outputs[0].length) == ("cancelled", 10)
    with pytest.raises(RequestError, match="ZeroDivisionError"):
        failed.result()
    assert any(planned_ahead)
    assert llm.engine.pool.free_pages == llm.engine.pool.num_pages
