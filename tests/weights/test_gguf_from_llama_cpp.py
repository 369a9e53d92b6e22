"""Files from llama.cpp's own converter and quantizer, for each architecture."""

import gguf
import pytest
import tokenizers
import torch
import transformers

from benchmarks.peers import llama_cpp
from benchmarks.serving import local_copy
from benchmarks.weight_memory import bare_runtime_bytes, resident_bytes
from tensorrt_llm import LLM, SamplingParams
from tests.support.current_models import CURRENT, random_model
from tests.support.gguf_files import write_dequantized
from tests.support.models import (
    FAMILIES,
    SMOL,
    joined,
    kl,
    largest_difference,
    load_tiny,
    our_logits,
    random_prompts,
    their_logits,
    tiny_config,
)
from tests.support.server import save_byte_tokenizer
from tests.support.sharing import made_once

pytestmark = pytest.mark.post_merge

_YARN = {"rope_type": "yarn", "rope_theta": 1e5, "factor": 4.0, "original_max_position_embeddings": 128}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 16, "long_factor": [3.0] * 16}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# The settings on top of the family's tiny ones.
ARCHITECTURES = {
    "llama3": {},
    "mixtral": {},
    "qwen2": {"use_sliding_window": False, "layer_types": None, "rope_parameters": _YARN},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {"norm_topk_prob": True, "moe_intermediate_size": 256},
    "phi3": {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 256, "rope_parameters": _LONGROPE},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "num_hidden_layers": 6,
        "layer_types": None,
        "rope_parameters": _GEMMA3_ROPE,
    },
    "gpt_oss": {},
    "gemma4": {"vocab_size_per_layer_input": 260, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
    "gemma4_moe": {},
    "qwen3_5": {"linear_value_head_dim": 64},
    "qwen3_5_moe": {"linear_value_head_dim": 64, "moe_intermediate_size": 256},
    "lfm2": {"conv_bias": False},
}
FLAGS = {"qwen3_5": ["--no-mtp"], "qwen3_5_moe": ["--no-mtp", "--fuse-gate-up-exps"], "qwen2": ["--fuse-qkv"]}


def save_converted(folder):
    jobs = []
    for name, own in ARCHITECTURES.items():
        model_type, settings, *_ = FAMILIES.get(name) or CURRENT[name]
        sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 264 if "qwen" in name else 260}
        random_model(tiny_config(model_type, **settings | sizes | own), 0.06).save_pretrained(folder / name)
        save_byte_tokenizer(folder / name, [("a", "b")])
        jobs.append({"source": folder / name, "output": folder / f"{name}.gguf", "dtype": "f32", "is_tiny": True})
        jobs[-1]["flags"] = FLAGS.get(name, [])
    llama_cpp.convert([*jobs, {"source": local_copy(SMOL), "output": folder / "smol.gguf", "dtype": "bf16"}])


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return made_once(tmp_path_factory, "converted", save_converted)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_in_floats_it_is_the_original_and_quantized_it_is_its_own_values(converted, name, tmp_path):
    assert largest_difference(converted / name, load_tiny(converted / f"{name}.gguf")) < 1e-3
    prompts = random_prompts(60)
    for kind in ("Q4_K_M", "Q5_K_M", "Q6_K", "Q4_0", "Q8_0", "MXFP4_MOE"):
        file = llama_cpp.quantize(converted / f"{name}.gguf", tmp_path / f"{kind}.gguf", kind)
        floats = write_dequantized(file, tmp_path / f"{kind}-floats.gguf")
        assert kl(*(joined(our_logits(load_tiny(each, "float32"), prompts)) for each in (floats, file))) < 1e-6, kind


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M"])
def test_a_real_model(converted, kind, prose, tmp_path):
    file = llama_cpp.quantize(converted / "smol.gguf", tmp_path / "smol.gguf", kind)
    llm, original = LLM(file, dtype="float32"), transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    text = llm.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert text == original.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    mixed = f"{text}{prose}   1234\t\n  5.6e-7 naïve 你好"
    assert llm.tokenizer.encode(mixed) == tokenizers.Tokenizer.from_pretrained(SMOL).encode(mixed).ids
    answer = llm.generate(text, SamplingParams(max_tokens=40)).outputs[0]
    assert ("Paris" in answer.text, answer.finish_reason) == (True, "stop")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    ((token_ids, logits),) = our_logits(llm, [original.encode(prose)[:100]], 20)
    loss, ratio = (
        kl(their_logits(model, token_ids), logits),
        (resident_bytes(file) - bare_runtime_bytes()) / file.stat().st_size,
    )
    types = sorted({each.tensor_type.name for each in gguf.GGUFReader(file).tensors})
    print(f"{types}: KL {loss:.1e}, resident {ratio:.2f}x")
    assert loss < 1e-4
    assert ratio < 1.3
