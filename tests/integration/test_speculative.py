"""Speculative decoding changes no token, whatever the drafts are."""

from collections import Counter

import pytest
import torch
from scipy import stats

from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm._torch.loading import speed_ups
from tensorrt_llm._torch.speculative import lookup, speculator
from tensorrt_llm.llmapi import DraftTargetDecodingConfig, GuidedDecodingParams, NGramDecodingConfig, SADecodingConfig
from tests.support.current_models import KINDS, save_current
from tests.support.models import SMOL, VOCAB, kl, load_tiny, random_prompts, save_family, save_tiny, with_logits

NGRAM = NGramDecodingConfig(max_draft_len=4)


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    """Otherwise the clock would decide how many there are."""
    monkeypatch.setattr(speculator.StepCosts, "ratio", lambda *_: 0.5)


def drafting_from(monkeypatch, results, wrong):
    """The drafts are these results' own tokens, but for one in `wrong`."""
    known = [each.prompt_token_ids + answer.token_ids for each in results for answer in each.outputs]

    def draft(_, lengths):
        drafts = {}
        for sequence, length in lengths.items():
            start = len(sequence.token_ids)
            source = next((each for each in known if each[:start] == list(sequence.token_ids)), [])
            ahead = enumerate((source[start:] + [5] * length)[:length], start)
            drafts[sequence] = [x if at % wrong else (x + 1) % VOCAB for at, x in ahead]
        return drafts

    monkeypatch.setattr(lookup.LookupDrafter, "chances", lambda _, sequence, most: [0.9] * most)
    monkeypatch.setattr(lookup.LookupDrafter, "draft", draft)


def counts(llm):
    """Drafted and accepted, since the last call."""
    steps = [each["specDecodingStats"] for each in llm.get_stats()]
    return sum(each["numDraftTokens"] for each in steps), sum(each["numAcceptedTokens"] for each in steps)


def load(folder, config=NGRAM, **options):
    return load_tiny(folder, "float32", speculative_config=config, enable_iter_perf_stats=True, **options)


def answers(results):
    return [
        [(x.token_ids, x.text, x.finish_reason, list(map(list, x.logprobs))) for x in each.outputs] for each in results
    ]


def assert_same_with_drafts(folder, monkeypatch, **options):
    prompts = random_prompts(70, 5, 33)
    expected = load(folder, None, **options).generate(prompts, with_logits(40))
    drafting_from(monkeypatch, expected, wrong=7)
    llm = load(folder, **options)
    results = llm.generate(prompts, with_logits(40))
    assert answers(results) == answers(expected)
    for ours, theirs in zip(results, expected, strict=True):
        torch.testing.assert_close(
            ours.outputs[0].generation_logits, theirs.outputs[0].generation_logits, atol=1e-3, rtol=0
        )
    drafted, accepted = counts(llm)
    assert drafted > accepted > 60
    return llm, results


@pytest.mark.parametrize(
    "name", [x if x in ("qwen3_5", "gemma4") else pytest.param(x, marks=pytest.mark.post_merge) for x in KINDS]
)
def test_every_kind_of_state(tmp_path, monkeypatch, name):
    llm, (first, *_) = assert_same_with_drafts(save_current(tmp_path, name), monkeypatch)
    assert llm.generate(first.prompt_token_ids + first.outputs[0].token_ids).cached_tokens == 96


def test_with_overlap_and_preemption(tiny_llama, monkeypatch):
    monkeypatch.setattr(speed_ups, "overlaps", lambda *_: True)
    llm, _ = assert_same_with_drafts(tiny_llama, monkeypatch, cache={"max_tokens": 192}, max_num_tokens=48)
    assert llm.engine.load.preemptions > 0
    prompts, limited = (
        random_prompts(9, 9, 9),
        load(tiny_llama, NGramDecodingConfig(max_draft_len=4, max_concurrency=2)),
    )
    params = [with_logits(each) for each in (8, 16, 24)]
    assert answers(limited.generate(prompts, params)) == answers(load(tiny_llama, None).generate(prompts, params))
    steps = {
        (x["inflightBatchingStats"]["numGenRequests"], x["specDecodingStats"]["numDraftTokens"] > 0)
        for x in limited.get_stats()
    }
    assert ((3, True) in steps, (2, True) in steps) == (False, True)


