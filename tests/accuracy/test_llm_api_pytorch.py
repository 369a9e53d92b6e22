"""The accuracy matrix: weights, by cache, by attention backend, by compiling."""

import itertools
from functools import partial

import pytest

from tensorrt_llm import LLM
from tensorrt_llm.llmapi import CudaGraphConfig, KvCacheConfig, QuantAlgo, TorchCompileConfig
from tensorrt_llm.quantize import quantize
from tests.accuracy.accuracy_core import GSM8K, MMLU, models_root
from tests.accuracy.divergence_gates import KL, Retrieval
from tests.accuracy.faults import FAULTS, plant, value_feedback_lost
from tests.support import models
from tests.support.sharing import made_once

KV_ALGOS = {"auto": None, "fp8": QuantAlgo.FP8, "nvfp4": QuantAlgo.NVFP4}
AXES = {"kv_cache_dtype": list(KV_ALGOS), "attn_backend": ["TRTLLM", "VANILLA"], "torch_compile": [False, True]}


def matrix(*before_merging, **axes):
    """The axes are those of AXES unless given, and None leaves one out."""
    axes = {name: values for name, values in (AXES | axes).items() if values}
    cases = [
        pytest.param(
            *case,
            id="-".join(f"{name}={value}" for name, value in zip(axes, case, strict=True)),
            marks=[] if case in before_merging else [pytest.mark.post_merge],
        )
        for case in itertools.product(*axes.values())
    ]
    return pytest.mark.parametrize(list(axes), cases)


def load(model, quant_algo, kv_cache_dtype, attn_backend, torch_compile, **options):
    compiling = TorchCompileConfig(
        enable_fullgraph=True, enable_piecewise_cuda_graph=True, capture_num_tokens=[2048, 8192], max_num_streams=3
    )
    llm = LLM(
        model,
        # The FP8 references are those of the cache that other engines have.
        kv_cache_config=KvCacheConfig(dtype=kv_cache_dtype, recipe="plain" if kv_cache_dtype == "fp8" else None),
        attn_backend=attn_backend,
        torch_compile_config=compiling if torch_compile else None,
        cuda_graph_config=CudaGraphConfig(enable_padding=torch_compile, batch_sizes=[4]),
        disable_overlap_scheduler=torch_compile,
        **options,
    )
    assert llm.args.quant_config.quant_algo == quant_algo
    assert llm.args.quant_config.kv_cache_quant_algo == KV_ALGOS.get(kv_cache_dtype)
    return llm


class Fp8Llama:
    MODEL_NAME: str
    FP8 = "llama-3.1-model/Llama-3.1-8B-Instruct-FP8"
    FP8_WITH_NVFP4_KV = "Llama-3_1-8B-Instruct_fp8_kv_nvfp4"

    def check(self, folder, kv_cache_dtype, attn_backend, torch_compile):
        if models_root() is None or not (models_root() / folder).is_dir():
            pytest.skip(f"LLM_MODELS_ROOT does not hold {folder}")
        # That checkpoint names an FP8 cache, so `auto` would not give an unquantized one.
        kv_cache_dtype = "bfloat16" if kv_cache_dtype == "auto" else kv_cache_dtype
        with load(models_root() / folder, QuantAlgo.FP8, kv_cache_dtype, attn_backend, torch_compile) as llm:
            MMLU(self.MODEL_NAME).evaluate(llm)
            GSM8K(self.MODEL_NAME).evaluate(llm)

    @matrix(("nvfp4", "TRTLLM", False), ("nvfp4", "TRTLLM", True), ("fp8", "VANILLA", False))
    def test_fp8(self, kv_cache_dtype, attn_backend, torch_compile):
        self.check(self.FP8, kv_cache_dtype, attn_backend, torch_compile)

    @matrix(("TRTLLM", False), kv_cache_dtype=None, attn_backend=["TRTLLM"])
    def test_nvfp4_kv(self, attn_backend, torch_compile):
        self.check(self.FP8_WITH_NVFP4_KV, "nvfp4", attn_backend, torch_compile)


class TestLlama3_1_8BInstruct(Fp8Llama):
    MODEL_NAME = "meta-llama/Llama-3.1-8B-Instruct"


