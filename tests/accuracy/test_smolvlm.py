"""A real vision-language model, on generated pictures."""

from itertools import product

import pytest
import torch
import transformers

from tensorrt_llm import LLM, KvCacheConfig, SamplingParams
from tests.support.models import kl, with_logits
from tests.support.server import process_server
from tests.support.vision import SMOL_VLM, assert_matches_transformers, data_url, file_bytes, prompt_with, shape_picture

pytestmark = pytest.mark.post_merge

_ONE_TILE = {"do_image_splitting": False}
_FIVE_TILES = {"size": {"longest_edge": 1024}}


def chat(question, *images, options=_ONE_TILE):
    text = f"<|im_start|>User:{'<image>' * len(images)}{question}<end_of_utterance>\nAssistant:"
    return prompt_with(text, *images, mm_processor_kwargs=options if images else {})


@pytest.fixture(scope="module")
def exact():
    with LLM(SMOL_VLM, dtype="float32", max_num_tokens=100, max_seq_len=2048) as llm:
        yield llm


def test_it_matches_transformers_chunked_and_beside_text(exact):
    red, blue = shape_picture("circle", "red"), shape_picture("square", "blue").resize((300, 200))
    prompts = [
        chat("What is this?", red, options=_FIVE_TILES),
        chat(" Name a fruit."),
        chat("What differs?", red, blue),
    ]
    results = exact.generate(prompts, with_logits(8, return_context_logits=True))
    assert_matches_transformers(SMOL_VLM, transformers.AutoProcessor.from_pretrained(SMOL_VLM), prompts, results)


def test_nvfp4_loses_at_most_half_of_what_plain_fp8_does_on_answers_about_images(exact):
    pictures = [shape_picture(*each) for each in product(("circle", "square"), ("red", "green", "blue", "orange"))]
    questions = ("Describe this picture.", "What colour is the shape, and what could it be?")
    prompts = [chat(question, each) for each in pictures for question in questions]
    prompts += [chat("Describe each of these pictures.", *pictures[first::3]) for first in range(3)]
    prompts += [chat(questions[0], each, options=_FIVE_TILES) for each in pictures[::5]]
    answers = exact.generate(prompts, SamplingParams(max_tokens=48))
    whole = [
        prompt | {"prompt_token_ids": each.prompt_token_ids + each.outputs[0].token_ids[:-1]}
        for prompt, each in zip(prompts, answers, strict=True)
    ]

    def on_answers(**cache):
        llm = LLM.on_model(exact.engine.model, exact.args.frozen_copy(kv_cache_config=KvCacheConfig(**cache)))
        results = (llm.generate(each, with_logits(1, return_context_logits=True)) for each in whole)
        return torch.cat(
            [x.context_logits[-len(each.outputs[0].token_ids) :] for x, each in zip(results, answers, strict=True)]
        )

    reference = on_answers(dtype="float32")
    ours, theirs = kl(reference, on_answers(dtype="nvfp4")), kl(reference, on_answers(dtype="fp8", recipe="plain"))
    print(
        f"{len(reference)} tokens of {len(prompts)} answers: KL {ours:.3g} against {theirs:.3g}, or {ours / theirs:.2f}"
    )
    assert ours <= theirs / 2


def test_the_openai_client_gets_a_right_answer_and_its_second_question_is_a_hit(tmp_path):
    image = {"type": "image_url", "image_url": {"url": data_url(file_bytes(shape_picture("circle", "red")))}}
    with process_server(tmp_path / "log", SMOL_VLM, "--kv_cache_dtype=nvfp4") as server:
        colour, shape = (
            server.chat(
                [{"role": "user", "content": [image, {"type": "text", "text": text}]}], temperature=0, max_tokens=20
            )
            for text in ("What colour is the shape?", "What shape is this?")
        )
        assert (
            "paris"
            in server.chat("What is the capital of France?", temperature=0, max_tokens=20)
            .choices[0]
            .message.content.lower()
        )
    assert "red" in colour.choices[0].message.content.lower()
    assert "circle" in shape.choices[0].message.content.lower()
    assert shape.usage.prompt_tokens_details.cached_tokens > 0.9 * shape.usage.prompt_tokens