@pytest.mark.post_merge
def test_two_ranks(tiny_llama, monkeypatch):
    assert_same_with_drafts(tiny_llama, monkeypatch, tensor_parallel_size=2)[0].shutdown()


def test_sampling_penalties_stops_grammars_and_streams(tiny_chat, monkeypatch):
    settings = [
        {"temperature": 1.0, "top_p": 0.9, "n": 2, "logprobs": 2},
        {"temperature": 0.8, "repetition_penalty": 1.5, "frequency_penalty": 0.7, "bad": "a", "min_tokens": 9},
        {"temperature": 2.0, "stop": list("abcdefghij"), "stop_token_ids": [7, 9]},
        {"temperature": 1.0, "guided_decoding": GuidedDecodingParams(regex="[a-z]{12} [0-9]{9}")},
        {"logits_processor": lambda _, logits, ids, *__: logits[..., len(ids[0])].add_(99)},
    ]
    prompts, params = list("vwxyz"), [SamplingParams(max_tokens=30, seed=1, **each) for each in settings]
    expected = LLM(tiny_chat).generate(prompts, params)
    drafting_from(monkeypatch, expected, wrong=5)
    llm = LLM(tiny_chat, speculative_config=NGRAM, enable_iter_perf_stats=True, stream_interval=3)
    for prompt, each, result in zip(prompts, params, expected, strict=True):
        pieces = [step.outputs[0].text_diff for step in llm.generate_async(prompt, each, streaming=True)]
        assert ("".join(pieces), counts(llm)[1] > 0) == (result.outputs[0].text, True)
    assert len(pieces) > 5
    assert answers(llm.generate(prompts, params)) == answers(expected)


def test_tokens_after_a_draft_keep_their_distribution(tiny_llama):
    def two_choices(_, logits, *__):
        logits.fill_(-torch.inf)[..., 3:5] = torch.tensor([0.7, 0.3]).log()

    llm = load(tiny_llama)
    fields = {"max_tokens": 4, "n": 50, "temperature": 1, "logits_processor": two_choices}
    results = [llm.generate([3] * 20, SamplingParams(seed=seed, **fields)) for seed in range(20)]
    seen = Counter(tuple(x.token_ids) for each in results for x in each.outputs)
    expected = [1000 * 0.7 ** each.count(3) * 0.3 ** each.count(4) for each in seen]
    assert (len(seen), stats.chisquare(list(seen.values()), expected).pvalue > 0.01) == (16, True)
    drafted, accepted = counts(llm)
    assert drafted > accepted > 300


@pytest.mark.parametrize("wrong", [1000, 1], ids=["accepted", "rejected"])
@pytest.mark.parametrize("dtype", ["nvfp4", pytest.param("fp8", marks=pytest.mark.post_merge)])
@pytest.mark.post_merge
def test_a_quantized_cache_loses_no_more_with_drafts(prose, monkeypatch, dtype, wrong):
    def forced(llm):
        seen = [[] for _ in windows]

        def forcing(window, rows):
            def force(_, logits, ids, *__):
                rows.append(logits.flatten().clone())
                logits[..., window[len(ids[0])]] = 1e4

            return SamplingParams(max_tokens=128, ignore_eos=True, logits_processor=force)

        results = llm.generate([each[:192] for each in windows], list(map(forcing, windows, seen)))
        return results, torch.stack([row for rows in seen for row in rows])

    exact = LLM(SMOL, dtype="float32")
    windows = [exact.tokenizer.encode(prose)[start : start + 320] for start in range(0, 193, 48)]
    results, reference = forced(exact)
    undrafted = kl(reference, forced(load(SMOL, None, cache={"dtype": dtype}))[1])
    drafting_from(monkeypatch, results, wrong)
    drafted = kl(reference, forced(llm := load(SMOL, cache={"dtype": dtype}))[1])
    tried, accepted = counts(llm)
    print(f"{dtype}: KL {drafted:.3g} with {accepted} of {tried} drafts accepted, and {undrafted:.3g} without")
    assert (drafted < 1.1 * undrafted, tried > 400, accepted > 400) == (True, True, wrong > 1)


