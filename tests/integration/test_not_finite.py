"""NaN and overflow fail their own request under every cache, and never give an answer."""

import pytest
import torch

from tensorrt_llm import SamplingParams
from tensorrt_llm.llmapi import RequestError
from tests.support.checkpoints import editing
from tests.support.models import load_tiny, save_tiny

FEW = SamplingParams(max_tokens=2, ignore_eos=True)
BAD_TOKEN = 7


@pytest.mark.parametrize(
    "kind", ["bfloat16/plain", "fp8/plain", "fp8_dynamic/plain", "nvfp4/plain", "nvfp4/rotated", "fp8/rotated"]
)
def test_one_nan_embedding_fails_its_request_also_from_an_earlier_chunk_or_a_reused_prefix(tmp_path, kind):
    with editing(save_tiny(tmp_path, "llama") / "model.safetensors") as tensors:
        tensors["model.embed_tokens.weight"][BAD_TOKEN, 3] = torch.nan
    llm = load_tiny(tmp_path, cache=dict(zip(("dtype", "recipe"), kind.split("/"), strict=True)), max_num_tokens=64)
    clean = list(range(10, 210))
    for _ in range(2):
        with pytest.raises(RequestError, match="NaN or infinity") as caught:
            llm.generate([[*clean[:10], BAD_TOKEN, *clean[10:]], clean], FEW)
        assert len(caught.value.outputs[1].outputs[0].token_ids) == 2


@pytest.mark.parametrize(("model", "cache"), [("float32", "float16"), ("float16", "auto"), ("float16", "fp8")])
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_values_that_overflow_float16_give_an_error_whose_remedy_works(tmp_path, model, cache, projection):
    with editing(save_tiny(tmp_path, "llama") / "model.safetensors") as tensors:
        tensors[f"model.layers.0.self_attn.{projection}.weight"] *= 5e4
        tensors["model.layers.0.self_attn.o_proj.weight"] /= 1e3
    prompt = list(range(10, 50))
    with pytest.raises(RequestError, match=r"NaN or infinity.*bfloat16.*KvCacheConfig"):
        load_tiny(tmp_path, model, {"dtype": cache, "recipe": "plain"}).generate(prompt, FEW)
    assert load_tiny(tmp_path, "bfloat16", {"dtype": "bfloat16"}).generate(prompt, FEW).finished