class TestTinyLlama(Fp8Llama):
    """The same tests, on a model that has learnt a few questions by heart."""

    MODEL_NAME = "tiny-llama"

    @pytest.fixture(autouse=True)
    def _models_root(self, trained_model, questions, tmp_path_factory, monkeypatch):
        def fill(root):
            (root / "datasets").symlink_to(questions)
            for folder, cache in ((self.FP8, "fp8"), (self.FP8_WITH_NVFP4_KV, "nvfp4")):
                quantize(trained_model, root / folder, scheme="FP8", format="modelopt", kv_cache_dtype=cache, seqlen=64)

        monkeypatch.setenv("LLM_MODELS_ROOT", str(made_once(tmp_path_factory, "models-root", fill)))


class SmallModel:
    """These are near chance on MMLU and GSM8K. Short chunks make a prompt read its pages and its ring."""

    MODEL_NAME: str

    @pytest.fixture
    def quantized(self, tmp_path_factory):
        def make(scheme):
            write = partial(quantize, self.MODEL_NAME, scheme=scheme, disable_opt_rtn=True, nsamples=4, seqlen=32)
            name = f"{type(self).__name__}-{scheme}"
            return made_once(tmp_path_factory, name, lambda folder: write(folder / "model")) / "model"

        return make

    def check(self, model, *setting, **options):
        with load(model, *setting, max_num_tokens=128, **options) as llm:
            KL(self.MODEL_NAME).evaluate(llm)
            Retrieval(self.MODEL_NAME).evaluate(llm)


class TestSmolLM2_135MInstruct(SmallModel):
    MODEL_NAME = models.SMOL

    @matrix(("nvfp4", "TRTLLM", False))
    def test_bfloat16(self, kv_cache_dtype, attn_backend, torch_compile):
        self.check(self.MODEL_NAME, None, kv_cache_dtype, attn_backend, torch_compile)

    @pytest.mark.post_merge
    def test_float32(self):
        """In BF16 the model's own rounding is most of the divergence. Here all of it is the cache's."""
        self.check(self.MODEL_NAME, None, "nvfp4", "TRTLLM", False, dtype="float32", device="cpu")

    @matrix()
    def test_fp8(self, quantized, kv_cache_dtype, attn_backend, torch_compile):
        self.check(quantized("FP8"), QuantAlgo.FP8, kv_cache_dtype, attn_backend, torch_compile)

    @matrix()
    def test_nvfp4(self, quantized, kv_cache_dtype, attn_backend, torch_compile, monkeypatch):
        monkeypatch.setenv("TLLM_WEIGHT_ONLY", "1")  # Rounded activations would hide what the cache loses.
        self.check(quantized("NVFP4"), QuantAlgo.NVFP4, kv_cache_dtype, attn_backend, torch_compile)

    @pytest.mark.post_merge
    def test_a_fault_that_adds_under_a_quarter_fails_the_matrix(self, monkeypatch, record_property):
        replayed = plant(value_feedback_lost, monkeypatch)
        with pytest.raises(
            AssertionError, match=r"KL on prose rose 1\.(1\d*|2|2[0-4])x, beyond the threshold"
        ) as failure:
            self.test_float32()
        assert any(replayed)
        record_property("failure", str(failure.value).splitlines()[0])

    @pytest.mark.parametrize("fault", [FAULTS[0], *(pytest.param(x, marks=pytest.mark.post_merge) for x in FAULTS[1:])])
    def test_a_planted_fault_fails_the_matrix(self, fault, monkeypatch, record_property):
        replayed = plant(fault, monkeypatch)
        with pytest.raises(AssertionError, match="beyond the threshold") as failure:
            self.test_bfloat16("nvfp4", "TRTLLM", False)
        assert any(replayed)
        record_property("failure", str(failure.value).splitlines()[0])


class TestGranite3_1_1BInstruct(SmallModel):
    MODEL_NAME = models.GRANITE

    @matrix(kv_cache_dtype=["fp8", "nvfp4"], attn_backend=["TRTLLM"])
    def test_bfloat16(self, kv_cache_dtype, attn_backend, torch_compile):
        self.check(self.MODEL_NAME, None, kv_cache_dtype, attn_backend, torch_compile)