def dictating(token_ids):
    def dictate(_, logits, ids, *__):
        logits[..., token_ids[len(ids[0])]] = 1e4

    return SamplingParams(max_tokens=40, ignore_eos=True, logits_processor=dictate)


@pytest.mark.parametrize("config", [NGRAM, SADecodingConfig(max_draft_len=4, enable_global_pool=True)])
def test_lookup_quotes_the_prompt_and_never_crosses_a_salt(tiny_llama, config):
    llm, text = load(tiny_llama, config), torch.randperm(VOCAB)[:120].tolist()

    def accepted(tokens, salt=None):
        llm.generate(tokens[:-40], dictating(tokens), cache_salt=salt)
        return counts(llm)[1]

    assert accepted(text[:80] + text[20:60]) >= 28
    assert [accepted(text[60:], salt) > 0 for salt in (None, None, "a", "b", "a", None)] == [False] * 4 + [True, False]


@pytest.mark.parametrize("dtype", ["auto", "nvfp4"])
@pytest.mark.parametrize("family", ["llama3", "gemma2"])
def test_a_draft_model(tmp_path, family, dtype):
    target, other = save_family(tmp_path / "a", family), save_tiny(tmp_path / "b", "llama", vocab_size=VOCAB - 9)
    prompts, options = random_prompts(300, 5), {"cache": {"dtype": dtype}}
    expected = answers(load(target, None, **options).generate(prompts, with_logits(40)))
    for folder, is_good in ((target, True), (other, False)):
        llm = load(target, DraftTargetDecodingConfig(max_draft_len=3, speculative_model_dir=folder), **options)
        ours, (drafted, accepted) = answers(llm.generate(prompts, with_logits(40))), counts(llm)
        assert dtype != "auto" or (ours == expected and (accepted == drafted) == is_good)
        assert (drafted > 20, accepted > drafted / 2) == (True, is_good)


def test_drafting_backs_off_when_it_costs_too_much_or_fails(tiny_llama, monkeypatch):
    monkeypatch.undo()
    costs = speculator.StepCosts()
    for drafts, seconds in [(0, 1.0), *[(2, 4.0)] * 30]:
        costs.note(drafts, seconds)
    assert costs.ratio(2) == pytest.approx(4, abs=0.1)
    tokens = list(range(13, 33)) * 3
    for ratio, is_drafted in ((4.0, False), (2.0, True)):
        monkeypatch.setattr(speculator.StepCosts, "ratio", lambda _, drafts, ratio=ratio: ratio * drafts**0.2)
        (llm := load(tiny_llama)).generate(tokens[:20], dictating(tokens))
        assert (counts(llm)[0] > 0) == is_drafted
    drafting_from(monkeypatch, [], wrong=1)
    limits = {"acceptance_rate_window_size": 3, "acceptance_rate_threshold": 0.5}
    (llm := load(tiny_llama, NGramDecodingConfig(max_draft_len=4, **limits))).generate(tokens[:20], dictating(tokens))
    assert counts(llm) == (12, 0)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"decoding_type": "NGram"}, "max_draft_len"),
        ({"decoding_type": "MTP", "max_draft_len": 1}, "'NGram', 'SA', 'Draft_Target'"),
        ({"decoding_type": "SA", "max_draft_len": 2, "draft_len_schedule": {1: 3}}, "smallest batch"),
        ({"decoding_type": "Draft_Target", "max_draft_len": 2}, "speculative_model"),
    ],
)
def test_bad_configs_are_refused(config, words):
    with pytest.raises(ValueError, match=words):
        LLM("unused", speculative_config=config)
