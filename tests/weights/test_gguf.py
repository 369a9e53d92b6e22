"""GGUF files that the gguf package writes, against transformers' own dequantizing reader."""

import shutil

import gguf
import numpy
import pytest
import torch
import transformers

from tensorrt_llm import LLM
from tensorrt_llm._torch.modules.embedding import PackedEmbedding
from tensorrt_llm.errors import CheckpointError
from tensorrt_llm.llmapi import TorchCompileConfig
from tensorrt_llm.quantization.checkpoint.ggml import TYPES
from tensorrt_llm.quantize import quantize
from tests.support.gguf_files import Types, write_llama
from tests.support.hub import REPOSITORY, running_hub
from tests.support.models import kl, load_tiny, our_logits, random_prompts, save_tiny, their_logits
from tests.support.server import save_byte_tokenizer, thread_server

ALL_TYPES = ["Q6_K", *TYPES, "F16", "BF16"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    save_byte_tokenizer(folder := tmp_path_factory.mktemp("source"), [("a", "b")])
    return save_tiny(folder, "llama", hidden_size=256, intermediate_size=512, vocab_size=260, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def file(source, tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf", source, ALL_TYPES)


def assert_matches_transformers(llm, file, limit=1e-6):
    model = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    for token_ids, logits in our_logits(llm, random_prompts(40), 4):
        assert kl(their_logits(model, token_ids), logits) < limit


def test_every_type_in_one_file_stays_packed_and_is_replayed(file):
    llm = load_tiny(file, "float32")
    assert_matches_transformers(llm, file)
    model = llm.engine.model.decoder.model
    assert isinstance(model.get_input_embeddings(), PackedEmbedding)
    assert model.get_input_embeddings()._method is model.lm_head.quant_method
    assert load_tiny(file).args.dtype == "bfloat16"


@pytest.mark.parametrize(("kind", "dtype"), [("F16", "float16"), ("BF16", "bfloat16"), ("Q4_K", "bfloat16")])
def test_a_file_of_one_type(source, tmp_path, kind, dtype):
    llm = load_tiny(file := write_llama(tmp_path / "model.gguf", source, [kind]))
    assert llm.args.dtype == dtype
    assert llm.engine.runner.capture
    assert_matches_transformers(llm, file, 1e-2)


@pytest.mark.post_merge
@pytest.mark.parametrize(
    "options", [{"tensor_parallel_size": 2}, {"torch_compile_config": TorchCompileConfig()}], ids=list
)
def test_split_over_ranks_and_compiled(file, options):
    with load_tiny(file, "float32", **options) as llm:
        assert_matches_transformers(llm, file)


@pytest.mark.post_merge_if_emulated
def test_on_a_gpu_with_cuda_graphs(gpu, file):
    llm = load_tiny(file, "float32", {"dtype": "float16"}, max_batch_size=1)
    assert llm.engine.runner.capture
    assert_matches_transformers(llm, file, 1e-3)


def test_the_tokenizer_and_the_chat_template_are_the_files(file, source):
    chat = [{"role": "user", "content": "A cab, naïvely."}]
    expected = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template(chat, add_generation_prompt=True)
    llm = LLM(file, kv_cache_config={"dtype": "nvfp4", "recipe": "rotated"})
    assert llm.engine.generation_config.eos_token_id == [llm.tokenizer.convert_tokens_to_ids("<|end|>")]
    with thread_server(llm) as server:
        assert server.chat(chat, max_tokens=2).usage.prompt_tokens == len(expected["input_ids"])


def test_a_type_after_a_colon_fetches_only_its_parts(source, file, tmp_path, monkeypatch):
    (folder := tmp_path / "repository" / "Q8_0").mkdir(parents=True)
    write_llama(folder / "tiny-Q8_0.gguf", source, ALL_TYPES, split_max_tensors=8)
    for name in ("tiny-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "other-Q4_K_M.gguf"):
        shutil.copy(file, folder.parent / name)
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.push(folder.parent)
        hub.after_download = (fetched := []).append
        assert_matches_transformers(load_tiny(f"{REPOSITORY}:q8_0", "float32"), file)
        assert fetched == [f"Q8_0/tiny-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
        for ending, message in [
            (":Q4_K_M", "2 files match"),
            (":Q2_K", "0 files match.*tiny-Q4_K_M"),
            ("", "add a colon"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                load_tiny(REPOSITORY + ending)
    next(folder.glob("*00002*")).unlink()
    with pytest.raises(CheckpointError, match=r"no file tiny-Q8_0-00002-of-00003\.gguf"):
        load_tiny(next(folder.glob("*00001*")))


@pytest.mark.parametrize("length", [0, 3, 30, 2000, 20_000, -1])
def test_a_file_that_is_cut_short(file, tmp_path, length):
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[: length if length >= 0 else -40])
    with pytest.raises(CheckpointError, match=r"cut\.gguf is cut short"):
        load_tiny(cut)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.add_tensor("more", numpy.zeros((1, 84), numpy.uint8), raw_dtype=Types.Q2_K), "has the type Q2_K"),
        (lambda x: x.add_tensor("blk.2.ffn_up.weight", numpy.zeros(4, numpy.float32)), "ffn_up.weight has no meaning"),
        (lambda x: x.add_max_alibi_bias(8.0), "sets attention.max_alibi_bias=8"),
        (lambda x: x.add_string("general.architecture", "mamba"), "architecture is 'mamba'"),
        (lambda x: x.add_uint32("prism.hadamard.version", 1), "rotations at run time"),
        (lambda x: x.add_tokenizer_pre("unheard-of"), "splits text in a way.*unheard-of"),
        (
            lambda x: x.add_rope_scaling_type(gguf.RopeScalingType.YARN) or x.add_rope_scaling_yarn_log_mul(0.1),
            "yarn_log",
        ),
    ],
)
def test_what_we_lack_is_refused_by_name(source, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(write_llama(tmp_path / "model.gguf", source, ["Q8_0"], change))


def test_it_is_not_quantized_again(file, tmp_path):
    with pytest.raises(ValueError, match="is a GGUF file"):
        quantize(file, tmp_path / "out")
