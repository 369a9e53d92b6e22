"""Models from a hub that fails, changes during a download, or wants a token."""

import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tensorrt_llm import LLM
from tensorrt_llm.quantize import quantize
from tests.support.checkpoints import PROMPT, copy_of, editing, exact_logits
from tests.support.hub import REPOSITORY, running_hub
from tests.support.models import load_tiny, transformers_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    no_waiting = SimpleNamespace(sleep=lambda seconds: None)  # Between the client's retries.
    monkeypatch.setattr("huggingface_hub.utils._http.time", no_waiting)
    with running_hub(monkeypatch, tmp_path / "hub") as running:
        yield running


@pytest.fixture(scope="module")
def fp8(tiny_llama, tmp_path_factory):
    """As older versions of ModelOpt write it: only hf_quant_config.json says that it is quantized."""
    folder = tmp_path_factory.mktemp("fp8") / "export"
    quantize(tiny_llama, folder, scheme="FP8", format="modelopt", disable_opt_rtn=True, nsamples=2, seqlen=16)
    with editing(folder / "config.json") as config:
        del config["quantization_config"]
    return folder


@pytest.fixture(scope="module")
def two_commits(tiny_llama, tmp_path_factory):
    model, folder = transformers_model(tiny_llama), tmp_path_factory.mktemp("commits")
    model.save_pretrained(folder / "old", max_shard_size="30KB")
    for weight in model.parameters():
        weight.data *= 1.2
    model.save_pretrained(folder / "new", max_shard_size="30KB")
    return folder / "old", folder / "new"


def test_a_folder_that_has_lost_its_quantization_config_is_refused(fp8, tmp_path):
    (copy_of(fp8, tmp_path) / "hf_quant_config.json").unlink()
    with pytest.raises(ValueError, match=r"float8_e4m3fn, but no config says how .* restore .* hf_quant_config\.json"):
        load_tiny(tmp_path / "copy")


def test_a_failed_fetch_is_not_a_missing_file(hub, fp8, monkeypatch):
    hub.push(fp8)
    for name in ("hf_quant_config.json", "generation_config.json"):
        hub.failing = {name: 503}
        with pytest.raises(ValueError, match=f"cannot load the file {name}"):
            load_tiny(REPOSITORY)
        assert name in hub.refusals
        with monkeypatch.context() as patch:  # The cache remembers that the file exists.
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            with pytest.raises(ValueError, match=f"cannot load the file {name}"):
                load_tiny(REPOSITORY)
    hub.failing = {}
    assert torch.equal(exact_logits(REPOSITORY, PROMPT), exact_logits(fp8, PROMPT))


def test_a_failed_fetch_does_not_lose_the_chat_template(hub, tiny_chat):
    hub.push(tiny_chat)
    hub.failing = {"chat_template.jinja": 503}
    with pytest.raises(ValueError, match=r"cannot load the file chat_template\.jinja"):
        LLM(REPOSITORY)


def test_an_offline_cache_that_lacks_the_quantization_config_is_refused(hub, fp8, monkeypatch):
    hub.push(fp8)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        hf_hub_download(REPOSITORY, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"hf_quant_config\.json"):
        load_tiny(REPOSITORY)


@pytest.mark.parametrize("obstacle", ["gated", "offline"])
def test_a_model_that_transformers_has_cached_loads_without_the_hub(hub, tiny_chat, monkeypatch, obstacle):
    hub.push(tiny_chat)
    for library in (AutoModelForCausalLM, AutoTokenizer):
        library.from_pretrained(REPOSITORY)
    hub.gated = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", obstacle == "offline")
    with LLM(REPOSITORY) as llm:
        assert llm.tokenizer.chat_template
    assert torch.equal(exact_logits(REPOSITORY, PROMPT), exact_logits(tiny_chat, PROMPT))


def push_after(hub, file, folder):
    first = hub.head
    hub.after_download = lambda name: file in name and hub.head == first and hub.push(folder)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.post_merge)])
def test_a_push_during_the_download_does_not_mix_commits(hub, two_commits, tmp_path, ranks):
    old, new = (shutil.copytree(each, tmp_path / each.name) for each in two_commits)
    for folder in (old, new):
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": None}}))
    hub.push(old)
    push_after(hub, "model-00001" if ranks == 1 else "config.json", new)
    logits = exact_logits(REPOSITORY, PROMPT, tensor_parallel_size=ranks)
    assert len(hub.commits) == 2
    torch.testing.assert_close(logits, exact_logits(old, PROMPT), atol=1e-4, rtol=0)


def test_a_models_own_code_comes_from_the_same_commit(hub, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    old = copy_of(tiny_llama, tmp_path)
    with editing(old / "config.json") as config:
        config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (old / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    new = shutil.copytree(old, tmp_path / "new")
    (new / "own.py").write_text("raise RuntimeError('the newer commit')")
    hub.push(old)
    push_after(hub, "config.json", new)
    logits = exact_logits(REPOSITORY, PROMPT, trust_remote_code=True)  # An unknown family's layers are not fused.
    torch.testing.assert_close(logits, exact_logits(tiny_llama, PROMPT), atol=1e-4, rtol=0)
    assert len(hub.commits) == 2


def test_the_hubs_hashes_identify_the_weights_as_a_copys_do(hub, tiny_llama, tmp_path, monkeypatch, caplog):
    hub.push(tiny_llama)
    monkeypatch.setenv("TLLM_CACHE_DIR", str(tmp_path / "cache"))
    with caplog.at_level(logging.INFO, "tensorrt_llm"):
        load_tiny(REPOSITORY, cache={"dtype": "nvfp4"})
        assert "Hashing" not in caplog.text
        load_tiny(tiny_llama, cache={"dtype": "nvfp4"})
        assert "Hashing" in caplog.text
    assert caplog.text.count("Saved the calibration") == 1
