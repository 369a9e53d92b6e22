"""What is decided before vLLM is needed."""

import logging
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import entry_points
from importlib.util import module_from_spec

import pytest
from click.testing import CliRunner
from transformers import AutoConfig

from tensorrt_llm.commands.quantize import main
from tensorrt_llm.integrations.vllm import compatibility, configure
from tensorrt_llm.quantize import quantize


@pytest.fixture
def plugin():
    return entry_points(group="vllm.general_plugins")["trtllm_nvfp4_kv"].load()


def test_the_plugin_does_nothing_unasked(plugin, monkeypatch):
    monkeypatch.setattr(configure, "install", lambda *_: pytest.fail("it was installed"))
    monkeypatch.setenv("TLLM_VLLM_KV_CACHE", "")
    assert plugin() is None


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("fp8", "the format in TLLM_VLLM_KV_CACHE is 'fp8'.*fp8_dynamic"),
        ("nvfp4/best", "the recipe in TLLM_VLLM_KV_CACHE is 'best'"),
        (" NVFP4/rotated ", "needs vLLM, which is not installed here; pip install vllm=="),
    ],
)
def test_the_option_is_checked(plugin, monkeypatch, option, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setenv("TLLM_VLLM_KV_CACHE", option)
    with pytest.raises(ValueError, match=message):
        plugin()


def test_another_version_warns_and_a_missing_hook_is_an_error(monkeypatch, caplog):
    other = module_from_spec(ModuleSpec("vllm", None))
    other.__version__, other.hook = "0.99.0", None
    monkeypatch.setitem(sys.modules, "vllm", other)
    with caplog.at_level(logging.WARNING):
        compatibility.require_vllm(("vllm:hook",))
    assert "This is vLLM 0.99.0, but the integration is tested with" in caplog.text
    with pytest.raises(ValueError, match=r"vLLM 0\.99\.0 lacks vllm\.forward_context.*install vLLM"):
        compatibility.require_vllm(compatibility.CACHE_HOOKS)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [('{"tensor_parallel_size": 2}', "tensor_parallel_size is 2"), ("{max_num_seqs: 8}", "it is not JSON")],
)
def test_the_command_and_the_function_refuse_the_same_keywords(tiny_llama, tmp_path, keywords, message):
    with pytest.raises(ValueError, match=message):
        quantize(tiny_llama, tmp_path / "out", enable_vllm_loading=True, vllm_model_kwargs=keywords)
    flags = f"--model={tiny_llama}", f"--output_dir={tmp_path / 'out'}", f"--vllm_model_kwargs={keywords}"
    result = CliRunner().invoke(main, [*flags, "--enable_vllm_loading"])
    assert result.exit_code == 1
    assert message in result.output
    assert not list(tmp_path.iterdir())


def test_multimodal_and_diffusion_models_are_refused_without_their_weights(tmp_path):
    AutoConfig.for_model("llava").save_pretrained(tmp_path / "multimodal")
    (tmp_path / "diffusion").mkdir()
    (tmp_path / "diffusion" / "model_index.json").write_text('{"_class_name": "StableDiffusionPipeline"}')
    for kind in ("multimodal", "diffusion"):
        with pytest.raises(ValueError, match=f" {kind} "):
            quantize(tmp_path / kind, tmp_path / "out", enable_vllm_loading=True)
